"""CuPy's gates and rules, on the stand-in. A launch that names more than 224 KiB fails the test."""

import ast
import contextlib
import functools
import importlib
import pickle
import sys
import types
from unittest import mock

import numpy as np
import pytest
from support import model_hook, paging, processes, simulator
from support.cuda import MiB
from support.fake_cupy import OutOfMemoryError, device
from support.garbage import leaving_no_cycles

from oversub._native import gpu

ROWS, COLUMNS = 240, 272  # 255 KiB of float32: a thousandth of the GPU cases' size
GPU_CASES = simulator.ROOT / "tests/hardware/cases"
ONE_THREAD = {"OPENBLAS_NUM_THREADS": 1}


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    """Here, the tests that take it share one child, whose data exceeds the budgets."""
    options = {
        "env": processes.environment("sim", ONE_THREAD),
        "cwd": tmp_path_factory.mktemp("cupy"),
    }
    with processes.Interpreter(**options) as child:
        yield lambda function, keywords: child.call(function, keywords=keywords)
        child.finish(processes.TIMEOUT)


@functools.cache
def started(cuda):
    cupy, hook = model_hook.start(cuda)
    cuda.alloc(model_hook.PAST_THE_BUDGETS)
    return cupy, hook


def on_host(result):
    if isinstance(result, tuple):
        return [array for part in result for array in on_host(part)]
    return [np.array(device.values_of(result))]


@functools.cache
def inputs():
    """`x` and `wide` hold small whole numbers, whose sums are exact."""
    random = np.random.default_rng(0)
    return {
        "x": random.integers(-2, 3, (ROWS, COLUMNS)).astype("f"),
        "wide": random.integers(-2, 3, (8, ROWS * 50)).astype("f"),
        "rows": random.permutation(ROWS)[:200] - 100,
    }


def variables(xp):
    return {"xp": xp, "np": np} | {name: xp.array(values) for name, values in inputs().items()}


def run_program(xp, program):
    """The value of its last statement, and then the inputs."""
    names = variables(xp)
    *steps, last = program.split("; ")
    exec("\n".join(steps), names)
    return on_host((eval(last, names), *(names[name] for name in inputs())))


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


# The programs of the GPU tests

WITHOUT_A_NUMPY_TWIN = ("own_elementwise_kernel", "generator", "random_state", "randint", "views")
OPERATIONS = ("cupy_tiled_orders", "cupy_tiled_libraries", "cupy_tiled_factors")


