"""Every operator gives what it does plain, on the samples that PyTorch ships for its own tests."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import sweeps
from sweeps import Sweep

pytestmark = [
    pytest.mark.skipif(
        not (find_spec("torch") and find_spec("expecttest")), reason="needs PyTorch and expecttest"
    ),
    pytest.mark.timeout(400),
]

BUDGETS = ("--device-budget", "1G", "--host-budget", "6G", "--memory", "paged")


def check(folder, seconds, plain, *others):
    results = sweeps.run([plain, *others], folder, seconds)
    expected = results[plain.name]
    lines = [
        f"{sweep.name}: {line}"
        for sweep in others
        for line in sweeps.differences(expected, results[sweep.name], sweep.may_refuse)
    ]
    if lines:
        # Where operators are missing from a sweep, the cause is with its last one.
        lines.sort(key=lambda line: line.endswith("not run"))
        pytest.fail("\n".join(lines[:200]), pytrace=False)
    endings = {name: ending for name, ending in expected.items() if isinstance(ending, str)}
    assert len(sweeps.with_values(expected)) > 0.9 * len(expected) > 550, endings


def test_on_the_cpu_whole_and_in_tiles(tmp_path):
    check(
        tmp_path,
        360,
        Sweep("plain", "cpu", samples=6),
        Sweep("whole", "cpu", "intercepted", samples=6),
        Sweep("in tiles", "cpu", "tiled", samples=1, may_refuse=True),
    )


def test_the_operators_that_are_counted_are_cut():
    """The list is what `cut_samples.py 1` prints as cut. Its length is in docs/large-arrays.md."""
    names = Path(__file__).with_name("cut_operators.txt").read_text().split()
    command = [sys.executable, Path(__file__).with_name("cut_samples.py"), "1", *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    verdicts = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert verdicts == dict.fromkeys(names, "cut")


@pytest.mark.gpu
@pytest.mark.alone
def test_before_and_after_data_passes_the_budgets(tmp_path):
    check(
        tmp_path,
        150,
        Sweep("plain", "cuda", processes=5),
        Sweep("before", "cuda", flags=BUDGETS, processes=5),
        Sweep("after", "cuda", "past-the-budgets", BUDGETS, processes=5),
    )
