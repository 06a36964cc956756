"""Finding limits in made-up /proc and cgroup trees, and deciding from them."""

import pytest

from oversub.config.resolution import resolve
from oversub.config.sizes import GIB, MIB
from oversub.runtime.limits import Held, host_limits, next_contention, spill_limit
from oversub.runtime.machine import Machine, Reading, Supply

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def machine(root, files):
    meminfo = f"MemTotal: {64 << 20} kB\nMemFree: 5 kB\nMemAvailable: {60 << 20} kB\n"
    for name, text in ({"proc/meminfo": meminfo} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return Machine(root)


def cgroups(reading):
    return [(s.name.split("cgroup ")[1], s.total, s.available) for s in reading.supplies[1:]]


def ram(total, available):
    return Reading((Supply("ram", total, available, includes_pinned=True),))


def test_every_level_of_cgroup_v2_is_found(tmp_path):
    top = "sys/fs/cgroup/slurm"
    files = {
        "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
        "proc/self/mountinfo": V2_MOUNT,
        f"{top}/job_7/step_0/memory.max": "max\n",
        f"{top}/job_7/memory.max": 8 * GIB,
        f"{top}/job_7/memory.high": 6 * GIB,
        f"{top}/job_7/memory.current": 5 * GIB,
        f"{top}/job_7/memory.stat": f"anon 1\ninactive_file {GIB}\nactive_file {2 * GIB}\n",
        f"{top}/memory.max": 32 * GIB,
        f"{top}/memory.current": 31 * GIB,
    }
    assert cgroups(machine(tmp_path, files).read()) == [
        ("/slurm/job_7", 6 * GIB, 4 * GIB),
        ("/slurm", 32 * GIB, GIB),
    ]


@pytest.mark.parametrize("own", ["/docker/abc", "/", "/../elsewhere"])
def test_a_container_sees_its_cgroup_v1_as_the_whole_mount(tmp_path, own):
    files = {
        "proc/self/cgroup": f"5:cpu,cpuacct:/other\n4:memory:{own}\n0::/\n",
        "proc/self/mountinfo": "40 36 0:36 /docker/abc /my\\040cg ro - cgroup cgroup rw,memory\n",
        "my cg/memory.limit_in_bytes": 2 * GIB,
        "my cg/memory.usage_in_bytes": GIB,
        "my cg/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB // 2}\n",
    }
    assert cgroups(machine(tmp_path, files).read()) == [("/docker/abc", 2 * GIB, 3 * GIB // 2)]


def test_an_unlimited_cgroup_v1_is_no_limit(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/\n",
        "proc/self/mountinfo": "40 36 0:36 / /cg rw - cgroup cgroup rw,memory\n",
        "cg/memory.limit_in_bytes": 9223372036854771712,
        "cg/memory.usage_in_bytes": GIB,
    }
    assert cgroups(machine(tmp_path, files).read()) == []


def test_strict_overcommit_swap_and_stalls_are_read(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB\nSwapTotal: 10 kB\n"
        "SwapFree: 4 kB\nCommitLimit: 450 kB\nCommitted_AS: 50 kB\n",
        "proc/sys/vm/overcommit_memory": "2\n",
        "proc/pressure/memory": "some avg10=0.00 total=9000000\nfull avg10=0.00 total=1500000\n",
    }
    reading = machine(tmp_path, files).read()
    assert [supply.available for supply in reading.supplies] == [800 * 1024, 400 * 1024]
    assert (reading.stalled, reading.swap_used) == (1.5, 6 * 1024)


def test_what_cannot_be_read_is_unknown_rather_than_zero(tmp_path):
    reading = Machine(tmp_path).read()
    assert reading == Reading((), None, None)
    assert host_limits(resolve(host_budget="1G"), reading, Held(0)).limit == GIB


def test_the_limit_is_the_least_of_what_was_asked_and_what_there_is():
    settings = resolve(host_budget="12G", host_headroom="1G")
    held = Held(anonymous=GIB, pinned=2 * GIB)
    roomy = host_limits(settings, ram(32 * GIB, 20 * GIB), held)
    tight = host_limits(settings, ram(32 * GIB, 4 * GIB), held)
    assert (roomy.limit, roomy.cause) == (12 * GIB, "--host-budget")
    assert (tight.limit, tight.cause) == (6 * GIB, "ram")
    assert tight.limit < tight.signal_at < tight.end_at < 7 * GIB


def test_pinned_chunks_use_up_a_cgroup_limit_that_does_not_see_them():
    reading = Reading((Supply("cgroup", 8 * GIB, 5 * GIB),))
    held = Held(anonymous=GIB, pinned=4 * GIB)
    assert host_limits(resolve(host_headroom="1G"), reading, held).limit == 5 * GIB


def test_a_percentage_is_of_the_smallest_supply():
    reading = Reading((Supply("ram", 64 * GIB, 60 * GIB), Supply("cgroup", 8 * GIB, 8 * GIB)))
    assert host_limits(resolve(host_budget="50%"), reading, Held(0)).limit == 4 * GIB


@pytest.mark.parametrize("after", [Reading((), stalled=1.0), Reading((), swap_used=GIB)])
def test_stalls_and_swapping_raise_the_strain_and_calm_lowers_it(after):
    contention = next_contention(0, Reading((), stalled=0.0, swap_used=0), after, seconds=2)
    assert contention == 1
    assert 0 < next_contention(contention, after, after, seconds=2) < 1
    assert next_contention(contention, after, after, seconds=60) == 0


def test_strain_squeezes_only_what_can_move():
    settings, reading = resolve(host_headroom="1G"), ram(16 * GIB, 2 * GIB)
    assert host_limits(settings, reading, Held(GIB, pinned=6 * GIB), contention=1).limit == 6 * GIB
    assert host_limits(settings, reading, Held(7 * GIB), contention=1).limit > 7 * GIB


def test_being_swapped_out_is_no_reason_to_refuse():
    held = Held(anonymous=4 * GIB, swapped=3 * GIB)
    decided = host_limits(resolve(host_headroom="1G"), ram(16 * GIB, 2 * GIB), held)
    assert 4 * GIB < decided.limit < 5 * GIB


@pytest.mark.parametrize(
    ("budget", "expected"), [(None, 900), ("0", 0), ("200M", 200), ("50%", 500), ("1T", 1000)]
)
def test_the_spill_limit_counts_what_is_reserved_already(budget, expected):
    assert spill_limit(resolve(spill_budget=budget), 600 * MIB, 400 * MIB) == expected * MIB


def test_managed_pages_that_fill_a_cgroup_do_not_lower_the_limit():
    def limit(managed):
        reading = Reading((Supply("cgroup", 16 * GIB, 15 * GIB - managed),))
        return host_limits(
            resolve(), reading, Held(GIB, pinned=managed, charged_to_cgroup=managed)
        ).limit

    assert limit(8 * GIB) == limit(0)