def gpu_cases(*modules):
    return [
        (module, node.name.removeprefix("case_"))
        for module in modules
        for node in ast.parse((GPU_CASES / f"{module}.py").read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
    ]


@pytest.mark.parametrize(
    ("module", "case"), gpu_cases("cupy_tiles", "cupy_tiled_reductions", *OPERATIONS)
)
def test_the_gpu_tests_case(cuda, module, case):
    _, hook = started(cuda)

    def both_ways(_, make, work):
        x = make()
        if case in WITHOUT_A_NUMPY_TWIN or module in OPERATIONS:
            with hook.with_capacity(2**40):
                expected = work(make())
        else:
            with mock.patch.object(cases, "cp", np), mock.patch.object(tiles, "cp", np):
                expected = work(x.get())
        return enumerate(zip(on_host(expected), on_host(work(x)), strict=True))

    scaled_down = {
        "cupy_kit": types.SimpleNamespace(reset=None),
        "shrunken": types.SimpleNamespace(
            ROWS=ROWS, COLUMNS=COLUMNS, both_ways=both_ways, shrunken=contextlib.nullcontext
        ),
    }
    with mock.patch.dict(sys.modules, scaled_down), mock.patch("sys.path", [str(GPU_CASES)]):
        tiles, cases = map(importlib.import_module, ("cupy_tiles", module))
    getattr(cases, f"case_{case}")()


# Against NumPy, results and inputs alike

TILED = [
    # Element-wise
    "xp.add(x, x[:, :1], out=x[::-1])",
    "x[:, ::2] = x[:, 1::2]; x",
    "xp.modf(x / 4, out=(x, xp.empty(x.shape)))",
    "xp.modf(x[:40] / 4, out=(None, x[100:140]))",
    "xp.copyto(x, x[0], where=x > 0); x",
    "x.T.astype('d').strides",
    "xp.arange(3, 10**5, dtype='D'), xp.arange(7)",
    # Reductions
    "x.sum((0, 1), 'd', None, True), x.reshape(4, 60, -1).sum(axis=(0, -1))",
    "out = xp.empty(272); x.sum(0, out=out) is out, out",
    "x.max(1, x[:, 0])",
    "wide.sum(0)",
    "x.astype('e').sum(), x.astype('i').mean(1)",
    "y = xp.where(x == 0, 1, x / abs(x)); y.prod(0), y.prod(dtype='d')",
    "x[9, 9] = x[200, 3] = np.nan; xp.nanmax(x, 0), xp.nanmin(x), xp.nansum(x), x.argmax()",
    "xp.nanprod(x / abs(x), 1)",
    "x[230, 5] = 9; (x < 9).astype('f').all(1), x.all(), x.argmax(keepdims=True)",
    "x[:0].take(rows, 1), x[:0].sum(0), x[3, 3].sum(), x[5].sum(()), x[:, 5].max()",
    # Products
    "out = xp.empty((240, 240)); xp.matmul(x, x.T, out=out) is out, out",
    "xp.matmul(x[:, :240], x[:, 32:], out=x[:, 10:250])",
    "xp.matmul(x, x[:9].T, dtype='d')",
    # With the depth cut, sums are still in the operands' type and not in that of `out`.
    "y = x.reshape(1, -1).astype('d'); z = y * 0 + 1; y += 2**30; y[:, ::2] -= 2**31; "
    "xp.matmul(y, z.T, out=xp.empty((1, 1), 'f'))",
    "y = xp.concatenate([x.reshape(1, -1) > 0] * 4, 1); xp.matmul(y, y.T, out=xp.empty((1, 1)))",
    "x.reshape(4, 60, -1) @ x[:9].T.astype('d')",
    "out = xp.empty(240, 'f'); x.dot(x[0], out) is out, out",
    "x[:, :1] @ x[:1], x.dot(x[0, 0]), x[:2].dot(x[:4].reshape(2, 272, 2))",
    "xp.tensordot(x.reshape(20, 12, -1), x[:, :3].reshape(20, 12, 3), ((0, 1), (0, 1))).T",
    "xp.vdot(x[0], x[1])",
    # Joins
    "xp.concatenate([x, x[:, :3].astype('d')], -1), xp.concatenate((x, x), dtype='e')",
    "xp.concatenate([x[:100] + 1, x[100:]], out=x)",
    "xp.concatenate([x[n] for n in range(10)], out=x[100:110].reshape(-1))",
    # Indexing
    "x[rows[:20].reshape(2, 10)], x[:, rows[:9]], x[[3, -1]]",
    "x[np.arange(5)], x[5:, 3:][rows[:9] // 2]",
    "x.take(rows * 300), x.take([1, 239], 0), x.take(3, -1)",
    "out = xp.empty((20, 272), 'f'); x.take(rows[:20], 0, out) is out, out",
    "x[rows] = x[:200]; x",
    "x[10:, rows] = x[10:, :1].astype('d'); x",
    "x[[0, 239]] = np.ones(272); x",
    "x[x > 0] = x[0, 0] + 7; x",
    "x[5, rows] = 7; x[5, rows], x[5][x[5] > 0]",
    "x[rows[:0]], x[:, rows[:0]], x.take(rows[:0])",
    "x[rows[:0]] = 7; x[:, rows[:0]] = x[:, :1]; x",
    "x[7:9][x[7:9] > 0] = 5; x",
    "y = x.reshape(12, 20, -1)[:, 3:, 5:]; y[rows[:30] % 12, rows[:30] % 17], y[:, rows[:9] % 17]",
    "y = x.reshape(12, 20, -1)[:, 3:]; y[[0, 11], [16, 2]] = x[:2] + 5; x",
    "x.T.take(rows * 300), x.take([1, 239], 0, out=x[:2, ::-1])",
    "xp.add.at(x, (slice(None), rows // 2), x[:, :200] + 1); x",
    "x.T.put(rows * 300, x[0, :7] + 5); x.put(rows * 400, 9, 'clip'); x.put(rows, x[1], 'raise')",
    "x.compress(x[:, 0] > 0, 0), x.compress([0, 1, 1], 1)",
    # Masks
    "x[x > 0], x.T[x.T > 0], x[x > 9], x[x[:, 0] > 0], x[..., x[0] > 0]",
    "x[x[:, 0] > 5], x[[True, False] * 120], x[np.eye(240, 272, dtype=bool)]",
    "x[x > 0] = x[0, :1]; x.T[x.T < 0] = x[x < 0] * 3; x",
    "x[x[:, 0] > 0] = x[1]; x[5:, x[9] < 0] = 8; x",
    "y = x.reshape(12, 20, -1); y[y[..., 0] > 0, [3]]",
    "x.nonzero(), xp.argwhere(x.T > 1), x[:, 5].nonzero()",
    # Sorts
    "x.reshape(-1).sort(); wide.sort(0); x",
    "x[3::7, 5] = np.nan; x.argsort(None, 'stable'), x.T.argsort(kind='stable')",
    "xp.sort(x[:, 5]), x[20:40].sort(), x[50:70].sort(0), x[9].argsort(-1, 'stable')",
    "xp.partition(wide, [5, -1])[:, [5, -1]], x.take(x.argpartition(999, None)[999])",
    "x[3::7, 5] = np.nan; xp.unique(x), xp.unique(x, return_counts=True, equal_nan=False)",
    "xp.lexsort(wide[:3])",
    # Scans
    "x[:, 5].cumsum(), x[:20].cumsum(1), xp.cumsum(x[0], out=x[1])",
    "x.cumsum(1, out=x[::-1]), (x > 0).cumsum(), x.T.cumsum(-1, 'd')",
    "xp.where(x < 0, -1, 1).cumprod(0)",
    # Histograms
    "xp.histogram(x, 3), xp.histogram(x.T, [-1, 0, 2], density=True)",
    "xp.histogram(x, 4, (-1, 1), weights=x.astype('d'))",
    "xp.bincount(abs(wide).astype(int).reshape(-1) * 9999, wide.reshape(-1))",
    "xp.searchsorted(xp.arange(-1, 2), x, 'right')",
]


@pytest.mark.parametrize("program", TILED)
def test_results_and_inputs_are_numpys(cuda, program):
    cupy, _ = started(cuda)
    with np.errstate(invalid="ignore"), leaving_no_cycles(cupy.ndarray):
        assert_same(run_program(cupy, program), run_program(np, program))


SUBTRACT = "xp.ElementwiseKernel('T a, T b', 'T c', 'c = a - b'"
SQUARES = "xp.ReductionKernel('T x', 'T y', 'x * x', 'a + b', 'y = a', '0', 'squares')"
DOUBLE = "lambda a: np.multiply(a, 2, out=a)"
FOREIGN = "type('Foreign', (), {'__cuda_array_interface__': x[5:].__cuda_array_interface__})()"


@pytest.mark.parametrize(
    ("program", "in_numpy"),
    [
        (f"{SUBTRACT})(x, x[0])", "x - x[0]"),
        (f"{SUBTRACT}, no_return=True)(x, 1, x) is None", "x -= 1; True"),
        (f"{SUBTRACT}, preamble='#define TWICE(a) 2 * a')(x, 1)", "x - 1"),
        (f"{SQUARES}(x[:9], axis=0, out=x[9])", "(x[:9] ** 2).sum(0, out=x[9])"),
        (f"{SQUARES}(wide[:, 1:2], axis=1, out=x[:8, 0])", "x[:8, 0] = wide[:, 1] ** 2; x[:8, 0]"),
        (f"xp.cuda.Function({DOUBLE})(1, 1, (x[100:110],)); x", "x[100:110] *= 2; x"),
        (
            f"xp._core._fusion_kernel.FusedKernel({DOUBLE}).execute((x[:, 3],), ()); x",
            "x[:, 3] *= 2; x",
        ),
        ("xp.cublas.scal(2, x[:, 3]); x", "x[:, 3] *= 2; x"),
        ("xp.cuda.cufft.Plan1d(np.sin).fft(x[0], x[1], 1); x", "x[1] = np.sin(x[0]); x"),
        (
            "xp.ElementwiseKernel('raw T a, T b', 'T c', 'c = a[int64(b)]')(x[0], x)",
            "x[0][x.astype(int)]",
        ),
        (
            "x[200, 3] = np.nan; "
            "xp.ReductionKernel('T x', 'bool y', 'x != x', 'a + b', 'y = a', '0', '_exists_nan')"
            "(x, axis=0)",
            "x[200, 3] = np.nan; np.isnan(x).any(0)",
        ),
        (f"xp.add({FOREIGN}, 1)", "x[5:] + 1"),
        ("x.take(rows[:9] + 480, 0)", "x[rows[:9]]"),
    ],
)
def test_what_numpy_spells_differently(cuda, program, in_numpy):
    cupy, _ = started(cuda)
    assert_same(run_program(cupy, program), run_program(np, in_numpy))


@pytest.mark.parametrize("program", ["x.argsort(None, 'stable')", "x[x > 0]", "x[rows]"])
def test_tiles_of_a_small_array_that_nearly_fills_the_budgets_are_not_cut_again(cuda, program):
    cupy, hook = started(cuda)
    host = {"xp": np, "x": inputs()["x"][:170], "rows": inputs()["rows"]}
    with (
        mock.patch.object(hook, "large", 200 * 1024),
        mock.patch.object(hook, "launch", side_effect=hook.launch) as launch,
    ):
        result = eval(program, {"xp": cupy} | {n: cupy.array(host[n]) for n in ("x", "rows")})
    assert_same(on_host(result), [eval(program, host)])
    assert launch.call_count < 600


def test_a_raw_kernel_may_reach_past_a_view_of_an_array_that_fits(cuda):
    cupy, _ = started(cuda)
    x = cupy.zeros(2**15, "f")
    cupy.cuda.Function(lambda _: device.launch(x) and x.values.fill(1))(1, 1, (x[:5],))
    assert x.get().all()


@pytest.mark.parametrize(
    "program",
    [
        "r = xp.random.default_rng(1); r.uniform(1, 2, 60001), r.random(5)",
        "r = xp.random.default_rng(1); r.random(x.shape, 'f', x) is x, r.random(5)",
        "r = xp.random.default_rng(1); r.standard_normal(None, 'f', x[:50].T), r.random(5)",
        "r = xp.random.default_rng(1); r.standard_gamma(abs(x[0]), (40, 272)), r.random()",
        "r = xp.random.RandomState(1); r.randint(0, 2**32 * 7 // 8, 60001), r.rand(5)",
    ],
)
def test_seeded_numbers_and_the_state_after_them_are_those_of_a_large_gpu(cuda, program):
    cupy, hook = started(cuda)
    with hook.with_capacity(2**40):
        expected = run_program(cupy, program)
    assert_same(run_program(cupy, program), expected)


@pytest.mark.parametrize(
    "options", [{}, {"edgeitems": 1, "linewidth": 20}, {"precision": 2, "legacy": "1.25"}]
)
def test_printing_downloads_only_the_edges(cuda, options):
    cupy, _ = started(cuda)
    host = np.random.default_rng(0).normal(size=(30, 4, 600))
    x = cupy.asarray(host)
    get = mock.patch.object(cupy.ndarray, "get", autospec=True, side_effect=cupy.ndarray.get)
    with np.printoptions(**options), get as downloads:
        for show in str, repr, format, lambda a: repr(a[0, 0, :5]), lambda a: f"{a[1, 1, 1]:.1f}":
            assert show(x) == show(host)
    assert sum(call.args[0].size for call in downloads.call_args_list) < 500


# Errors

MISTAKES = (IndexError, NotImplementedError, TypeError, ValueError)


def raised_with_data_intact(cupy, program, kinds):
    names = variables(cupy)
    with pytest.raises(kinds) as caught:
        exec(program, names)
    assert np.array_equal((names["x"] + 1).get(), inputs()["x"] + 1)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("fft", "xp.fft.fftn(x, axes=(0, 0))"),
        ("qr", "xp.linalg.qr(x[None])"),
        ("scal", "xp.cublas.scal(2, x)"),
        ("squares", f"{SQUARES}(x)"),
        ("a raw kernel", f"xp.cuda.Function({DOUBLE})(1, 1, (x,))"),
        ("kernel", "xp.ElementwiseKernel('', 'T y', 'y = i')(x)"),
        ("kernel", "xp.ElementwiseKernel('raw T a', 'T y', 'y = a[0]')(x[0], x)"),
        ("kernel", f"{SUBTRACT}, preamble='#define HERE \\\\\\n i')(x, 1, x)"),
        ("kernel", f"{SUBTRACT}, preamble='int lane() {{ return threadIdx.x }}')(x, 1, x)"),
        ("kernel", f"{SUBTRACT}, loop_prep='int once')(x, 1, x)"),
        ("kernel", f"{SUBTRACT})(x, 1, x, stream=object())"),
        ("cupy_modf", "xp.modf(x, out=(None, x))"),
        ("kernel", "xp.searchsorted(x.reshape(-1), x)"),
        ("standard_gamma", "xp.random.default_rng(0).standard_gamma(x[0], x.shape)"),
    ],
)
def test_what_cannot_be_tiled_is_refused_by_name_with_the_data_intact(cuda, name, program):
    cupy, _ = started(cuda)
    message = raised_with_data_intact(cupy, program, OutOfMemoryError)
    assert f"oversub: {name} cannot be split" in message and "--host-budget" in message


