"""PyTorch's operators on more data than both budgets hold."""

import re

import pytest
from batches import CASES, Batch, parameters

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

BUDGETS = ("--device-budget", "4G", "--host-budget", "4G", "--memory", "paged")


class WithWork(Batch):
    def all_cases(self):
        source = (CASES / "torch_work.py").read_text()
        return re.findall(r"^def ((?:exact|close)_\w+)", source, re.MULTILINE) + super().all_cases()


BATCHES = WithWork("torch_operators", BUDGETS, (("OVERSUB_CHUNK_SIZE", "2M"),)).in_shares(4)


@pytest.mark.parametrize(
    "case_outcomes", [case for batch in BATCHES for case in parameters(batch)], indirect=True
)
def test_tiles_give_the_whole_result(case_outcomes):
    case_outcomes()


# Tiling is switched on once, so each way of getting there takes a process.
START = """
import torch
import torch.nn.functional as F
from oversub._native import gpu

def is_tiling():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mul.Tensor", "BackendSelect")

torch.zeros(1, device="cuda")
capacity = gpu.operand_capacity()
"""
# The scores fit, and have been computed by the time that their softmax does not.
FROM_INSIDE = """
heads = int(0.6 * capacity) // 2**23
q = torch.randn(1, heads, 1024, 16, device="cuda", dtype=torch.double)
last = F.scaled_dot_product_attention(*[q[:, -1:]] * 3)
assert not is_tiling()
torch.testing.assert_close(F.scaled_dot_product_attention(q, q, q)[:, -1:], last)
assert is_tiling()

# This form has no rule, and only its result is too large, so a launch of cuBLAS's is cancelled.
x = torch.ones(int((1.2 * capacity / 4) ** 0.5), 8, device="cuda", dtype=torch.half)
try:
    torch.mm(x, x.T, out_dtype=torch.float)
except torch.OutOfMemoryError as error:
    cure = "--host-budget" if gpu.maps_host() else "oversub doctor"
    assert cure in str(error), error
else:
    raise AssertionError("it was not refused")
assert (x[:9] @ x[:9].T).sum().item() == 9 * 9 * 8
"""
COMPILED = """
x = torch.randn(int(0.55 * capacity) // 2**16, 2**14, device="cuda")
assert not is_tiling()
y = torch.compile(lambda x: x.softmax(1))(x)
assert is_tiling()
torch.testing.assert_close(y[-9:], x[-9:].softmax(1))
"""


@pytest.mark.parametrize("source", [FROM_INSIDE, COMPILED], ids=["from inside", "compiled"])
def test_a_call_that_crosses_the_budgets_half_way(run_program, source):
    run_program(START + source, "--device-budget", "256M", "--host-budget", "2560M")
