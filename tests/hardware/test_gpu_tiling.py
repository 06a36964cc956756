"""Operations on more data than both budgets hold."""

import pytest
from batches import Batch, parameters

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]

ROOMY = ("--device-budget", "2G", "--host-budget", "8G", "--memory", "paged")
SMALL_CHUNKS = (("OVERSUB_CHUNK_SIZE", "2M"),)
BATCHES = [
    Batch("torch_tiles", ROOMY, SMALL_CHUNKS),
    Batch("cupy_tiles", ROOMY, SMALL_CHUNKS),
    Batch("cupy_tiled_reductions", ROOMY, SMALL_CHUNKS),
    Batch(
        "cupy_crossing", ("--device-budget", "256M", "--host-budget", "1536M", "--memory", "paged")
    ),
]


@pytest.mark.parametrize(
    "case_outcomes", [case for batch in BATCHES for case in parameters(batch)], indirect=True
)
def test_tiling(case_outcomes):
    case_outcomes()


# PyTorch's tiling is switched on once, so each way of getting there takes a process.
TORCH_START = """
import torch
from oversub._native import gpu

torch.zeros(1, device="cuda")
def rows(share):
    return int(gpu.operand_capacity() * share) // 2**16
"""
TORCH_CROSSINGS = {
    "random fill": """
x = torch.rand(rows(1.2), 2**14, device="cuda")
assert abs(x.mean().item() - 0.5) < 1e-3
""",
    "upload": """
x = torch.ones(1, 2**14).expand(rows(1.2), -1).contiguous().to("cuda")
assert x.mul_(3).min().item() == 3 and "3., 3., 3.,  ..." in str(x)
""",
    "outer product in a thread": """
from concurrent.futures import ThreadPoolExecutor
column = torch.arange(rows(1.2), device="cuda").float()
x = ThreadPoolExecutor().submit(lambda: column[:, None] * torch.ones(2**14, device="cuda")).result()
assert torch.equal(x.amin(1), column)
""",
    "backward": """
x = torch.full((rows(0.4), 2**14), 3.0, device="cuda", requires_grad=True)
(x * x).sum().backward()
assert x.grad.min().item() == x.grad.max().item() == 6
""",
}


@pytest.mark.parametrize("name", TORCH_CROSSINGS)
def test_pytorch_operation_that_crosses_the_budgets(run_program, name):
    # Without mapped host memory, arrays that are too small to tile could exceed a smaller GPU.
    budgets = ("--device-budget", "512M", "--host-budget", "2560M")
    run_program(TORCH_START + TORCH_CROSSINGS[name], *budgets)


LARGE_TENSOR = """
import torch

torch.manual_seed(0)
x = torch.rand(100000, 40000).to("cuda").pow_(2)
print(x, [part.view(torch.int32).sum().item() for part in x.split(1000)])
"""


def test_a_tensor_past_both_budgets_on_a_driver_that_lacks_everything(start_program):
    budgets = ("--device-budget", "4G", "--host-budget", "12G")
    plain = start_program(LARGE_TENSOR)
    paged = start_program(LARGE_TENSOR, *budgets, variables=[("OVERSUB_HIDE", "both")])
    stdout, stderr = paged.communicate(timeout=200)
    print(stderr)
    assert paged.returncode == 0 and stdout == plain.communicate(timeout=100)[0]
    assert "of 4.00 GiB, host" in stderr and "of 12.00 GiB" in stderr