@pytest.mark.parametrize(
    "program",
    [
        "x + x.T",
        "xp.add(x, 1, out=x[0])",
        "x.sum(2)",
        "x.sum(0, out=x[:2])",
        "x[:9] @ x[:9]",
        "x[:9] @ 2",
        "x @ 2",
        "xp.concatenate([x, x.T])",
        "xp.concatenate([x, np.ones((1, 272))])",
        "xp.concatenate([x, x], out=x)",
        "xp.concatenate([x, x], dtype=int)",
        "x[:9].take(rows, 2)",
        "x.take(rows, 0, x)",
        "x[x[:9] > 0]",
        "x[:, x[:, 0] > 0] = 1",
        "x[x > 0] = x[0]",
        "x.put(abs(rows) + x.size, 7, 'raise')",
        "x.sort(2)",
        "x.T.sort()",
        "x.argsort(kind='any')",
        "x.partition(272)",
        "x.cumsum(2)",
        "xp.histogram(x, 0)",
        "xp.bincount(x.astype(int).reshape(-1))",
        "xp.fft.fft(x, 0)",
        "xp.fft.fftn(x, norm='none')",
        "xp.linalg.inv(x.reshape(-1, 4, 2))",
        "xp.random.default_rng(0).standard_normal(out=x[:9])",
    ],
)
def test_a_mistake_gets_cupys_own_error(cuda, program):
    cupy, hook = started(cuda)
    with hook.with_capacity(2**40):
        expected = raised_with_data_intact(cupy, program, MISTAKES)
    assert raised_with_data_intact(cupy, program, MISTAKES) == expected


