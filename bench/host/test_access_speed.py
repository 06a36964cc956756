"""Programs that go through their arrays out of order, against plain Python in the same run."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

KIB, MIB = 1 << 10, 1 << 20
ROUNDS = 3
OVERSUB = [sys.executable, "-m", "oversub"]

pytestmark = pytest.mark.timeout(900)


class Run(NamedTuple):
    result: str
    seconds: float
    read: int


def run(program, *flags):
    launcher = [*OVERSUB, "run", "--quiet", *flags] if flags else [sys.executable]
    output = subprocess.check_output(
        [*launcher, *program.split()], cwd=Path(__file__).with_name("programs"), text=True
    )
    result, figures = output.splitlines()
    seconds, read = figures.split()
    return Run(result, float(seconds), int(read))


@pytest.fixture
def compare(benchmark, record_property):
    """Gives the medians of the ratio to plain, and of the bytes read."""

    def measure(program, budget):
        plain, hosted = [], []
        benchmark.pedantic(
            lambda: hosted.append(run(program, "--host-budget", budget)),
            setup=lambda: plain.append(run(program)),
            rounds=ROUNDS,
        )
        assert {each.result for each in hosted} == {plain[0].result}
        seconds, usual = (statistics.median(r.seconds for r in runs) for runs in (hosted, plain))
        read = statistics.median(each.read for each in hosted)
        record_property("seconds", seconds)
        record_property("plain seconds", usual)
        record_property("x plain", seconds / usual)
        record_property("GiB read", read / 1024 / MIB)
        return seconds / usual, read

    return measure


@pytest.mark.parametrize(
    ("program", "budget", "target"),
    [
        ("shuffled_batches.py", "700M", 3),
        ("forest.py", "1000M", 2),
        ("sorted_frame.py", "600M", 2.5),
        ("large_array.py sort", "512M", 2.5),
        ("large_array.py sort_integers", "512M", 2.5),
    ],
)
def test_time(compare, program, budget, target):
    assert compare(program, budget)[0] <= target


@pytest.mark.parametrize(
    ("work", "count", "target"),
    [
        ("gather_rows", 4000, 3 * 128 * KIB),
        ("sum_rows", 4000, 3 * 128 * KIB),
        ("gather_elements", 10_000, 64 * KIB),
        ("update_elements", 10_000, 64 * KIB),
        ("sum_columns", 3, 1.1 * 4096 * MIB),
    ],
)
def test_bytes_read(compare, record_property, work, count, target):
    each = compare(f"large_array.py {work}", "512M")[1] / count
    record_property("KiB for each", each / KIB)
    assert each <= target


@pytest.mark.parametrize(
    ("program", "traced", "larger"),
    [
        ("shuffled_batches.py", "700M", ["1000M", "1600M"]),
        ("forest.py", "1000M", ["1100M", "1400M"]),
        ("sorted_frame.py", "600M", ["900M", "1500M"]),
        ("large_array.py sum_rows", "512M", ["2G", "5G"]),
        ("large_array.py gather_elements", "512M", ["2G", "5G"]),
        ("large_array.py sort", "512M", ["2G", "5G"]),
        ("large_array.py sort_integers", "512M", ["2G", "5G"]),
    ],
)
def test_error_of_tune(record_property, tmp_path, program, traced, larger):
    """One trace predicts the whole run's time. The real one is the median of three traced runs."""

    def predicted(budget, asked):
        run(program, "--host-budget", budget, "--trace", tmp_path / "job.trace")
        words = [word for each in asked for word in ("--host-budget", each)]
        command = [*OVERSUB, "tune", "job.trace", "--json", *words]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    rows = predicted(traced, larger)["by_host_budget"]
    errors = []
    for budget, row in zip(larger, reversed(rows), strict=True):
        runs = [predicted(budget, [budget])["trace"]["to_seconds"] for _ in range(ROUNDS)]
        errors.append(row["seconds"] / statistics.median(runs) - 1)
        record_property(f"seconds at {budget}", statistics.median(runs))
        record_property(f"% error at {budget}", 100 * errors[-1])
    assert max(map(abs, errors)) <= 0.3
