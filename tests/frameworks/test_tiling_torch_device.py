"""Operators that read their operands many times are cut to fit the GPU alone."""

import pytest
from support.model_pager import ModelPager

torch = pytest.importorskip("torch")
F = torch.nn.functional

from support.cpu_tiler import CpuTiler  # noqa: E402

from oversub.frameworks.torch.dispatch import Interceptor, prepare_for_interception  # noqa: E402

DEVICE = 256 * 1024


class Watching(CpuTiler):
    """Notes the most that a launch of each operator has named."""

    def __init__(self):
        super().__init__(ModelPager(capacity=64 * DEVICE, device=DEVICE))
        self.on = self.pager.is_crowded = True
        self.most = {}

    def launch(self, call, arrays=None):
        need = self.need(call.arrays(torch.Tensor))
        self.most[call.name] = max(self.most.get(call.name, 0), need)
        return super().launch(call, arrays)


@pytest.fixture
def first_stage():
    prepare_for_interception()
    interceptor = Interceptor(tiler := Watching())
    yield interceptor, tiler
    interceptor.unregister()


def with_gradient(function):
    def work(x, *others):
        result = function(x := x.detach().requires_grad_(), *others)
        return result, *torch.autograd.grad(result, x, result)

    return work


ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
LARGE = {
    "mm": (torch.mm, (300, 280), (280, 320)),
    "addmm": (F.linear, (300, 280), (320, 280), (320,)),
    "bmm": (torch.bmm, (3, 200, 150), (3, 150, 200)),
    ATTENTION: (F.scaled_dot_product_attention, *[(4, 4, 96, 32)] * 3),
    "convolution": (F.conv2d, (1, 2, 200, 200), (2, 2, 3, 3)),
}


@pytest.mark.parametrize("name", LARGE)
def test_each_launch_fits_the_gpu(first_stage, name):
    (interceptor, tiler), (function, *shapes) = first_stage, LARGE[name]
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator, dtype=torch.double) for shape in shapes]
    expected = with_gradient(function)(*operands)
    interceptor.register(everything=False)
    actual = with_gradient(function)(*operands)
    most = {key: size for key, size in tiler.most.items() if name in key or key.endswith("mm")}
    interceptor.unregister()
    assert most and max(most.values()) <= DEVICE, most
    torch.testing.assert_close(actual, expected)


def test_small_operands_leave_all_other_operators_alone(first_stage):
    interceptor, tiler = first_stage
    large, small = torch.ones(400, 400), torch.ones(20, 20)
    interceptor.register(everything=False)
    assert (small @ small).sum() == 8000 and (large + 1).sum() == 320_000
    assert not tiler.most and not interceptor.is_complete


def test_a_product_that_reads_its_matrix_once_is_left_whole(first_stage):
    interceptor, tiler = first_stage
    matrix, rows = torch.ones(400, 400), torch.ones(4, 400)
    interceptor.register(everything=False)
    rows @ matrix
    assert tiler.most["aten::mm"] >= matrix.nbytes
    assert not interceptor.is_complete


def test_once_the_data_fits_again_a_large_product_leaves_other_operators_alone(first_stage):
    interceptor, tiler = first_stage
    matrix = torch.ones(200, 200)
    interceptor.register(everything=False)
    tiler.pager.is_crowded = False
    matrix @ matrix
    assert not interceptor.is_complete