@pytest.mark.parametrize("program", ["x @ x.T", "x.T.dot(x)", "xp.tensordot(x, x, ((0,), (0,)))"])
def test_a_product_that_fits_in_memory_is_tiled_to_fit_the_gpu(cuda, program):
    cupy, hook = started(cuda)
    named = []

    def declare(ranges, guarded, original=hook.declare):
        named.append(hook.footprint(ranges))
        return original(ranges, guarded)

    names, gpu_size = variables(cupy), 192 * 1024
    crowded = {"_device": gpu_size, "is_crowded": True, "declare": declare}
    with hook.with_capacity(2**40), mock.patch.multiple(hook, **crowded):
        actual = eval(program, names)
    assert_same(on_host(actual), on_host(eval(program, variables(np))))
    assert 0 < max(named) <= gpu_size


def test_a_product_with_what_is_no_array_is_left_to_that_operand(cuda):
    class Operator:
        def __rmatmul__(self, other):
            return self, other

    cupy, _ = started(cuda)
    x, operator = variables(cupy)["x"], Operator()
    right, left = x @ operator
    assert right is operator and left is x


def test_a_gated_function_can_be_pickled(cuda):
    cupy, _ = started(cuda)
    assert pickle.loads(pickle.dumps(cupy.fft.fft)) is cupy.fft.fft


