"""PyTorch's operators that are cut along their independent dimensions, on CPU tensors."""

import random
import runpy
from pathlib import Path

import pytest
from support.model_pager import ModelPager

torch = pytest.importorskip("torch")
F = torch.nn.functional

from support.cpu_tiler import CpuTiler, intercepting  # noqa: E402

from oversub.frameworks.torch import attention, compiled, independent, losses  # noqa: E402
from oversub.frameworks.torch.operator import Operator  # noqa: E402
from oversub.frameworks.torch.signatures import Signature  # noqa: E402

WORK = runpy.run_path(str(Path(__file__).parents[1] / "hardware/cases/torch_work.py"))
with_gradients = WORK["with_gradients"]


@pytest.fixture(scope="module")
def tiler():
    with intercepting(CpuTiler(ModelPager(capacity=256 * 1024, device=192 * 1024))) as tiler:
        yield tiler


def data():
    """Larger than the pager, so that an operator which is not cut is refused."""
    return torch.randn(320, 256, generator=torch.Generator().manual_seed(0))


def assert_same(actual, expected, exact=False):
    actual, expected = (r if isinstance(r, tuple) else (r,) for r in (actual, expected))
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = 0 if exact else 1e-4 * wanted.abs().max().item()
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)
        assert got.squeeze().stride() == wanted.squeeze().stride()


@pytest.mark.parametrize("name", [name for name in WORK if name.startswith(("exact_", "close_"))])
def test_results_equal_the_plain_ones(tiler, name):
    expected, x = WORK[name](data()), data()
    with tiler.switched_on():
        actual = WORK[name](x)
    assert_same(actual, expected, exact=name.startswith("exact_"))


def random_window_operation(seed):
    draw = random.Random(seed).randint
    kernel, stride, dilation = ([draw(1, most) for _ in "xy"] for most in (4, 4, 2))
    half = [draw(0, size // 2) for size in kernel]
    padding, extra = [draw(0, 5) for _ in "xy"], [draw(0, step - 1) for step in stride]
    up, pads_count = bool(draw(0, 1)), bool(draw(0, 1))
    shape = (1, 1, draw(40, 50), draw(40, 50))
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(s, generator=generator) for s in (shape, (1, 1, *kernel)))
    return [
        (lambda x, w, b: F.conv2d(x, w, b, stride, padding, dilation), x, weight, torch.ones(1)),
        (
            lambda x, w: F.conv_transpose2d(x, w, None, stride, padding, extra, 1, dilation),
            x,
            weight,
        ),
        (lambda x: F.max_pool2d(x, kernel, stride, half, dilation, up), x),
        (lambda x: F.avg_pool2d(x, kernel, stride, half, up, pads_count), x),
    ][seed % 4]


@pytest.mark.parametrize("seed", range(40))
def test_halos_for_any_kernel_stride_and_padding(tiler, monkeypatch, seed):
    operation = random_window_operation(seed)
    expected = with_gradients(*operation)
    largest = max(result.nbytes for result in expected)
    monkeypatch.setattr(tiler, "pager", ModelPager(largest, largest, granule=8, large=256))
    with tiler.switched_on():
        actual = with_gradients(*operation)
    assert_same(actual, expected)


def test_results_go_to_out_arguments(tiler):
    def work(x):
        values, places = torch.empty(0), torch.zeros(256, 320, dtype=torch.long).T
        torch.sort(x, stable=True, out=(values, places))
        return values, places, torch.softmax(x, 1, out=x), x

    expected, x = work(data()), data()
    with tiler.switched_on():
        actual = work(x)
    assert_same(actual, expected, exact=True)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.topk(257),
        lambda x: x.long().softmax(1),
        lambda x: F.nll_loss(x, torch.full((320,), 256)),
        lambda x: F.conv2d(x.view(-1, 8, 16, 16), torch.ones(2, 7, 3, 3)),
        lambda x: x.scatter_(1, torch.zeros(320, 1, dtype=torch.long), x.double()),
        lambda x: x.masked_scatter_(x > 0, torch.ones(9)),
        lambda x: torch.linalg.cholesky(x.view(-1, 16, 16)),
    ],
)
def test_mistakes_raise_what_they_always_do(tiler, work):
    with pytest.raises((RuntimeError, IndexError)) as plain:
        work(data())
    x = data()
    with tiler.switched_on(), pytest.raises(plain.type) as tiled:
        work(x)
    assert tiled.type is plain.type
    assert torch.equal(x, data())


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.index_copy(0, torch.tensor([3]), x[:1]),
        lambda x: x.index_add(0, torch.tensor([3]), x[:1]),
        lambda x: x.scatter(1, torch.zeros(len(x), 1, dtype=torch.long), x[:, 1:2]),
        lambda x: x.view(2, -1, 320).scatter_add(
            1, *[torch.ones(1, 1, 1).to(t) for t in (torch.long, x)]
        ),
    ],
)
def test_changed_copies_of_a_transposed_tensor_are_contiguous(tiler, work):
    expected, x = work(data().T), data().T
    with tiler.switched_on():
        actual = work(x)
    assert_same(actual, expected, exact=True)


