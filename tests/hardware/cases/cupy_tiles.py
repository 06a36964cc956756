"""CuPy's tiled operations against the same ones run whole."""

import cupy as cp
import cupy_kit as kit
import cupyx.scipy.ndimage
import numpy as np
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from shrunken import COLUMNS, ROWS, both_ways, shrunken

from oversub._native import gpu

SHAPE = (ROWS, COLUMNS)
COUNT = ROWS * COLUMNS


def data():
    """Small whole numbers, whose sums are exact."""
    values = cp.random.default_rng(0).random(SHAPE, dtype=cp.float32)
    return cp.floor(values * 5) - 2


def same(work, tolerance=0):
    for number, (whole, tiled) in both_ways(kit, data, work):
        if isinstance(whole, str):
            assert tiled == whole, f"{tiled}\n{whole}"
            continue
        assert (tiled.shape, tiled.dtype) == (whole.shape, whole.dtype), f"result {number}"
        close = (whole == tiled) | (whole != whole) & (tiled != tiled)
        if tolerance:
            close |= abs(whole - tiled) <= tolerance * (1 + abs(whole))
        assert close.all(), f"result {number}: {int((~close).sum())} of {close.size} differ"


def rows(count):
    return cp.asarray(np.random.default_rng(0).integers(-ROWS, ROWS, count))


def assign(x, key, value):
    x[key] = value
    return x


def case_elementwise():
    same(lambda x: (cp.sin(x) * 2, x + x[3], x[:, :1] * x[0], cp.where(x > 0, x, 0), *cp.modf(x)))


def case_in_place_and_overlapping():
    def work(x):
        x **= 2
        x[1:] += x[:-1]
        return cp.multiply(x, 3, out=x)

    same(work)


def case_copies_casts_and_fills():
    same(lambda x: (x.T.copy(), x[::-1].astype(cp.float16), cp.ones(SHAPE), assign(x, ..., 3)))


def case_own_elementwise_kernel():
    kernel = cp.ElementwiseKernel("T x, T y", "T z", "z = (x - y) * (x - y)", "squared_difference")
    same(lambda x: kernel(x, x[0]))


def case_ranges():
    same(lambda _: (cp.arange(COUNT), cp.arange(0.5, COUNT, 0.75, "f"), cp.linspace(-3, 7, COUNT)))


def case_generator():
    def work(_):
        random = cp.random.default_rng(1)
        filled = random.standard_normal(dtype=cp.float32, out=cp.empty(COUNT + 1, cp.float32))
        draws = (
            random.random(SHAPE, "f"),
            random.integers(7, size=COUNT),
            random.gamma(2, size=COUNT),
        )
        return filled, *draws, random.uniform(1, 2, 5)

    same(work)


def case_random_state():
    def work(_):
        state = cp.random.RandomState(1)
        return state.rand(*SHAPE, dtype="f"), state.randn(COUNT + 1), state.rand(5)

    same(work)


def case_randint():
    same(lambda _: cp.random.RandomState(1).randint(0, 10**6, COUNT, cp.int32))


def case_concatenate():
    same(lambda x: (cp.concatenate([x, x[:5]]), cp.hstack([x, x]), cp.stack(list(x[:20, :50]))))


def case_gather_and_scatter():
    def work(x):
        picked = x[rows(5)], x[rows(ROWS)], x.take(rows(7), axis=1)
        return *picked, assign(assign(x, cp.arange(0, ROWS, 3), 9), x < 0, 7)

    same(work)


def case_products():
    same(lambda x: (x @ x.T, x @ x[0], x.T.dot(x[:, :9]), cp.vdot(x, x[::-1])))


def case_views():
    def work(x):
        plane = x.reshape(40, ROWS // 40, COLUMNS)[20]
        filtered = cupyx.scipy.ndimage.uniform_filter1d(plane, 3)
        x[7].sort()
        return filtered, cp.fft.rfft(plane), cp.sort(x[:, 9]), plane.cumsum(0), x[7].copy()

    same(work)


def case_printing():
    x = data()
    host = x.get()
    with shrunken():
        assert (str(x), repr(x), f"{x.T}") == (str(host), repr(host), f"{host.T}")


def case_refusal():
    same(lambda x: x + 1)
    x = data()
    refused = {
        "lstsq": lambda: cp.linalg.lstsq(x, x[:, 0]),
        "svd": lambda: cp.linalg.svd(x),
        "position": lambda: cp.ElementwiseKernel("", "T y", "y = i", "position")(x),
    }
    for name, work in refused.items():
        try:
            with shrunken():
                work()
        except cp.cuda.memory.OutOfMemoryError as error:
            cure = "--host-budget" if gpu.maps_host() else "oversub doctor"
            assert name in str(error) and cure in str(error), error
        else:
            raise AssertionError(f"{name} was not refused")
    assert (x == data()).all()