# The operation that first takes the data past the budgets


def cross_the_budgets(cuda):
    cupy, hook = model_hook.start(cuda)
    pool = cupy.get_default_memory_pool()
    host = np.arange(512, dtype="f")
    line = cupy.asarray(host)

    def draw():
        return cupy.random.default_rng(0).standard_gamma(2, 2**17)

    with pytest.raises(AssertionError, match="an unguarded launch"):
        line[:, None] + line  # While the data fits, the gates pass it on whole.
    with hook.with_capacity(2**40):
        drawn = draw().get()

    cupy.cuda.set_allocator(lambda n: pool.malloc(n if n < MiB else model_hook.PAST_THE_BUDGETS))
    for work, expected in [
        (lambda: line[:, None] + line, host[:, None] + host),
        (lambda: line[:, None] @ line[None], host[:, None] * host),
        (draw, drawn),
        (
            lambda: cupy.broadcast_to(line > 0, (512, 512)).cumsum(0),
            (host > 0) * (host + 1)[:, None].astype(int),
        ),
    ]:
        pool.free_all_blocks()
        paging.wait_until(lambda: not gpu.exceeds_memory())
        assert np.array_equal(work().get(), expected)


def test_the_call_that_crosses_the_budgets_is_made_again_in_tiles(run):
    run(cross_the_budgets, env=ONE_THREAD)
