"""Kernels that touch little of a large array leave it where it is."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

LOOP = """
import oversub
for table in tables * 20:
    update(table)
before = oversub.stats().moved.to_device
for table in tables * 20:
    update(table)
assert oversub.stats().moved.to_device - before < 4 * table.nbytes
assert [int(table[:, ::64].sum()) for table in tables] == [40 * 16384 * 2] * 2
"""
TORCH = """
import torch
tables = [torch.zeros(1_800_000, 128, device="cuda") for _ in range(2)]

def update(table):
    rows = torch.randint(len(table), (16384,), device="cuda")
    table.index_add_(0, rows, (table[rows] >= 0).float())
    torch.cuda.synchronize()
"""
CUPY = """
import cupy
tables = [cupy.zeros((1_800_000, 128), "f") for _ in range(2)]

def update(table):
    rows = cupy.random.randint(len(table), size=16384)
    cupy.add.at(table, rows, (table[rows] >= 0).astype("f"))
    cupy.cuda.runtime.deviceSynchronize()
"""


@pytest.mark.parametrize("source", [TORCH, CUPY], ids=["torch", "cupy"])
@pytest.mark.maps_host
def test_two_tables_that_do_not_fit_together_are_updated_where_they_lie(run_program, source):
    run_program(source + LOOP, "--device-budget", "1G", "--host-budget", "5G", "--memory", "paged")
