"""Triton and torch.compile, which ask the driver about every pointer before they launch."""

import torch
import torch_kit as kit
import triton
import triton.language as tl
from shared_features import BLOCK, Ballast, holds, paging
from support import Unavailable
from torch_kit import reset  # noqa: F401 (the runner calls it)


@triton.jit
def add_kernel(x, y, out, WIDTH: tl.constexpr):
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + offsets, tl.load(x + offsets) + tl.load(y + offsets))


@triton.jit
def double_tiles_kernel(source, target, SIDE: tl.constexpr):
    row, column = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
    target.store([row, column], source.load([row, column]) * 2)


def layer(x, weight):
    return (x @ weight).tanh() * 2 + x


def case_triton():
    x, y, out = kit.full(BLOCK, 1), kit.full(BLOCK, 2), kit.full(BLOCK, 0)
    with paging():
        Ballast(kit).sweep(x, y, out)
        add_kernel[(x.numel() // 1024,)](x, y, out, WIDTH=1024)
    assert holds(out, 3)


def case_triton_tensor_maps():
    if torch.cuda.get_device_capability() < (9, 0):
        raise Unavailable("tensor maps need compute capability 9.0")
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = kit.random(4096, 4096), kit.random(4096, 4096, seed=1)
    source, target = (TensorDescriptor.from_tensor(tensor, [64, 64]) for tensor in (x, out))
    with paging():
        Ballast(kit).sweep(x, out)
        double_tiles_kernel[(64, 64)](source, target, SIDE=64)
    assert torch.equal(out, x * 2)


def case_compile_with_backward():
    x, weight = kit.random(2048, 2048), kit.random(2048, 2048, seed=1).requires_grad_()
    expected = layer(x, weight)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), weight)
    compiled, ballast = torch.compile(layer, fullgraph=True), Ballast(kit)
    with paging():
        for _ in range(2):
            ballast.sweep(x, weight)
            actual = compiled(x, weight)
            ballast.sweep(x, weight)
            (gradient,) = torch.autograd.grad(actual.sum(), weight)
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
            torch.testing.assert_close(gradient, expected_gradient, atol=1e-2, rtol=1e-3)


def case_compile_to_graphs():
    from torch._dynamo.utils import counters

    x, weight = kit.random(2048, 2048), kit.random(2048, 2048, seed=1)
    compiled, ballast = torch.compile(layer, mode="reduce-overhead", fullgraph=True), Ballast(kit)
    with paging():
        for _ in range(5):  # a warm-up, a capture, and then replays
            x += 0.01
            ballast.sweep(x, weight)
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(compiled(x, weight), layer(x, weight), atol=1e-3, rtol=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]
    ballast.check()
