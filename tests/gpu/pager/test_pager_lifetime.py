"""Starting, changing budgets, what is said, forking, resetting and exiting."""

import os
import re
import signal
import sys

import pytest
from support import processes
from support.cuda import OUT, MiB
from support.paging import Array, Arrays, Background, said, settle, spill_files, start, wait_until

import oversub

# A program that knows nothing of oversub.
PROGRAM = """
import sys
from support.cuda import Cuda, MiB
cuda = Cuda().start()
size, arrays = 4 * MiB, [cuda.alloc(4 * MiB) for _ in range(int(sys.argv[1]))]
def update():
    for array in arrays:
        cuda.launch("fill", array, size // 4, 1, grid=256)
update()
assert not any(cuda.mismatches(array, size, 1) for array in arrays)
print("ready", flush=True)
"""


def oversub_run(code, arrays, *flags):
    budget = ["--device-budget", "16M", "--spill-dir", "."]
    return [sys.executable, "-m", "oversub", "run", *budget, *flags, "-c", code, arrays]


def test_starting_initialises_nothing(bare_cuda):
    start(device="16M")
    assert oversub.stats().device.limit == 0
    assert bare_cuda.counter("cuInit") == 0
    cuda = bare_cuda.start()
    Arrays(cuda, count=8, size=4 * MiB).check_all()
    assert settle().moved.to_host > 0


@pytest.mark.maps_host
def test_memory_from_before_the_start_still_works(cuda):
    early = Array(cuda)
    start(device="16M")
    Arrays(cuda, count=8, size=4 * MiB).check_all()
    early.check()
    early.free()


@pytest.mark.parametrize("context", [None, 0], ids=["with a context", "without"])
def test_the_device_budget_can_change(cuda, context):
    start(device="64M")
    arrays = Arrays(cuda, count=12, size=4 * MiB)
    Background(cuda, lambda: oversub.start(device_budget="16M"), context).result()
    assert settle().device.limit == 16 * MiB
    wait_until(lambda: cuda.counter("device_bytes") <= 16 * MiB)
    arrays.check_all()
    oversub.start(device_budget="64M")
    arrays.check_all()
    before = settle().moved
    arrays.check_all()
    assert settle().moved == before


def test_a_lower_host_budget_sends_chunks_to_the_file(cuda):
    start(device="16M", host_room=128 * MiB)
    arrays = Arrays(cuda, count=20, size=4 * MiB)
    assert settle().spill.peak == 0
    oversub.start(host_budget=settle().host.limit - 90 * MiB)
    wait_until(lambda: settle().host.used <= settle().host.limit)
    assert settle().moved.to_spill > 0
    arrays.check_all()


def test_a_refused_change_changes_nothing(cuda):
    start(device="16M")
    array = Array(cuda)
    for wrong in ({"placement": "static"}, {"host_budget": "1M"}):
        with pytest.raises(oversub.SettingError):
            oversub.start(device_budget="64M", **wrong)
    oversub.start()
    assert settle().device.limit == 16 * MiB
    array.check()


def spill_to_disk(cuda, quiet):
    start(device="16M", host_room=32 * MiB, quiet=quiet)
    Arrays(cuda, count=16, size=4 * MiB).update_all()


@pytest.mark.maps_host
def test_each_first_spill_and_the_exit_get_one_line(run, tmp_path):
    outcome = run(spill_to_disk, keywords={"quiet": False})
    assert outcome.stdout == ""
    host, disk, summary = outcome.stderr.splitlines()
    assert host == "oversub: spilling GPU data to host memory"
    assert disk == f"oversub: spilling GPU data to disk, in {tmp_path}"
    assert re.fullmatch(
        r"oversub: peak use: GPU 16 MiB of 16 MiB, host .+, spill file .+; stalled [\d.]+ s",
        summary,
    )


def test_nothing_is_said_if_quiet_or_if_all_fits(run):
    assert run(spill_to_disk, keywords={"quiet": True}).stderr == ""
    assert run(oversub_run(PROGRAM, 2)).stderr == ""


