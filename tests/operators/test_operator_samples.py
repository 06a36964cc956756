"""Every operator gives what it does plain, on the samples that PyTorch ships for its own tests."""

from importlib.util import find_spec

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
    lines = [
        f"{sweep.name}: {line}"
        for sweep in others
        for line in sweeps.differences(results[plain.name], results[sweep.name], sweep.may_refuse)
    ]
    if lines:
        pytest.fail("\n".join(lines), pytrace=False)
    assert len(results[plain.name]) > 600


def test_on_the_cpu_whole_and_in_tiles(tmp_path):
    check(
        tmp_path,
        360,
        Sweep("plain", "cpu"),
        Sweep("whole", "cpu", "intercepted"),
        Sweep("in tiles", "cpu", "tiled", may_refuse=True),
    )


@pytest.mark.gpu
def test_before_and_after_data_passes_the_budgets(tmp_path):
    check(
        tmp_path,
        150,
        Sweep("plain", "cuda", processes=4),
        Sweep("before", "cuda", flags=BUDGETS, processes=4),
        Sweep("after", "cuda", "past-the-budgets", BUDGETS, processes=6),
    )
