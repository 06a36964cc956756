"""Operations that exceed the GPU, and fit in GPU memory and RAM together."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

START = """
from unittest import mock
from oversub._native import gpu
from oversub.outofcore.tiler import Tiler

def tiled(work):
    with mock.patch.object(Tiler, "steps", autospec=True, side_effect=Tiler.steps) as passes:
        result = work()
    assert passes.called and gpu.exceeds_memory() != gpu.maps_host()
    return result
"""
TORCH = """
import torch
import torch.nn.functional as F
torch.set_default_device("cuda")
torch.backends.cudnn.allow_tf32 = False

a, b = (torch.randint(-2, 3, (8192, 8192)).float() for _ in range(2))
product = tiled(lambda: a @ b)
assert torch.equal(product[::100], a[::100] @ b)
del a, b, product

inputs = [torch.randn(16, 32, 1024, 128, dtype=torch.half).requires_grad_() for _ in range(3)]
def attend(*inputs):
    result = F.scaled_dot_product_attention(*inputs)
    return result, *torch.autograd.grad(result, inputs, result)
for whole, last in zip(tiled(lambda: attend(*inputs)), attend(*(x[-1:] for x in inputs))):
    torch.testing.assert_close(whole[-1:], last, rtol=0.01, atol=0.01)
del inputs, whole, last

image, weight = torch.randn(1, 1, 9000, 9000), torch.randn(1, 1, 3, 3)
filtered = tiled(lambda: F.conv2d(image, weight))
torch.testing.assert_close(filtered[..., :98], F.conv2d(image[..., :100].clone(), weight))
del image, filtered

values = torch.randn(2**26)
ordered, order = tiled(lambda: values.sort(stable=True))
assert (ordered[1:] >= ordered[:-1]).all() and torch.equal(values[order], ordered)
assert order.sum().item() == 2**25 * (2**26 - 1)
del values, ordered, order

lines = torch.randn(3, 384, dtype=torch.cfloat)
outer = lambda a, b, c: a[:, None, None] * b[:, None] * c
volume = outer(*lines)
spectrum = tiled(lambda: torch.fft.fftn(volume, norm="ortho"))
assert (spectrum - outer(*torch.fft.fft(lines, norm="ortho"))).abs().max() < 1e-3
"""
CUPY = """
import cupy
from cupyx.scipy import ndimage

a, b = (cupy.random.randint(-2, 3, (8192, 8192), "b").astype("f") for _ in range(2))
product = tiled(lambda: a @ b)
assert (product[::100] == a[::100] @ b).all()
del a, b, product

image = cupy.random.random((9000, 9000), "f")
filtered = tiled(lambda: ndimage.gaussian_filter(image, 2))
assert (filtered[:, :90] == ndimage.gaussian_filter(image[:, :100].copy(), 2)[:, :90]).all()
del image, filtered

lines = cupy.random.standard_normal((3, 768), "f").view("F")
outer = lambda a, b, c: a[:, None, None] * b[:, None] * c
volume = outer(*lines)
spectrum = tiled(lambda: cupy.fft.fftn(volume, norm="ortho"))
assert abs(spectrum - outer(*cupy.fft.fft(lines, norm="ortho"))).max() < 1e-3
"""


@pytest.mark.parametrize("source", [TORCH, CUPY], ids=["torch", "cupy"])
def test_what_rereads_its_operands_is_tiled(start_program, source):
    budgets = "--device-budget", "500M", "--host-budget", "6G", "--memory", "paged"
    process = start_program(START + source, *budgets)
    errors = process.communicate(timeout=90)[1]
    assert process.returncode == 0, errors
