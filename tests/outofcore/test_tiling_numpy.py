"""The algorithms on NumPy arrays of every layout, against NumPy's own answers."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_pager import ModelPager
from support.numpy_tiler import NumpyTiler

from oversub.outofcore import elementwise, indexing, printing, products, reductions
from oversub.outofcore.call import Call

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
shapes = st.sampled_from([(9000,), (90, 101), (2, 4100), (4100, 3), (17, 1, 23, 29), (5, 40, 41)])

TILER = NumpyTiler(ModelPager(capacity=32 * 1024, device=24 * 1024))


@st.composite
def arrays(draw, shape, dtypes=("float32", "float64", "int32")):
    """Small whole numbers, whose sums are exact; transposed, reversed or with gaps."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    padded = [shape[axis] * abs(steps[axis]) for axis in order]
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(-9, 10, padded)
    stored = np.asarray(values, draw(st.sampled_from(dtypes))).transpose(np.argsort(order))
    return stored[(..., *(slice(None, None, step) for step in steps))]


@st.composite
def broadcastable(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return draw(arrays(tuple(draw(st.sampled_from([n, n, 1])) for n in kept)))


def tiled(ufunc, *inputs, out=None):
    """Applies a ufunc by the element-wise rule, and checks that every call fits."""

    def checked(*operands):
        assert TILER.need(operands) <= TILER.pager.capacity()
        return ufunc(*operands)

    arguments = inputs if out is None else (*inputs, out)
    call = Call("ufunc", checked, arguments, writes=(len(inputs),))
    return TILER.handle(call, elementwise.elementwise)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@seeded
@given(st.data(), shapes)
def test_elementwise(data, shape):
    a, b = data.draw(arrays(shape)), data.draw(broadcastable(shape))
    assert_same(tiled(np.subtract, b, a), b - a)
    out = data.draw(arrays(shape, ["float64"]))
    assert tiled(np.multiply, a, b, out=out) is out
    assert_same(out, (a * b).astype(float))


def test_two_results():
    x = np.linspace(-5, 5, 20000)
    assert_same(tiled(np.frexp, x), np.frexp(x))


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x),
        lambda x: (x, x[...]),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:-60], x[60:]),
        lambda x: (x, x.T),
        lambda x: (x, x[::-1]),
        lambda x: (x, x[50]),
    ],
)
def test_an_input_that_overlaps_the_output_is_read_as_it_was(views):
    x, expected = (np.arange(120.0 * 120).reshape(120, 120) for _ in range(2))
    target, source = views(x)
    tiled(np.add, target, source, out=target)
    target, source = views(expected)
    target += source.copy()
    assert_same(x, expected)


@seeded
@given(st.data(), shapes)
def test_reductions(data, shape):
    x = data.draw(arrays(shape))
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1))))
    options = {"axis": axes, "keepdims": True}
    assert_same(reductions.total(TILER, x, axes, np.sum(x).dtype), x.sum(**options))
    assert_same(reductions.extreme(TILER, x, axes, np.amax), x.max(**options))
    variance, mean = reductions.variance(TILER, x + 1e6, axes, np.dtype(float), ddof=0)
    np.testing.assert_allclose(variance, (x + 1e6).var(dtype=float, **options), atol=1e-6)
    np.testing.assert_allclose(mean, (x + 1e6).mean(dtype=float, **options))


def test_half_precision_sums_are_kept_wide():
    x = np.ones(60000, np.float16)
    assert reductions.total(TILER, x, (0,), x.dtype).item() == 60000


@seeded
@given(st.data(), shapes, st.booleans(), st.booleans())
def test_arg_reductions_find_the_first_tie_or_nan(data, shape, largest, with_nan):
    x = data.draw(arrays(shape, ["float32"]))
    if with_nan:
        x[x == 3] = np.nan
    axis = data.draw(st.sampled_from([None, *range(x.ndim)]))
    value, index = reductions.arg_extreme(TILER, x, axis, largest)
    assert_same(value, (np.max if largest else np.min)(x, axis, keepdims=True))
    assert_same(index, (np.argmax if largest else np.argmin)(x, axis, keepdims=True))


@seeded
@given(
    st.data(),
    st.sampled_from(
        [
            ((70, 90), (90, 80)),
            ((9000,), (9000,)),
            ((90, 100), (100,)),
            ((100,), (3, 100, 50)),
            ((120, 1), (1, 130)),
            ((4, 1, 30, 40), (3, 40, 20)),
            ((2, 5000), (5000, 2)),
        ]
    ),
)
def test_matmul(data, pair):
    a, b = (data.draw(arrays(shape, ["float32"])) for shape in pair)
    expected = np.asarray(a @ b)
    assert products.product_shape(a, b) == expected.shape
    out = data.draw(arrays(expected.shape, ["float32"]))
    products.matmul(TILER, a, b, out, out.dtype)
    assert_same(out, expected)


def test_matmul_into_its_own_operand():
    x = np.arange(90.0 * 90).reshape(90, 90) % 7
    expected = x @ x
    products.matmul(TILER, x, x, x, x.dtype)
    assert_same(x, expected)


class Product(np.ndarray):
    """Notes the operands of each product that it is on the left of."""

    def __matmul__(self, other):
        self.log.append((np.asarray(self), other))
        return np.asarray(self) @ other


