"""PyTorch returns to full speed, and no call that passes the budgets ends GPU work."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

START = """
import gc
import torch
import torch.nn.functional as F
from unittest import mock
from oversub._native import gpu
from oversub.frameworks.torch import dispatch
from oversub.outofcore.tiler import Tiler

small = torch.ones(2, 2, device="cuda")

def rows(share):
    return int(gpu.operand_capacity() * share) // 2**16

def intercepted():
    with mock.patch.object(dispatch, "_Redispatch", wraps=dispatch._Redispatch) as entered:
        assert (small @ small).neg().tolist() == [[-2, -2]] * 2
    return {call.args[0].family for call in entered.call_args_list} & {"mm", "neg"}

def assert_refused(work, name):
    try:
        work()
    except torch.OutOfMemoryError as error:
        cure = "--host-budget" if gpu.maps_host() else "oversub doctor"
        assert name in str(error) and cure in str(error), error
    else:
        raise AssertionError("it ran")
    assert torch.arange(1000, device="cuda").sum().item() == 499500
    torch.cuda.synchronize()

assert not intercepted()
"""
CASES = {
    "speed returns": """
for empties_cache in True, False:
    x = torch.full((rows(1.2), 2**14), 3.0, device="cuda")
    assert intercepted() == {"mm", "neg"} and x.mul_(2).min().item() == 6
    del x
    if empties_cache:
        torch.cuda.empty_cache()
    else:
        for _ in range(2000):
            small.neg()
    assert not intercepted() and not gpu.exceeds_memory()
""",
    "after a tiled product": """
a = torch.ones(6000, 6000, device="cuda")
b = a * 2
with mock.patch.object(Tiler, "steps", autospec=True, side_effect=Tiler.steps) as passes:
    product = a @ b
assert passes.called and intercepted() == ({"mm"} if gpu.maps_host() else {"mm", "neg"})
assert product.min().item() == product.max().item() == 12000
del a, b, product, passes
gc.collect()
torch.cuda.empty_cache()
assert not intercepted()
""",
    "attention with dropout": """
from torch.nn.attention import SDPBackend, sdpa_kernel
heads = int(gpu.operand_capacity() * 0.55) // 2**22
q = torch.ones(heads, 1, 1024, 8, device="cuda")
with sdpa_kernel(SDPBackend.MATH):
    result = F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
assert abs(result.mean().item() - 1) < 0.01 and 0.02 < result.std().item() < 0.04
""",
    "solver with out": """
count = int(gpu.operand_capacity() * 0.4) // 2**10
a = (2 * torch.eye(16, device="cuda")).repeat(count, 1, 1)
out = torch.empty_like(a)
with mock.patch.object(Tiler, "tile_size", autospec=True, side_effect=Tiler.tile_size) as planned:
    torch.linalg.inv(a, out=out)
assert planned.called and out.max().item() == 0.5 and torch.equal(out[-1], a[0] / 4)
""",
    "composite": """
x = torch.ones(2**14, 2, device="cuda")
x[:, 1] = -1
count = int((gpu.operand_capacity() * 0.6 / 4) ** 0.5)
covariance = torch.cov(torch.cat([x, x])[:count])
assert covariance.shape == (count, count) and covariance.min().item() == 2
""",
    "launch that is too large": """
class Wasteful(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args, kwargs):
        torch.ops.aten.neg(small)
        torch.ops.aten.full([count, 2**14], 1.0, device="cuda")
        return operator(*args, **kwargs)

def work():
    with Wasteful():
        small.mul_(2)

count = rows(1.2)
assert_refused(work, "mul_")
assert small.max().item() == 1
""",
}
# The scan's result is in memory, and the estimate takes it to be fused away.
COMPILED = """
@torch.compile
def scan(x):
    return (x[:, None] * x[: 2**14]).cumsum(1)[:, ::4096].sum(0)

x = torch.ones(max(rows(1.2), 2**14), device="cuda")
assert_refused(lambda: scan(x), "torch.compile")
"""
PAGED = "--device-budget", "256M", "--memory", "paged"


@pytest.mark.parametrize("name", CASES)
def test_interception(run_program, name):
    run_program(START + CASES[name], *PAGED, "--host-budget", "2560M")


def test_a_fused_kernel_that_is_too_large_is_refused(run_program):
    one_compiler = (("TORCHINDUCTOR_COMPILE_THREADS", "1"),)
    run_program(START + COMPILED, *PAGED, "--host-budget", "4G", variables=one_compiler)
