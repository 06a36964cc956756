"""CuPy's two kinds of generator. Their numbers are not CuPy's, but depend on the same things."""

import math

import numpy as np

from support.fake_cupy.arrays import UFUNCS, call_library, elementwise_copy, not_modelled
from support.fake_cupy.device import Array, asarray

THREADS = 96


class BitGenerator:
    """Element n of a launch comes from thread n modulo their count, whose state lives on."""

    def __init__(self, seed):
        self._states = np.random.default_rng(seed).integers(2**64, size=THREADS, dtype=np.uint64)

    def _state_size(self):
        return THREADS

    def draw(self, distribution, size, dtype, *parameters, out=None):
        """`distribution` takes numbers from 0 to 1, and the parameters."""
        shape = (() if size is None else size) if out is None else out.shape

        def kernel(*values):
            return distribution(self._uniform(np.prod(shape, dtype=int)).reshape(shape), *values)

        return call_library(kernel, shape, dtype, *parameters, out=out)

    def _uniform(self, count):
        steps = np.arange(-(-count // THREADS), dtype=np.uint64)[:, None]
        bits = (self._states + steps).ravel()[:count]
        self._states += (np.arange(count, count - THREADS, -1) + THREADS - 1).astype("Q") // THREADS
        for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
            bits *= np.uint64(multiplier)
            bits ^= bits >> np.uint64(32)
        return (bits + 0.5) / 2**64


def _bell(uniform):
    return np.log(uniform / (1 - uniform))


class Generator:
    def __init__(self, seed):
        self.bit_generator = BitGenerator(seed)

    def random(self, size=None, dtype=np.float64, out=None):
        _check_output(out, size, dtype)
        values = self.bit_generator.draw(np.positive, size, dtype)
        return values if out is None else elementwise_copy(values, out)

    def uniform(self, low=0.0, high=1.0, size=None, dtype=np.float64):
        low, high = asarray(low), asarray(high)
        values = low + (high - low) * self.bit_generator.draw(np.positive, size, dtype)
        return values.astype(dtype, copy=False)

    def integers(self, low, high=None, size=None, dtype=np.int64):
        low, high = (0, low) if high is None else (low, high)
        values = self.bit_generator.draw(lambda u: u * (high - low), size, np.uint32)
        return UFUNCS["add"](low, values, dtype=dtype)

    def standard_normal(self, size=None, dtype=np.float64, out=None):
        _check_output(out, size, dtype)
        return self.bit_generator.draw(_bell, size, dtype, out=out)

    def standard_gamma(self, shape, size=None, dtype=np.float64):
        values = self.bit_generator.draw(lambda u, k: -k * np.log(u), size, float, asarray(shape))
        return values.astype(dtype, copy=False)

    def gamma(self, shape, scale=1.0, size=None):
        values = self.standard_gamma(shape, size)
        values *= scale
        return values

    beta = binomial = chisquare = exponential = geometric = not_modelled
    logseries = poisson = power = standard_exponential = not_modelled


def _check_output(out, size, dtype):
    if out is not None and (out.dtype != dtype or size not in (None, out.shape)):
        raise ValueError("Supplied output array has the wrong type or size")


class RandomState:
    def __init__(self, seed):
        self._curand = BitGenerator(seed)

    def rand(self, *size, dtype=float):
        return self._random_sample_raw(size, dtype)

    def randn(self, *size, dtype=float):
        return self._generate_normal(_bell, size, dtype, 0.0, 1.0)

    def randint(self, low, high, size, dtype=int):
        """Samples past the last whole multiple of the range are drawn again."""
        limit = 2**32 - 1 - 2**32 % (high - low)
        samples = self._curand_generate(size, np.uint32)
        rejected = self._get_indices(samples, limit, False)
        while rejected.size:
            more = self._curand_generate(max(2 * rejected.size, 1024), np.uint32)
            good = self._get_indices(more, limit, True)[: rejected.size]
            samples[rejected[: good.size]] = more[good]
            rejected = rejected[good.size :]
        samples %= high - low
        samples = samples.astype(dtype, copy=False)
        return UFUNCS["add"](samples, low, out=samples)

    def _random_sample_raw(self, size, dtype):
        return self._curand.draw(np.positive, size, dtype)

    def _generate_normal(self, func, size, dtype, *args):
        """cuRAND makes them in pairs."""
        count, (mean, deviation) = math.prod(size), args
        values = self._curand.draw(lambda u: mean + deviation * func(u), count + count % 2, dtype)
        return values[:count].reshape(size)

    def _curand_generate(self, num, dtype):
        return self._curand.draw(lambda u: u * 2**32, num, dtype)

    def _get_indices(self, sample, upper_limit, cond):
        sums = (sample <= upper_limit if cond else sample > upper_limit).cumsum(dtype=np.uint32)
        steps = Array.new(int(sums[-1]), np.uint32)
        return call_library(
            lambda s: np.flatnonzero(np.diff(s, prepend=0)), None, None, sums, out=steps
        )