def test_a_driver_that_is_too_old_gets_one_line(run):
    outcome = run(oversub_run(PROGRAM, 1), env={"SIM_DRIVER_VERSION": 11080}, check=False)
    assert outcome.returncode != 0
    [line] = outcome.stderr.splitlines()
    assert "CUDA 11.8, which is too old" in line


def test_a_gpu_that_cannot_page_is_left_to_the_driver_with_one_line(run):
    [line] = run(oversub_run(PROGRAM, 3), env={"SIM_VMM": 0}).stderr.splitlines()
    assert "no paging and no budget" in line


def test_ctrl_c_during_paging_is_a_keyboard_interrupt(tmp_path):
    command = oversub_run(PROGRAM + "while True: update()", 8)
    with processes.Process(command, env=processes.environment("sim"), cwd=tmp_path) as child:
        wait_until(lambda: "ready" in child.output()[0])
        child.popen.send_signal(signal.SIGINT)
        outcome = child.finish(timeout=30, check=False)
    assert outcome.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in outcome.stderr
    assert "cancelled" not in outcome.stderr


def exit_while_others_page(cuda):
    start(device="16M", host_room=32 * MiB, quiet=True)

    def page():
        arrays = Arrays(cuda, count=8, size=4 * MiB)
        while True:
            arrays.update_all()

    for _ in range(2):
        Background(cuda, page)
    wait_until(lambda: oversub.stats().moved.from_spill > 0)


def test_the_process_can_exit_in_the_middle_of_paging(run):
    assert run(exit_while_others_page).stderr == ""


def test_our_threads_stop_before_cuda_and_later_frees_do_nothing(run, stand_in, sim_folder):
    library = stand_in("late_free", "liblate.so", sim_folder / "libcuda.so")
    code = f"import ctypes; late = ctypes.CDLL({library!r}){PROGRAM}"
    code += "late.free_at_exit(ctypes.c_uint64(arrays[0]))"
    assert run(oversub_run(code, 8)).stdout == "ready\nfreed: 0, pager threads: 0\n"


def test_a_forked_childs_pager_is_inert(cuda):
    start(device="16M", host_room=32 * MiB)
    arrays = Arrays(cuda, count=16, size=4 * MiB)
    view = Arrays.view(arrays.pointers[0], arrays.size)
    busy = Background(cuda, arrays.update_all)
    if (child := os.fork()) == 0:
        status = 1
        try:
            for hint in (oversub.keep, oversub.prefetch, oversub.evict):
                hint(view)
            cuda.status.cuMemFree_v2(arrays.pointers[0])
            status = oversub.stats().allocated or spill_files()
        finally:
            os._exit(bool(status))
    assert os.waitpid(child, 0)[1] == 0
    busy.result()
    arrays.check_all()


def test_a_child_that_was_forked_before_cuda_started_has_a_pager_of_its_own(bare_cuda):
    start(device="16M", quiet=True)
    if (child := os.fork()) == 0:
        status = 1
        try:
            Arrays(bare_cuda.start(), count=8, size=4 * MiB).check_all()
            stats = settle()
            status = not (stats.moved.to_host > 0 and stats.device.peak <= 16 * MiB)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert settle().allocated == 0 and said() == ""


@pytest.mark.parametrize("kind", ["primary", "created"])
def test_paging_starts_afresh_after_its_context_has_gone(cuda, kind):
    start(device="16M", host_room=32 * MiB)
    context = cuda.cuCtxCreate_v2(OUT, 0, 0) if kind == "created" else None
    Arrays(cuda, count=16, size=4 * MiB)
    cuda.cuCtxDestroy_v2(context) if context else cuda.cuDevicePrimaryCtxReset_v2(0)
    assert cuda.counter("device_bytes") == cuda.counter("host_bytes") == cuda.counter("faults") == 0
    assert settle().allocated == settle().spill.used == 0
    cuda.start()
    Arrays(cuda, count=8, size=4 * MiB).check_all()
    assert settle().allocated == 32 * MiB


def test_resetting_the_primary_context_spares_another_that_is_paged(cuda):
    start(device="16M")
    cuda.cuCtxCreate_v2(OUT, 0, 0)
    arrays = Arrays(cuda, count=8, size=4 * MiB)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    arrays.check_all()