def test_attention_with_dropout_is_refused(tiler):
    heads = data().view(-1, 4, 16, 16)
    with tiler.switched_on(), pytest.raises(torch.OutOfMemoryError):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads, 0.1)


def test_every_family_in_the_tables_is_an_operator():
    for family in independent.RULES | attention.RULES | losses.RULES:
        assert hasattr(torch.ops.aten, family), family


@pytest.mark.parametrize(
    ("family", "text"),
    [(f"_scaled_dot_product_{name}", text) for name, text in attention.FUSED.items()],
)
def test_signatures_of_attention_fit_the_schemas(family, text):
    """Most have no kernel for the CPU."""
    overload = getattr(torch.ops.aten, family).default
    names = Operator(overload).operands
    operands, results = Signature(text).patterns(len(names))
    assert len(results) == len(overload._schema.returns)
    for name, pattern in zip(names, operands, strict=True):
        assert ("h" in pattern) == (name in ("key", "value")), name
        assert (pattern == "") == name.startswith(("philox", "cum_seq")), name


@pytest.fixture(params=[False, True], ids=["fixed", "dynamic"])
def runs_compiled(tiler, request):
    compiled_calls = []

    def backend(graph, _):
        def generated(*args):
            compiled_calls.append(None)
            return graph(*args)

        return compiled.compile_with_fallback(tiler, graph, lambda: generated)

    def run(function, *args):
        compiled_calls.clear()
        result = torch.compile(function, backend=backend, dynamic=request.param)(*args)
        assert torch.equal(result, function(*args))
        return bool(compiled_calls)

    torch.compiler.reset()
    return run


def test_flex_attention_stays_compiled(runs_compiled):
    from torch.nn.attention.flex_attention import flex_attention

    assert runs_compiled(lambda x: flex_attention(x, x, x), data().view(1, 20, 16, 256))


def test_a_compiled_graph_runs_eagerly_only_when_its_data_is_too_large(runs_compiled):
    def softmax(x):
        return x.softmax(1)

    assert runs_compiled(softmax, data()[:100].clone())
    assert not runs_compiled(softmax, data()[:200].clone())
    assert not runs_compiled(softmax, data()[:100].clone().requires_grad_())
    column = data()[:, :2].clone()
    assert runs_compiled(lambda x: (x[:, None] - x).square().sum(0), column)
    assert not runs_compiled(lambda x: (x @ x.T).sum(0), column)


def test_a_compiled_graph_may_compute_its_sizes_in_floating_point(runs_compiled):
    def enlarge(x):
        return F.interpolate(x, scale_factor=1.7)

    assert runs_compiled(enlarge, torch.ones(2, 3, 20, 30))
    assert not runs_compiled(enlarge, torch.ones(2, 3, 60, 70))


def test_weights_that_fit_stay_compiled_for_inference(runs_compiled):
    weight, x = torch.nn.Parameter(data()[:200].clone()), torch.ones(2, 256)
    with torch.no_grad():
        assert runs_compiled(lambda x, weight: F.linear(x, weight), x, weight)


def test_a_checkpoint_in_a_graph_run_eagerly_repeats_its_dropout(tiler):
    from torch.utils.checkpoint import checkpoint

    def backend(graph, _):
        return compiled.compile_with_fallback(tiler, graph, lambda: None)

    x = torch.ones(320, 256, requires_grad=True)
    y = torch.compile(lambda x: checkpoint(F.dropout, x, use_reentrant=False), backend=backend)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_dynamo_cannot_look_past_the_fallback(tiler):
    """Older releases call whatever this attribute names."""

    def backend(graph, _):
        run = compiled.compile_with_fallback(
            tiler, graph, lambda: torch.compiler.disable(graph.forward)
        )
        assert not hasattr(run, "_torchdynamo_orig_callable")
        return run

    torch.compile(lambda x: x + 1, backend=backend)(data())
