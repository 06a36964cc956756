"""The PyTorch front end on CPU tensors, against the same code without it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.garbage import leaving_no_cycles
from support.model_pager import ModelPager

torch = pytest.importorskip("torch")
F = torch.nn.functional

from support.cpu_tiler import CpuTiler, intercepting  # noqa: E402


def own_kernel(x):
    with torch.device("meta"):
        return x @ x, torch.empty(1)


@pytest.fixture(scope="module")
def tiler():
    library = torch.library.Library("own", "DEF")
    library.define("square(Tensor x) -> (Tensor, Tensor)")
    library.impl("square", own_kernel, "CPU")
    with intercepting(CpuTiler(ModelPager(capacity=128 * 1024, device=96 * 1024))) as tiler:
        yield tiler


@pytest.fixture
def tiling(tiler):
    return tiler.switched_on


def data(*shape, dtype=torch.float32, seed=0):
    """Small whole numbers, whose sums are exact. The default shape is larger than the pager."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 10, shape or (200, 210), generator=generator).to(dtype)


def rows(count, below=200):
    return torch.randint(below, (count,), generator=torch.Generator().manual_seed(1))


def assign(x, key, value):
    x[key] = value
    return x


def with_nan(x):
    return x.masked_fill(x == 3, torch.nan)


def after_seeding(fill):
    torch.manual_seed(5)
    return fill(), torch.rand(3)


def gradient(function, x):
    x = x.requires_grad_()
    result = function(x)
    return result, *torch.autograd.grad(result, x, torch.ones_like(result))


def optimize(x, **options):
    weights = [x, *(data(50, 100, seed=seed) for seed in range(3))]
    optimizer = torch.optim.AdamW(weights, **options)
    for weight in weights:
        weight.grad = weight * 2
    optimizer.step()
    return weights


