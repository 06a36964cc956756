"""Processes on one simulated GPU."""

import signal

import pytest
from support.puppets import MIB, together, watched

ROOMY_HOST = ("--host-budget", "2G")
DEVICE = "oversub.stats().device"
CHECK = "data.update_all(); data.check_all(); oversub._native.gpu.audit() == ''"


@pytest.fixture(autouse=True)
def one_card(stage):
    stage.variables |= {
        "SIM_MACHINE": stage.folder / "machine",
        "SIM_DEVICE_MEMORY": "256M",
        "SIM_CONTEXT_MEMORY": "48M",
        "SIM_LATENCY_US": 0,
    }


def begin_filling(puppet, mib, device=0):
    puppet.begin(f"""
        from support.cuda import Cuda
        from support.paging import Arrays
        cuda = Cuda().start({device})
        data = Arrays(cuda, {mib // 4}, 4 * MIB)
        data.check_all()
    """)


def fill(puppet, mib, device=0):
    begin_filling(puppet, mib, device)
    puppet.result()
    return puppet


def keep_busy(puppet):
    puppet("""
        import threading
        def work():
            cuda.cuCtxSetCurrent(cuda.context)
            while True:
                data.update_all()
                time.sleep(0.05)
        threading.Thread(target=work, daemon=True).start()
    """)


def mib_on_gpu(puppet):
    return puppet("cuda.counter('device_bytes')") / MIB - 48


def test_members_divide_the_device_budget_and_one_alone_has_it_all(stage):
    first = fill(stage.launch(*ROOMY_HOST, "--device-budget", "64M", "--budget-name", "a"), 80)
    assert first(f"{DEVICE}.limit") == 64 * MIB
    keep_busy(first)
    second = fill(stage.launch("--budget-name", "a"), 80)
    for each in first, second:
        each.wait_until(f"{DEVICE}.limit == 32 * MIB >= {DEVICE}.used")
    assert second(CHECK)
    assert second(f"{DEVICE}.peak") <= 64 * MIB
    first.kill()
    second.wait_until(f"data.update_all() or {DEVICE}.used > 56 * MIB")
    assert second(CHECK)


def test_a_busy_member_gets_an_idle_ones_room_and_gives_it_back(stage):
    parent = stage.launch(*ROOMY_HOST, "--device-budget", "128M")
    pair = [fill(parent.child(how), 112) for how in ("fork", "exec")]
    for busy, idle in pair, pair[::-1]:
        busy.wait_until(f"data.update_all() or {DEVICE}.used >= 112 * MIB")
        assert mib_on_gpu(idle) <= 16
    assert all(each(CHECK) for each in pair)


def test_members_that_allocate_at_once_stay_within_both_budgets(stage):
    parent = stage.launch("--host-budget", "272M", "--device-budget", "48M")
    ranks = [parent.child("fork") for _ in range(3)]
    for rank in ranks:
        begin_filling(rank, 96)
    for rank in ranks:
        rank.result()
    assert sum(map(mib_on_gpu, ranks)) <= 48
    for rank in ranks:
        rank.begin(CHECK)
    assert all(rank.result() for rank in ranks)
    host = parent("oversub.stats().host.peak")
    assert host < 1.05 * 272 * MIB and parent("oversub.stats().spill.peak") > 0


def test_a_newcomer_pages_through_a_host_budget_that_another_has_filled(stage):
    first = fill(stage.launch("--host-budget", "256M", "--device-budget", "32M"), 240)
    second = fill(first.child("exec"), 96)
    assert second(CHECK) and first(CHECK)


def test_with_no_disk_a_newcomer_is_refused_when_it_allocates(stage):
    flags = ["--host-budget", "256M", "--device-budget", "32M", "--spill-budget", "0"]
    first = fill(stage.launch(*flags), 140)
    second = fill(first.child("exec"), 4)
    status = second("from support.cuda import OUT; cuda.status.cuMemAlloc_v2(OUT, 96 * MIB).name")
    assert status == "OUT_OF_MEMORY"
    assert second(CHECK) and first(CHECK)


def test_each_gpu_has_a_budget_of_its_own(stage):
    stage.variables["SIM_DEVICE_COUNT"] = 2
    parent = stage.launch(*ROOMY_HOST, "--device-budget", "32M")
    pair = [fill(parent.child("fork"), 48, device) for device in range(2)]
    assert [each(f"data.update_all() or {DEVICE}.limit") for each in pair] == [32 * MIB] * 2


def test_an_unrelated_job_gets_a_context_and_half_of_a_full_card(stage):
    first = fill(stage.launch(*ROOMY_HOST), 200)
    assert mib_on_gpu(first) > 256 - 48 - 48
    keep_busy(first)
    second = fill(stage.launch(*ROOMY_HOST), 100)
    for each in first, second:
        each.wait_until(f"56 * MIB <= {DEVICE}.limit <= 72 * MIB")
    assert second(CHECK)


def test_a_stopped_member_keeps_what_it_has_and_blocks_nobody(stage):
    stopped = fill(stage.launch(*ROOMY_HOST, "--device-budget", "64M", "--budget-name", "a"), 44)
    stopped.send_signal(signal.SIGSTOP)
    other = fill(stage.launch("--budget-name", "a"), 64)
    assert other(CHECK) and other(f"{DEVICE}.peak") <= 20 * MIB
    stopped.send_signal(signal.SIGCONT)
    assert stopped(CHECK)


def test_two_launches_page_to_disk_and_one_is_killed(stage):
    flags = ["--budget-name", "pair", "--device-budget", "64M", "--host-budget", "320M"]
    pair = first, second = [stage.launch(*flags) for _ in range(2)]
    for each in pair:
        with watched(pair, "fill"):
            fill(each, 200)  # Together, more than both budgets.
    assert together(pair, CHECK) == [True, True] and first("oversub.stats().spill.peak") > 0
    first.kill()
    with watched([second], "the second takes the whole GPU budget"):
        second.wait_until(f"data.update_all() or {DEVICE}.used > 55 * MIB")
    assert together([second], CHECK) == [True]


def test_a_link_in_place_of_the_gpus_file_is_not_followed(stage):
    first = stage.launch(*ROOMY_HOST)
    begin_filling(first, 4)
    first.result()
    [file] = stage.shared.glob("*.gpu")
    file.unlink()
    file.symlink_to(target := stage.folder / "target")
    second = stage.launch(*ROOMY_HOST)
    begin_filling(second, 4)
    second.result()
    assert not target.exists()


def test_nothing_is_made_where_a_replaced_folder_leads(stage):
    puppet = stage.launch(*ROOMY_HOST)
    stage.shared.rename(stage.folder / "former")
    (target := stage.folder / "target").mkdir(0o700)
    stage.shared.symlink_to(target)
    begin_filling(puppet, 4)
    puppet.result()
    assert list(target.glob("*.gpu")) == []
