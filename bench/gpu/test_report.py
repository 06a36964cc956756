"""The harness's own verdicts, which need no GPU."""

import pytest
from links import Links
from report import same_print
from workloads import GIB, Workload

LINKS = Links(
    to_device=50 * GIB, to_host=50 * GIB, both_ways=40 * GIB, disk_write=GIB, disk_read=2 * GIB
)


@pytest.mark.parametrize(
    ("expected", "actual", "same"),
    [
        ("step 1 100.0", "step 1 100.01", True),
        ("step 1 100.0", "step 1 101.0", False),
        ("step 1 31999", "step 1 31998", False),
        ("step 1 1.5 2.5", "step 1 1.5", False),
        ("step 1 nan", "step 1 nan", False),
    ],
)
def test_same_print(expected, actual, same):
    assert same_print(expected, actual, tolerance=1e-3) == same


@pytest.mark.parametrize(
    ("data", "writes", "floor"),
    [(1, 1, (0.01, "plain")), (6, 0, (0.08, "bus")), (6, 1, (0.1, "bus")), (12, 0, (2, "disk"))],
)
def test_floor(data, writes, floor):
    workload = Workload("name", "program.py", 1, warmup=1, steps=1, data=data * GIB, writes=writes)
    assert workload.floor(0.01, LINKS) == floor