EXACT = {
    "the one-liner": lambda x: str(x.pow_(2)),
    "number": lambda x: (x * 2, 2 - x, x % 4, x > 0, x.half() * 0.1, x.to(torch.int8) / 3),
    "number with a small tensor": lambda x: (x[0, 0].half() * 0.1, x[0].int() % 2.5, x[0, 0] + 1j),
    "broadcast": lambda x: (x + x[3], x[:, :1] * x, torch.where(x > 0, x, 1.0)),
    "outer product": lambda x: x[0, :, None] * x[1],
    "layout": lambda x: (x.T.abs(), x.T.contiguous(), x[::2].neg(), x[:200, :200] + x.T[:200]),
    "channels last": lambda x: x.view(10, 20, 10, 21).to(memory_format=torch.channels_last).relu(),
    "cast": lambda x: (x.double(), x.bool(), x.cfloat().conj() * 1j),
    "out": lambda x: (torch.mul(x, x, out=torch.empty(0)), torch.add(x, 1, out=x.double())),
    "in place": lambda x: (
        x.mul_(x).clamp_(max=9).masked_fill_(x == 4, -1).addcmul_(x, x[0].clone())
    ),
    "interleaved": lambda x: assign(x, (..., slice(0, None, 2)), x[:, 1::2]),
    "two results": lambda x: tuple(torch.frexp(x)),
    "fills": lambda x: (torch.ones_like(x), torch.full((300, 200), 3), x.zero_()),
    "arange": lambda x: (torch.arange(50000), torch.arange(9, -9e3, -0.25)),
    "uniform": lambda x: after_seeding(lambda: torch.rand(200, 210)),
    "random view": lambda x: after_seeding(lambda: x.T[:190].random_(5)),
    "dropout": lambda x: after_seeding(lambda: torch.native_dropout(x.T, 0.3, True)),
    "sum": lambda x: (x.sum(), x.sum(0), x.sum(-1, keepdim=True), x.T.sum((0, 1)), (x > 0).sum()),
    "sum into out": lambda x: torch.sum(x, 1, out=torch.empty(0, dtype=torch.double)),
    "sum of a short axis": lambda x: x.view(2, -1).sum(0),
    "nansum": lambda x: with_nan(x).nansum(0),
    "prod": lambda x: (x.sign().prod(1), (x.abs() + 1).sign().prod()),
    "extremes": lambda x: (x.max(), x.amin(0), *x.aminmax(dim=1), with_nan(x).min()),
    "arg": lambda x: (x.argmax(), x.T.argmin(), x.argmin(1), *x.max(0), *with_nan(x).min(1, True)),
    "logic": lambda x: (x.any(), x.all(0), x.count_nonzero(1), torch.equal(x, x + 0)),
    "cat": lambda x: (torch.cat([x, x.double(), torch.empty(0)], 1), torch.stack([x[0]] * 300)),
    "rows": lambda x: (x[rows(5)], x[rows(300).view(3, -1) - 200], x.index_select(1, rows(9))),
    "embedding": lambda x: F.embedding(rows(40).view(5, 8), x),
    "row assignment": lambda x: assign(x, torch.arange(0, 200, 3), data(210)),
    "mask assignment": lambda x: assign(x, x > 0, 1),
    "assignment through a mask": lambda x: assign(x, x > 0, x[x > 0].flip(0)),
    "indices apart": lambda x: assign(
        x.view(200, 10, 21), (rows(1), ..., rows(1, 21)), x[0, :10] + 1
    ),
    "copied rows": lambda x: x.index_copy(0, torch.arange(3), x[5:8]).index_fill_(
        1, rows(4) - 200, 7
    ),
    "integer matmul": lambda x: torch._int_mm(x.char().repeat(2, 1), x[:40].char().T),
    "matmul with activation": lambda x: torch._addmm_activation(x[0, :200], x, x.T),
    "matmul": lambda x: (x @ x.T, x @ x[0], x[:, 0] @ x, x.view(-1) @ x.view(-1)),
    "batched matmul": lambda x: x.view(10, 20, 210) @ x.view(10, 210, 20),
    "linear": lambda x: (F.linear(x, x, x[:, 0]), torch.addmm(x, x[:, :200], x, beta=2, alpha=3)),
    "fractions of integers": lambda x: torch.baddbmm(
        x.long()[None, :, :200], x.long()[None], x.long().T[None], beta=0.6, alpha=2.5
    ),
    "alpha of zero": lambda x: torch.addmm(x, with_nan(x)[:, :200], x, alpha=0),
    "alpha that keeps half precision in range": lambda x: torch.baddbmm(
        x.half()[:1, :1], *(64 * x.half().view(s) for s in [(420, 10, 10)] * 2), alpha=2**-12
    ),
    "addmm in place": lambda x: x.addmm_(data(200, 30), data(30, 210)),
    "views": lambda x: (*x[100].sort(), x[50:60].cumsum(0), *x[:, 7].topk(5), x[::50].flip(0)),
    "view in place": lambda x: (x[:, 7].cumsum_(0), x),
    "gradient of pointwise": lambda x: gradient(lambda x: (x * x).relu().sum(), x),
    "gradient of max": lambda x: (*gradient(lambda x: x.max(0).values, x), x.amax(1)),
    "gradient of matmul": lambda x: gradient(lambda x: x @ x.T, x),
    "gradient of cat": lambda x: gradient(lambda x: torch.cat([x, x[1:]]), x),
    "gradient of rows": lambda x: gradient(lambda x: x[rows(90)] + x.index_select(0, rows(90)), x),
    "gradient of embedding": lambda x: gradient(lambda x: F.embedding(rows(90, 9), x, 3), x),
}
CLOSE = {
    "mean": lambda x: (x.mean(), x.mean(0), x.bfloat16().abs().mean(), x.half().mean(1)),
    "variance": lambda x: (x.var(), x.std(0), *torch.var_mean(x, 1, correction=0)),
    "norm": lambda x: (x.norm(), x.norm(1, dim=0), x.norm(torch.inf), x.norm(0)),
    "linspace": lambda x: torch.linspace(-3, 7, 50001),
    "bfloat16 matmul": lambda x: x.abs().bfloat16() @ x.abs().bfloat16().T,
    "gradient of variance": lambda x: gradient(lambda x: x.tanh().std(1).mean(), x),
    "foreach": lambda x: optimize(x, foreach=True),
    "foreach of a number": lambda x: torch._foreach_pow(0.9, [x, x[0]])[0],
    "fused": lambda x: optimize(x, fused=True),
}


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_results_equal_the_plain_ones(tiling, name):
    work = (EXACT | CLOSE)[name]
    expected, x = work(data()), data()
    with tiling(), leaving_no_cycles(torch.Tensor):
        actual = work(x)
    if isinstance(expected, str):
        assert actual == expected
    else:
        exact = {"rtol": 0, "atol": 0} if name in EXACT else {}
        torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True, **exact)


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("linalg_qr", torch.linalg.qr),
        ("native_dropout", lambda x: torch.native_dropout(x.view(torch.double), 0.5, True)),
        ("put", lambda x: x.put_(rows(5), data(5))),
        ("scatter_reduce", lambda x: x.view(-1).scatter_reduce_(0, rows(5), data(5), "amax")),
        # Only its result is too large, so it is the hook that stops it.
        ("upsample", lambda x: F.interpolate(x[None, :1], scale_factor=400)),
    ],
)
def test_what_cannot_fit_is_refused_with_the_data_intact(tiling, name, work):
    x = data()
    with tiling():
        with pytest.raises(torch.OutOfMemoryError, match=f"aten::{name}.*--host-budget"):
            work(x)
        assert torch.equal(x, data())


