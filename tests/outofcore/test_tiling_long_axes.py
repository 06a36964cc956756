"""Algorithms for what has no independent dimension, on NumPy's arrays and PyTorch's CPU tensors.

With PyTorch, a model of the hook checks that every kernel's operands fit.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.model_pager import ModelPager
from support.numpy_tiler import NumpyTiler

from oversub.outofcore import fourier, histograms, masks, scans, sorting, unique

# A long vector; long lines, contiguous and not; short lines, contiguous and in every chunk.
LAYOUTS = [((20011,), 0), ((2, 9000), 1), ((9000, 2), 0), ((150, 140), 1), ((150, 7, 20), 0)]


@pytest.fixture(scope="module", params=["numpy", "torch"])
def backend(request):
    if request.param == "numpy":
        tiler = NumpyTiler(ModelPager(capacity=32 * 1024, device=24 * 1024))
        yield SimpleNamespace(tiler=tiler, array=np.array, tiling=contextlib.nullcontext)
        return
    torch = pytest.importorskip("torch")
    from support.cpu_tiler import CpuTiler

    from oversub.frameworks.torch import dispatch

    tiler = CpuTiler(ModelPager(capacity=128 * 1024, device=128 * 1024))
    dispatch.prepare_for_interception()
    interceptor = dispatch.Interceptor(tiler)
    interceptor.register()
    yield SimpleNamespace(
        tiler=tiler, array=lambda a: torch.tensor(np.array(a)), tiling=tiler.switched_on
    )
    interceptor.unregister()


def run(backend, algorithm, *arguments, **options):
    """Returns the result, and then the array arguments as they are afterwards."""
    copies = {id(a): backend.array(a) for a in arguments if isinstance(a, np.ndarray)}
    with backend.tiling():
        result = algorithm(backend.tiler, *(copies.get(id(a), a) for a in arguments), **options)
    return result, *map(np.asarray, copies.values())


def data(shape, distinct=50, nans=False):
    random = np.random.default_rng(0)
    values = random.integers(-distinct // 2, distinct // 2, shape).astype(float)
    if nans:
        values[random.random(shape) < 0.1] = np.nan
        values[random.random(shape) < 0.1] = -0.0
    return values


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def stable_order(x, axis, descending):
    """Descending, NaNs come first."""
    return np.argsort(np.where(x != x, -np.inf, -x) if descending else x, axis, stable=True)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_sort_is_stable(backend, shape, axis, descending):
    x = data(shape, nans=True)
    outs = np.empty(shape), np.empty(shape, int)
    _, kept, values, indices = run(backend, sorting.sort, x, axis, *outs, descending)
    assert_same(indices, stable_order(x, axis, descending))
    assert values.tobytes() == np.take_along_axis(x, indices, axis).tobytes()
    assert_same(kept, x)


@pytest.mark.parametrize("length", [100, 700, 1153, 9000])
@pytest.mark.parametrize(
    "make",
    [
        np.arange,
        lambda n: np.arange(n, 0, -1),
        lambda n: data(n, 10**6).astype("f"),
        lambda n: data(n) > 0,
        np.zeros,
    ],
)
def test_sort_in_place(backend, make, length):
    x = make(length)
    assert_same(run(backend, sorting.sort, x, 0, x)[1], np.sort(x))


def test_a_sort_of_few_runs_writes_its_data_twice():
    tiler, x = NumpyTiler(ModelPager(capacity=2**20, device=2**19)), data(10**5)
    with mock.patch.object(tiler, "argsort", side_effect=tiler.argsort) as argsort:
        sorting.sort(tiler, x, 0, x)
    sizes = [call.args[0].size for call in argsort.call_args_list]
    assert sum(sizes) < 2.5 * x.size and max(sizes) * x.itemsize <= tiler.tile_size()


@pytest.mark.parametrize(("k", "largest"), [(1, True), (37, False), (2000, True)])
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS[::2])
def test_top_k(backend, shape, axis, k, largest):
    x = data(shape, 3000, nans=k > 1)
    expected = stable_order(x, axis, largest).take(range(min(k, shape[axis])), axis)
    outs = np.empty(expected.shape), np.empty(expected.shape, int)
    *_, values, indices = run(backend, sorting.top_k, x, axis, *outs, largest)
    assert_same(indices, expected)
    assert_same(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_scans(backend, shape, axis):
    xp, x = backend.tiler.xp, data(shape) / 4
    *_, sums = run(backend, scans.scan, x, axis, np.empty(shape, int), xp.cumsum, xp.add)
    assert_same(sums, x.cumsum(axis, int))
    signs = np.where(x < 0, -1.0, 1.0)
    _, products = run(backend, scans.scan, signs, axis, signs, xp.cumprod, xp.multiply)
    assert_same(products, signs.cumprod(axis))


def test_a_cumulative_product_overflows_only_if_the_whole_does(backend):
    xp, x = backend.tiler.xp, np.full(9000, 1e30)
    x[0] = 0
    assert not run(backend, scans.scan, x, 0, x, xp.cumprod, xp.multiply)[1].any()


@pytest.mark.parametrize("shape", [(20011,), (30, 7, 100)])
@pytest.mark.parametrize("share", [0, 0.001, 0.6])
def test_nonzero(backend, shape, share):
    x = np.where(np.random.default_rng(0).random(shape) < share, np.nan, 0)
    assert_same(run(backend, masks.nonzero, x)[0], np.argwhere(x))


@pytest.mark.parametrize(("axis", "stop"), [(0, 3), (0, 1), (1, 2), (1, 3), (0, 2)])
@pytest.mark.parametrize("order", "CF")
def test_masks(backend, axis, stop, order):
    x = np.asarray(data((30, 7, 100)), order=order)
    mask = data(x.shape[axis:stop]) > 5
    key = (*[slice(None)] * axis, mask)
    assert_same(run(backend, masks.select, x, mask, axis)[0], x[key])
    for values in x[key] + 100, np.array([7.0]):
        _, changed, *_ = run(backend, masks.assign, x, mask, values, axis)
        x[key] = values
        assert_same(changed, x)


def test_values_that_do_not_fit_a_mask_change_nothing(backend):
    x = backend.array(data(20011))
    with backend.tiling(), pytest.raises((ValueError, RuntimeError)):
        masks.assign(backend.tiler, x, x > 0, x[:5])
    assert_same(x, data(20011))


@pytest.mark.parametrize("bins", [9, 6000])
def test_bincount(backend, bins):
    x, weights = np.random.default_rng(0).integers(bins - 2, size=20011), data(20011)
    assert_same(run(backend, histograms.bincount, x, None, bins)[0], np.bincount(x, None, bins))
    weighted, *_ = run(backend, histograms.bincount, x, weights, bins)
    assert_same(weighted, np.bincount(x, weights, bins))


@pytest.mark.parametrize(("distinct", "equal_nan"), [(2, True), (5000, False)])
def test_unique(backend, distinct, equal_nan):
    x = data((90, 101), distinct, nans=True)
    found, _ = run(backend, unique.unique, x, True, True, True, equal_nan)
    expected = np.unique(x, True, True, True, equal_nan=equal_nan)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("function", ["fftn", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize(
    ("shape", "axes", "lengths", "norm"),
    [
        ((12000,), [0], [12000], "backward"),
        ((3000,), [0], [1009], "ortho"),  # a prime
        ((700, 2), [0], [2 * 503], "forward"),
        ((2, 3000), [1], [9], "backward"),
        ((150, 9, 8), [0, 1, 2], [150, 9, 8], "ortho"),
        ((40, 30, 11), [2, 0], [15, 33], "backward"),
    ],
)
def test_fft(backend, function, shape, axes, lengths, norm):
    x = data(shape) if function == "rfftn" else data(shape) + 1j * data(shape, 9)
    inverse, real = function.startswith("i"), "r" in function
    result, kept = run(backend, fourier.transform, x, axes, lengths, inverse, real, norm)
    expected = getattr(np.fft, function)(x, lengths, axes, norm)
    tolerance = 1e-12 * abs(expected).max()
    np.testing.assert_allclose(np.asarray(result), expected, atol=tolerance, strict=True)
    assert_same(kept, x)


def test_a_long_fft_in_single_precision_is_as_accurate_as_a_short_one(backend):
    x = data(2**14).astype("f")
    result, _ = run(backend, fourier.transform, x, [0], [x.size])
    expected = np.fft.fft(x)
    np.testing.assert_allclose(result, expected, atol=1e-6 * abs(expected).max(), strict=True)