def products_made(a, b, out):
    with mock.patch.object(Product, "log", [], create=True):
        products.matmul(TILER, a.view(Product), b, out, out.dtype)
        return Product.log


def test_matmul_keeps_the_depth_whole_and_changes_one_operand_at_a_time():
    a, b = np.ones((150, 60), "f"), np.ones((140, 60), "f").T
    with mock.patch.object(TILER.pager, "prefetch") as prefetch:
        made = products_made(a, b, np.empty((150, 140), "f"))
    assert len(made) > 8 and {left.shape[1] for left, _ in made} == {60}
    places = [[operand.ctypes.data for operand in pair] for pair in made]
    assert all(p[0] == q[0] or p[1] == q[1] for p, q in itertools.pairwise(places))
    prefetched = {call.args[0] for call in prefetch.call_args_list}
    assert prefetched >= {address for place in places[1:] for address in place}


def test_matmul_streams_rows_past_a_matrix_that_nearly_fills_the_gpu():
    side = int((0.66 * TILER.pager.device_budget() / 4) ** 0.5)
    a, b, out = np.ones((side, side), "f"), np.ones((side, side), "f"), np.empty((side, side), "f")
    made = products_made(a, b, out)
    assert len(made) > 8 and {right.shape for _, right in made} == {b.shape}
    assert b.nbytes + 6 * max(left.nbytes for left, _ in made) <= TILER.pager.device_budget()
    assert (out == side).all()


@mock.patch.object(products, "_COMPUTE_BOUND", 1)
def test_large_half_precision_tiles_are_multiplied_as_they_are_and_summed_wide():
    a, out = np.ones((2, 30000), "e"), np.empty((2, 2), "e")
    a[1] = 2.0**-14
    a[1, :2] = 1024  # In half precision, the later parts would add nothing to this.
    made = products_made(a, np.ones((2, 30000), "e").T, out)
    assert len(made) > 8 and {operand.dtype for pair in made for operand in pair} == {a.dtype}
    assert_same(out[:, 0], np.array([30000, 2050], "e"))


def test_thin_half_precision_tiles_are_not_rounded():
    a, out = np.repeat(np.array([200, -200, 1], "e"), [15000, 15000, 3]), np.empty((), "e")
    products.matmul(TILER, a, np.ones_like(a), out, out.dtype)
    assert out == 3


@mock.patch.object(products, "_COMPUTE_BOUND", 0)
def test_half_precision_parts_may_overflow_where_the_sum_does_not():
    a, out = np.repeat(np.array([1024, -1024], "e"), 15000), np.empty((), "e")
    with np.errstate(over="ignore"):
        products.matmul(TILER, a, np.ones_like(a), out, out.dtype)
    assert out == 0


@seeded
@given(st.data(), shapes, st.sampled_from([1, 5, 300]))
def test_gather_and_scatter(data, shape, count):
    table = data.draw(arrays(shape))
    axis = data.draw(st.integers(0, table.ndim - 1))
    count = min(count, 3 * shape[axis])
    indices = np.random.default_rng(count).integers(0, shape[axis], count)
    rows = np.empty(indexing.gathered_shape(table, axis, indices), table.dtype)
    indexing.gather(TILER, table, axis, indices, rows)
    assert_same(rows, table.take(indices, axis))

    def add(part, local, values):
        np.add.at(part, (*[slice(None)] * axis, local), values)

    expected = table.copy()
    add(expected, indices, rows)
    indexing.scatter(TILER, table, axis, indices, rows, add)
    assert_same(table, expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenate_into_its_own_parts(axis):
    x = np.arange(24).reshape(4, 6)
    parts = np.split(x, 2, axis)[::-1]
    expected = np.concatenate(parts, axis)
    assert elementwise.concatenated_shape(parts, axis) == x.shape
    elementwise.concatenate(TILER, parts, axis % 2, x)
    assert_same(x, expected)


@settings(seeded, max_examples=150)
@given(st.data(), shapes, st.integers(1, 4), st.integers(30, 90), st.booleans())
def test_printing_reads_only_the_edges(data, shape, edge, width, as_repr):
    x = data.draw(arrays(shape, ["float32", "float64", "int64", "bool", "complex64"]))
    x = x * 1.37 if x.dtype.kind == "f" else x
    read = []

    def to_host(part):
        read.append(part.size)
        return part

    with np.printoptions(edgeitems=edge, linewidth=width):
        assert printing.summary(x, to_host, as_repr) == (repr if as_repr else str)(x)
    assert sum(read) <= (2 * edge) ** x.ndim


def test_a_scattered_view_costs_its_own_size():
    volume = np.random.default_rng(0).random((600, 40))
    expected = volume.copy()
    expected[:, 7].sort()

    def sort(column):
        assert TILER.need([column]) <= TILER.pager.capacity()
        column.sort()

    TILER.run_whole(Call("sort", sort, (volume[:, 7],), writes=(0,)))
    assert_same(volume, expected)


def test_what_cannot_fit_is_refused_before_it_runs():
    with pytest.raises(MemoryError, match=r"shuffle cannot be split.*--host-budget to at least 1G"):
        TILER.run_whole(Call("shuffle", pytest.fail, (np.zeros(10**4),)))
