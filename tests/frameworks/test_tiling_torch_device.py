"""Operators that read their operands many times are cut to fit the GPU alone."""

from unittest import mock

import pytest
from support.model_pager import ModelPager

torch = pytest.importorskip("torch")
F = torch.nn.functional

from support.cpu_tiler import CpuTiler, intercepting  # noqa: E402

DEVICE = 256 * 1024


class Watching(CpuTiler):
    """Notes the most that a launch of each operator has named, less what it left in place."""

    def __init__(self):
        super().__init__(ModelPager(capacity=64 * DEVICE, device=DEVICE))
        self.on = self.pager.is_crowded = True
        self.most = {}

    def launch(self, call, arrays=None):
        in_place = getattr(self.pager.thread, "in_place", None)
        need = self.need([x for x in call.arrays(torch.Tensor) if self.view(x).block != in_place])
        self.most[call.name] = max(self.most.get(call.name, 0), need)
        return super().launch(call, arrays)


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
def test_each_launch_fits_the_gpu(name):
    function, *shapes = LARGE[name]
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator, dtype=torch.double) for shape in shapes]
    expected = with_gradient(function)(*operands)
    with intercepting(Watching()) as tiler:
        actual = with_gradient(function)(*operands)
    most = {key: size for key, size in tiler.most.items() if name in key or key.endswith("mm")}
    assert most and max(most.values()) <= DEVICE, most
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: torch.fft.fftn(torch.view_as_complex(x)), (32, 48, 64, 2)),
        (lambda x: x.sort(stable=True), (60_000,)),
        (lambda x: x.sort(dim=0, stable=True), (40, 3000)),
    ],
    ids=["fft", "sort", "sort of columns"],
)
def test_lines_in_memory_are_loaded_where_they_lie_and_never_transposed(function, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected, tiler = function(x), Watching()
    tiler.pager.granule, tiler.pager.large = 4096, DEVICE // 8
    with intercepting(tiler), mock.patch.object(tiler.pager, "spilled", return_value=0):
        actual = function(x)
    assert max(tiler.most.values()) <= DEVICE, tiler.most
    torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-3, atol=1e-3)


def test_a_product_that_reads_its_matrix_once_is_left_whole():
    matrix, rows = torch.ones(400, 400), torch.ones(4, 400)
    with intercepting(Watching()) as tiler:
        rows @ matrix
    assert tiler.most["aten::mm"] >= matrix.nbytes


def test_the_quick_test_passes_operands_of_a_quarter_of_a_crowded_gpu():
    tiler, quarter = Watching(), torch.empty(DEVICE // 4 + 1, dtype=torch.uint8)
    assert tiler.may_exceed_device([quarter, 0]) and not tiler.may_exceed_device([quarter[1:]])
    tiler.pager.is_crowded = False
    assert not tiler.may_exceed_device([quarter])