@pytest.mark.parametrize(
    ("error", "work"),
    [
        (RuntimeError, lambda x: x.add_(x.T.clone())),
        (RuntimeError, lambda x: x[100:].add_(x[:100].double().cfloat())),
        (RuntimeError, lambda x: x[60:].add_(x[:-60])),
        (IndexError, lambda x: x[torch.tensor([0, 200])]),
        (IndexError, lambda x: x.sum(2)),
        (RuntimeError, lambda x: x @ x),
        (RuntimeError, lambda x: x[:1].addmm_(data(200, 30), data(30, 210))),
    ],
)
def test_mistakes_raise_what_they_always_do(tiling, error, work):
    x = data()
    with pytest.raises(error):
        work(x)
    with tiling(), pytest.raises(error) as raised:
        work(x)
    assert not isinstance(raised.value, torch.OutOfMemoryError)
    assert torch.equal(x, data())


def test_threads_are_covered_without_being_told(tiling):
    x = data()

    def work(factor):
        with pytest.raises(torch.OutOfMemoryError):
            torch.linalg.qr(x)
        return (x * factor).sum()

    with tiling(), ThreadPoolExecutor(2) as pool:
        sums = list(pool.map(work, range(4)))
    assert sums == [x.sum() * factor for factor in range(4)]


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("cpu")],
    ids=["inference", "autocast", "device"],
)
def test_modes(tiling, mode):
    def work():
        with mode():
            x = data()
            return (x @ x.T) * 2, x.sum(0)

    expected = work()
    with tiling():
        actual = work()
    torch.testing.assert_close(actual, expected)


def test_sparse_tensors_vmap_and_compile_pass_through(tiling):
    def work(x):
        small = x[:5, :5].clone()
        compiled = torch.compile(lambda a: (a * 2).sum(0), backend="eager")
        return small.to_sparse() * 2 @ small, torch.vmap(lambda row: row % 3)(x), compiled(x)

    expected = work(data())
    with tiling():
        actual = work(data())
    torch.testing.assert_close(actual, expected)


def test_a_number_that_pytorch_has_put_on_a_device_reaches_the_kernel(tiling):
    """As it does for the 2 of `pow(2, x)`; here the CPU's kernel puts it on the meta device."""
    x, cpu = torch.ones(3, device="meta"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    out = torch.empty_like(x)
    with tiling():
        assert torch.ops.aten.pow.Scalar_out.redispatch(cpu, 2, x, out=out) is out


@pytest.mark.filterwarnings("ignore:own..square. an autograd kernel was not registered")
def test_a_programs_own_kernel_still_has_autograd_autocast_and_modes(tiling):
    x = data(3, 3).requires_grad_()
    with tiling(), torch.autocast("cpu"):
        square, placed = torch.ops.own.square(x)
    assert square.dtype == torch.bfloat16 and placed.is_meta
    ones = torch.ones(3, 3)
    assert torch.equal(*torch.autograd.grad(square.sum(), x), ones @ x.T + x.T @ ones)


WITH_OUT = {
    "gather": lambda x, i, out: torch.gather(x, 0, i, out=out),
    "index_select": lambda x, i, out: torch.index_select(x, 0, i, out=out),
    "index": lambda x, i, out: torch.ops.aten.index.Tensor_out(x, [i], out=out),
    "masked_select": lambda x, i, out: torch.masked_select(x, i > 0, out=out),
    "nonzero": lambda x, i, out: torch.nonzero(x, out=out),
    "index_add": lambda x, i, out: torch.index_add(x, 0, i, x, out=out),
    "index_copy": lambda x, i, out: torch.index_copy(x, 0, i, x, out=out),
    "scatter": lambda x, i, out: torch.scatter(x, 0, i, x, out=out),
    "take": lambda x, i, out: torch.take(x, i, out=out),
    "renorm": lambda x, i, out: torch.renorm(x.view(200, -1), 2, 0, 1, out=out),
}


@pytest.mark.parametrize("name", WITH_OUT)
def test_an_out_of_the_wrong_type_is_rejected_untouched(tiling, name):
    x, indices, out = data(42000), rows(42000, 42000), torch.empty(0, dtype=torch.double)
    with tiling(), pytest.raises(RuntimeError, match="Expected out tensor to have dtype"):
        WITH_OUT[name](x, indices, out)
    assert not out.numel()
    with pytest.raises(RuntimeError):
        WITH_OUT[name](x, indices, out)


def test_a_transform_converts_to_the_type_of_its_out(tiling):
    x, expected, out = data(42000), *(torch.empty(0, dtype=torch.cdouble) for _ in range(2))
    torch.fft.fft(x, out=expected)
    with tiling():
        torch.fft.fft(x, out=out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0.1)
