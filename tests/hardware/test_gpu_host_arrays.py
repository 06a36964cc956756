"""Host arrays in files feed a GPU whose own data is paged, inside one host budget."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

SCARCE = ("--device-budget", "256M", "--host-budget", "2560M", "--memory", "paged")

LOADER = """
import oversub, torch
from torch.utils.data import DataLoader, TensorDataset

ROWS, WIDTH = 24_000, 32_768
rows = torch.arange(ROWS, dtype=torch.int32)[:, None] + torch.arange(WIDTH, dtype=torch.int32)
kept = [torch.full((16 << 20,), index, device="cuda") for index in range(4)]
dataset = TensorDataset(rows, torch.arange(ROWS))
some = torch.randperm(ROWS)[:6400].tolist()
for number, (batch, labels) in enumerate(
    DataLoader(dataset, batch_size=64, sampler=some, num_workers=2, pin_memory=True)
):
    expected = labels.cuda()[:, None] + torch.arange(WIDTH, device="cuda")
    assert (batch.cuda(non_blocking=True) == expected).all()
    kept[number % 4] += 1
assert [int(x[-1]) for x in kept] == [25, 26, 27, 28]
stats = oversub.stats()
print(stats)
assert stats.moved.to_host > 0 and stats.host_arrays.written > 0
assert stats.host.peak <= 1.05 * stats.host.limit
"""

UPLOADS = """
import cupy, numpy, oversub

rows = numpy.arange(3 << 27).reshape(-1, 16_384)
kept = [cupy.full(16 << 20, index) for index in range(4)]
before = oversub.stats()
for number, row in enumerate(numpy.random.default_rng(0).integers(len(rows), size=4000)):
    on_gpu = cupy.asarray(rows[row])
    assert (on_gpu == cupy.arange(row * 16_384, (row + 1) * 16_384)).all()
    if number % 40 == 0:
        on_gpu.get(out=rows[row])
        kept[number // 40 % 4] += 1
assert [int(x[-1]) for x in kept] == [25, 26, 27, 28]
assert (rows[:, -1] == numpy.arange(16_383, rows.size, 16_384)).all()
stats = oversub.stats()
print(stats)
assert stats.moved.to_host > 0 and stats.host_arrays.read > before.host_arrays.read
assert stats.stalled_seconds > before.stalled_seconds
assert stats.host.peak <= 1.05 * stats.host.limit
"""

JOBLIB = """
import cupy, numpy, oversub
from joblib import Parallel, delayed

def total(x, part):
    return int(cupy.asarray(x[part::64]).sum())

x = numpy.arange(3 << 26)
kept = [cupy.full(16 << 20, index) for index in range(4)]
totals = Parallel(2)(delayed(total)(x, part) for part in range(2))
assert totals == [x[part::64].sum() for part in range(2)]
assert [int(each[-1]) for each in kept] == [0, 1, 2, 3]
stats = oversub.stats()
print(stats)
assert stats.host.peak <= 1.05 * stats.host.limit
"""


@pytest.mark.parametrize("program", [LOADER, UPLOADS, JOBLIB], ids=["loader", "uploads", "joblib"])
def test_values_are_right_and_the_budget_is_kept(run_program, program):
    print(*run_program(program, *SCARCE))
