"""What takes a process of its own: ways to start, messages, signals and fork."""

import os
import signal
import textwrap
import time

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

SCARCE = ("--device-budget", "256M", "--host-budget", "3G", "--memory", "paged")
REACHES_DISK = ("--device-budget", "256M", "--host-budget", "1G", "--memory", "paged")

# fill() makes arrays of 64 MiB; sweep() adds one to each; check() reads all of them.
HELPERS = """
MIB = 2**20

def fill(xp, count, **where):
    return [xp.full((16 * MIB,), i, dtype=xp.float32, **where) for i in range(count)]

def sweep(arrays):
    for array in arrays:
        array += 1

def check(arrays, sweeps):
    for i, array in enumerate(arrays):
        assert float(array.min()) == float(array.max()) == i + sweeps, i
"""

HOLD_CUPTI = """
import ctypes
from cuda.pathfinder import load_nvidia_dynamic_lib

cupti = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
callback = ctypes.CFUNCTYPE(None)(lambda: None)
subscriber = ctypes.c_void_p()
assert cupti.cuptiSubscribe(ctypes.byref(subscriber), callback, None) == 0
"""


def program(*parts):
    return HELPERS + "".join(map(textwrap.dedent, parts))


def notices(stderr):
    return [line for line in stderr.splitlines() if line.startswith("oversub")]


def test_allocator_is_the_only_change_a_cupy_program_needs(run_program):
    run_program(
        program("""
        import cupy as cp
        import oversub

        before = cp.arange(4 * MIB)  # the context and this array are older than oversub
        cp.cuda.set_allocator(oversub.allocator(device_budget="256M", host_budget="3G"))
        arrays = fill(cp, 12)
        small = [cp.full(100, i) for i in range(1000)]
        sweep(arrays)
        check(arrays, 1)
        assert [int(array[-1]) for array in small] == list(range(1000))
        assert int(before[-1]) == 4 * MIB - 1 and cp.empty(0).size == 0
        stats = oversub.stats()
        assert stats.device.peak <= stats.device.limit == 256 * MIB, stats
        assert stats.allocated >= 768 * MIB and stats.moved.to_host > 0, stats
        assert cp.get_default_memory_pool().used_bytes() >= 768 * MIB
        """)
    )


def test_start_again_changes_the_budget(run_program):
    run_program(
        program("""
        import torch
        import oversub

        oversub.start(device_budget="1G", host_budget="5G")
        arrays = fill(torch, 12, device="cuda")
        sweep(arrays)
        check(arrays, 1)
        assert oversub.stats().device.used >= 768 * MIB, oversub.stats()

        oversub.start(device_budget="256M", host_budget="5G")
        sweep(arrays)
        check(arrays, 2)
        stats = oversub.stats()
        assert stats.device.used <= stats.device.limit == 256 * MIB, stats

        oversub.start(device_budget="2G", host_budget="5G")
        for _ in range(3):
            sweep(arrays)
        check(arrays, 5)
        assert oversub.stats().device.used >= 768 * MIB, oversub.stats()
        """)
    )


def test_expandable_segments_are_turned_off_with_a_notice(run_program):
    _, stderr = run_program(
        program("""
        import torch
        import oversub

        arrays = fill(torch, 12, device="cuda")
        sweep(arrays)
        check(arrays, 1)
        assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        assert oversub.stats().allocated >= 768 * MIB, oversub.stats()
        """),
        *SCARCE,
        variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    )
    assert sum("expandable" in line for line in notices(stderr)) == 1, stderr


SPILLS_TO_DISK = program("""
    import sys
    import cupy as cp
    import oversub

    arrays = fill(cp, 24)
    sweep(arrays)
    check(arrays, 1)
    assert oversub.stats().moved.to_spill > 0, oversub.stats()
    print("done")
    print("last line of the program", file=sys.stderr)
    """)


def test_each_tier_is_announced_once_and_summed_up_at_exit(run_program):
    stdout, stderr = run_program(SPILLS_TO_DISK, *REACHES_DISK)
    during, _, after = stderr.partition("last line of the program\n")
    assert stdout == "done\n"
    assert len(notices(during)) == 2, stderr
    assert notices(after) and "stall" in after, stderr


def test_quiet_says_nothing(run_program):
    stdout, stderr = run_program(SPILLS_TO_DISK, *REACHES_DISK, "--quiet")
    assert (stdout, stderr) == ("done\n", "last line of the program\n")


def test_a_program_that_fits_hears_nothing(run_program):
    source = program("""
        import cupy as cp

        check(fill(cp, 2), 0)
        """)
    assert run_program(source, *SCARCE) == ("", "")


def test_ctrl_c_during_paging(start_program):
    source = program("""
        import cupy as cp

        arrays = fill(cp, 24)
        sweep(arrays)
        print("paging", flush=True)
        while True:
            sweep(arrays)
        """)
    process = start_program(source, *REACHES_DISK)
    assert process.stdout.readline() == "paging\n", process.communicate()[1]
    time.sleep(0.3)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=20)
    assert "KeyboardInterrupt" in stderr
    assert process.returncode == -signal.SIGINT, stderr


def test_forked_children_leave_the_parent_alone(run_program):
    _, stderr = run_program(
        program("""
        import multiprocessing, os, sys
        import cupy as cp

        arrays = fill(cp, 24)
        sweep(arrays)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        if (child := os.fork()) == 0:
            sys.exit(7)  # runs the exit handlers, and drops its copy of every array
        sweep(arrays)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        check(arrays, 2)
        """),
        *REACHES_DISK,
    )
    assert stderr.count("stall") == 1, stderr


@pytest.mark.parametrize(
    "start",
    [
        """
        import cupy as cp
        cp.cuda.set_allocator(oversub.allocator(device_budget="256M", host_budget="5G"))
        arrays = fill(cp, 12)
        """,
        """
        import torch
        oversub.start(device_budget="256M", host_budget="5G")
        arrays = fill(torch, 12, device="cuda")
        """,
    ],
    ids=["cupy", "torch"],
)
@pytest.mark.maps_host
def test_placement_is_static_when_a_profiler_holds_cupti(run_program, start):
    work = """
        sweep(arrays)
        check(arrays, 1)
        stats = oversub.stats()
        assert stats.allocated >= 768 * MIB and stats.device.peak <= 256 * MIB, stats
        assert stats.moved.to_device == stats.moved.to_host == 0, stats
        """
    _, stderr = run_program(program(HOLD_CUPTI, "import oversub\n", start, work))
    assert any("CUPTI" in line for line in notices(stderr)), stderr
