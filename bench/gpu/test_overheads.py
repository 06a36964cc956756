"""What oversub costs apart from moving data: the hook, start-up and bookkeeping."""

import os
import statistics
import subprocess
import sys
import time

import pytest
from report import Overhead
from runs import Record, Run, RunError, failure
from workloads import GIB, MIB, PROGRAMS, SMALL_BUDGET

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

FLAGS = ["--memory", "paged"]
SMALL_BUDGETS = ["--device-budget", str(SMALL_BUDGET), "--host-budget", "6G"]
ROUNDS = 5
PRINTS_A_ROUND = 12


@pytest.fixture
def record():
    return Record()


@pytest.fixture
def judge(report, record, conclude):
    def judge(overhead, measure):
        report.overheads.append(overhead)
        try:
            overhead.value, overhead.basis = measure()
        except Exception as error:
            overhead.problems.append(failure(error, record))
        conclude(overhead)

    return judge


@pytest.fixture
def start(report, record, spill_dir, time_limit):
    def start(program, *arguments):
        command = [str(PROGRAMS / program), *map(str, arguments)]
        flags = [*FLAGS, *SMALL_BUDGETS, "--spill-dir", str(spill_dir)]
        return Run(command, record, time_limit / 2, flags, report.settings)

    return start


@pytest.mark.parametrize(("state", "other_mib"), [("fitting", 0), ("paging", 768)])
def test_live_arrays(state, other_mib, start, record, judge):
    def measure():
        core = max(os.sched_getaffinity(0))
        with start("live_arrays.py", ROUNDS, other_mib) as run:
            for _ in range(ROUNDS * PRINTS_A_ROUND):
                run.step(core)
        steps = list(zip(record.prints, record.seconds, strict=True))
        few, many = (
            [seconds for text, seconds in steps if text.startswith(label)]
            for label in ("few", "many")
        )
        ratio = statistics.median(b / a for a, b in zip(few, many, strict=True))
        few_ms, many_ms = (statistics.median(times) * 1e3 for times in (few, many))
        return ratio, f"{many_ms:.1f} ms against {few_ms:.1f} ms"

    judge(Overhead(f"100,000 live arrays against few, {state}", 1.05, "x"), measure)


def test_bookkeeping(start, record, judge):
    def measure():
        with start("growing_data.py") as run:
            run.step()
            run.step()
        (small, before), (large, after) = (map(int, text.split()) for text in record.prints)
        memory, data = after - before, large - small
        return 100 * memory / data, f"{memory / MIB:.2f} MiB for {data / GIB:g} GiB"

    judge(Overhead("bookkeeping", 0.1, "%"), measure)


@pytest.mark.parametrize(("program", "rounds"), [("empty", 5), ("first_kernel", 4)])
def test_start_up(program, rounds, report, record, time_limit, judge):
    def seconds(*launcher):
        """Up to the time that the program prints, or else to its exit."""
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, *launcher, PROGRAMS / f"{program}.py"],
            cwd=PROGRAMS,
            env=os.environ | report.settings,
            capture_output=True,
            text=True,
            timeout=time_limit / 4,
        )
        record.stderr = done.stderr
        if done.returncode:
            raise RunError(f"the run ended with status {done.returncode}")
        return float(done.stdout or time.monotonic()) - began

    def measure():
        pairs = [(seconds(), seconds("-m", "oversub", "run", *FLAGS)) for _ in range(rounds)]
        plain, paged = map(min, zip(*pairs, strict=True))
        return paged - plain, f"{paged:.2f} s against {plain:.2f} s"

    judge(Overhead(f"start-up, `{program}.py`", 0.3, "s"), measure)
