"""Host arrays against the disk and against plain Python, as ratios within one run."""

import contextlib
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from oversub.runtime import spill_dir

MIB = 1 << 20
BUDGET = 512 * MIB
DATA = 8 * BUDGET
ROUNDS = 5

pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def program(budget=None):
    """Yields a function that runs one line in the program and returns its time."""
    launcher = ["-m", "oversub", "run", "--quiet", "--host-budget", str(budget)] if budget else []
    command = [sys.executable, *launcher, Path(__file__).with_name("host_steps.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    # In the checkout's root, the source would hide the installed package.
    with subprocess.Popen(command, cwd=Path(__file__).parent, **pipes) as process:

        def step(line):
            print(line, file=process.stdin)
            return float(process.stdout.readline())

        step.pid = process.pid
        yield step


def disk_seconds(size):
    """Direct I/O in pieces of 64 MiB: the time to write `size` bytes, and to read them."""
    piece = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)
    piece.madvise(mmap.MADV_HUGEPAGE)
    piece.write(os.urandom(len(piece)))
    with tempfile.TemporaryFile(dir=spill_dir.choose(None)) as file:
        fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(fd, 0, size)
        times = []
        for transfer in (os.pwritev, os.preadv):
            started = time.perf_counter()
            for offset in range(0, size, len(piece)):
                transfer(fd, [piece], offset)
            times.append(time.perf_counter() - started)
        os.close(fd)
    return times


ONE = f"arrays = [np.ones({DATA} // 8)]"
MANY = f"arrays = [np.ones(MIB // 8) for _ in range({DATA // MIB})]"


@pytest.mark.parametrize("shape", [ONE, MANY], ids=["one array", "arrays of 1 MiB"])
@pytest.mark.parametrize(
    ("line", "writes"),
    [("[x.sum() for x in arrays]", False), ("for x in arrays: x += 1", True)],
    ids=["sum", "update"],
)
def test_sequential_pass(benchmark, record_property, shape, line, writes):
    disk, passes = [], []
    with program(BUDGET) as step:
        step(shape)
        step(line)
        benchmark.pedantic(
            lambda: passes.append(step(line)),
            setup=lambda: disk.append(disk_seconds(DATA - BUDGET)),
            rounds=ROUNDS,
        )
    write, read = map(min, zip(*disk, strict=True))
    ratio = min(passes) / (read + write * writes)
    record_property("seconds", min(passes))
    record_property("disk write GB/s", (DATA - BUDGET) / write / 1e9)
    record_property("disk read GB/s", (DATA - BUDGET) / read / 1e9)
    record_property("x disk", ratio)
    assert ratio <= 1.3


@pytest.mark.parametrize(
    "line",
    [
        "temporaries(1024, 20_000)",
        "temporaries(256 * 1024, 1000)",
        "temporaries(64 * MIB, 2)",
        "mixed_sizes()",
        "small_objects()",
    ],
)
def test_allocation_that_fits(benchmark, record_property, line):
    ratios = []

    # The layout of a process's heap is worth a few percent either way, so use several.
    def compare_new_processes():
        with program() as plain, program(4096 * MIB) as hosted:
            for step in (plain, hosted):
                step(line)
                os.sched_setaffinity(step.pid, {min(os.sched_getaffinity(0))})
            pairs = [(hosted(line), plain(line)) for _ in range(10)]
        ours, theirs = map(min, zip(*pairs, strict=True))
        ratios.append(ours / theirs)

    benchmark.pedantic(compare_new_processes, rounds=7)
    record_property("x plain", statistics.median(ratios))
    assert statistics.median(ratios) <= 1.05
