"""The governor against the real ledger, with a made-up machine and clock."""

import pytest

from oversub._native import host as native
from oversub.config.resolution import resolve
from oversub.config.sizes import GIB, MIB
from oversub.errors import SettingError
from oversub.runtime.governor import Governor


class World:
    def __init__(self, root):
        self.root = root
        self.now = 0.0
        (root / "proc").mkdir()
        self.set_available(60 * GIB)

    def set_available(self, size):
        text = f"MemTotal: {64 << 20} kB\nMemAvailable: {size >> 10} kB\n"
        (self.root / "proc/meminfo").write_text(text)

    def governor(self, spill_dir=None, **keywords):
        settings = resolve(host_headroom="1G", **keywords)
        governor = Governor(settings, spill_dir, root=self.root, clock=lambda: self.now)
        governor.update(settings)
        return governor


@pytest.mark.own_process
def test_it_gives_way_to_a_neighbour_and_takes_the_memory_back(tmp_path):
    world = World(tmp_path)
    governor = world.governor(host_budget="32G")
    assert native.usage().host.limit == 32 * GIB
    world.set_available(3 * GIB)
    governor.tick()
    host = native.usage().host
    assert host.limit - host.used == pytest.approx(2 * GIB, abs=16 * MIB)
    world.set_available(60 * GIB)
    governor.tick()
    assert native.usage().host.limit == 32 * GIB


@pytest.mark.own_process
def test_a_budget_that_is_too_small_is_refused_and_the_old_one_stays(tmp_path):
    world = World(tmp_path)
    governor = world.governor(host_budget="32G")
    with pytest.raises(SettingError, match=r"8 MiB is too small.*raise --host-budget to \d+M"):
        governor.update(resolve(host_budget="8M"))
    governor.tick()
    assert native.usage().host.limit == 32 * GIB


@pytest.mark.own_process
def test_without_a_folder_nothing_may_spill(tmp_path):
    world = World(tmp_path)
    world.governor(spill_dir=world.root, spill_budget="5M")
    assert native.usage().spill.limit == 5 * MIB
    world.governor(spill_budget="5M")
    assert native.usage().spill.limit == 0


@pytest.mark.own_process
def test_a_request_that_does_not_fit_has_the_pools_emptied(tmp_path):
    world = World(tmp_path)
    governor = world.governor(host_budget="32G")
    calls = []
    governor.on_pressure(lambda: calls.append(world.now))
    assert native.make_room(GIB)
    governor.tick()
    assert calls == []
    assert not native.make_room(32 * GIB - MIB)
    governor.tick()
    world.now += 5
    governor.tick()
    assert calls == [0]


def go_through_two_faulty_rounds(root):
    world = World(root)
    governor = world.governor(host_budget="32G")
    (world.root / "proc/self").mkdir()
    (world.root / "proc/self/cgroup").write_text("garbled")
    governor._watch()
    governor._watch()
    (world.root / "proc/self/cgroup").unlink()
    world.set_available(3 * GIB)
    governor._watch()
    assert native.usage().host.limit < 4 * GIB


def test_a_fault_in_a_round_is_told_once_and_the_next_round_goes_on(run, tmp_path):
    assert run(go_through_two_faulty_rounds, tmp_path).stderr.count("the limits cannot follow") == 1
