"""CuPy's own kernels, copies and random numbers. Each case returns what is to be compared."""

import cupy as cp
import cupyx.scipy.ndimage
import numpy as np
from cupy_kit import cold, cool, random, reset  # noqa: F401 (the runner calls reset)
from support import MIB, noise

N = 4 * MIB


def indices(count, below):
    return cold(np.random.default_rng(0).integers(0, below, count))


def case_elementwise():
    return random(N) * random(N, seed=1) + 1


def case_broadcast_into_out():
    out = random(2048, 2048, seed=1)
    cp.add(random(2048, 2048), random(2048), out=out)
    return out


def case_negative_strides():
    return random(8192, 4096)[::-1, ::-2] * 2


def case_negation_in_place():
    x = random(N)
    for _ in range(3):
        x *= -1
        cool()
    return x


def case_cast_and_transpose():
    return random(2048, 2048).T.astype(cp.float64, order="C")


def case_memset_of_a_part():
    x = random(8 * N)
    x[N + 3 : 7 * N - 5].fill(0)
    cool()
    return x


def case_device_copy_of_a_part():
    target, source = random(8 * N), random(8 * N, seed=1)
    target[N + 1 : 7 * N + 1] = source[: 6 * N]
    cool()
    return target


def case_pinned_copies_on_a_stream():
    x, staged = random(N), cupyx.empty_pinned(N, np.float32)
    staged[:] = noise(N, seed=1)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        x.set(staged, stream=stream)
        cool()
        x += 1
        cool()
        x.get(stream=stream, out=staged)
        stream.synchronize()
    return staged


def case_sum_and_argmax():
    x = random(N)
    return x.sum(), x.argmax()


def case_axis_reductions():
    x = random(2048, 2048)
    return x.sum(axis=0), x.max(axis=1)


def case_cumsum():
    return cp.cumsum(indices(N, 100))


def case_sort():
    return cp.sort(random(N))


def case_argsort():
    return cp.argsort(random(N))


def case_gather():
    return random(8 * N)[indices(N, 8 * N)]


def case_scatter_add():
    x = cold(np.zeros(N, np.int32))
    cp.add.at(x, indices(N, N), 1)
    return x


def case_boolean_mask():
    x = random(N)
    return x[x > 0]


def case_histogram():
    return cp.bincount(indices(N, 1000))


def case_raw_kernel():
    source = """extern "C" __global__ void twice(const float* x, float* y) {
        size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
        y[i] = 2 * x[i];
    }"""
    x, y = random(N), random(N, seed=1)
    cp.RawKernel(source, "twice")((N // 256,), (256,), (x, y))
    return y


def case_fused_kernel():
    return cp.fuse(kernel_name="axpy")(lambda x, y: 2 * x + y)(random(N), random(N, seed=1))


def case_uniform_filter():
    return cupyx.scipy.ndimage.uniform_filter1d(random(2048, 2048), 5)


def case_curand():
    x = cp.random.RandomState(0).standard_normal(N, dtype=cp.float32)
    cool()
    return x


def case_generator():
    generator = cp.random.default_rng(0)
    first = generator.random(N, dtype=cp.float32)
    cool()
    return first, generator.standard_normal(N)


# These reach their operands through a table of pointers.


def case_generator_with_array_parameters():
    shapes = cold(noise(12 * MIB).astype(np.float64) + 2)
    others = cold(noise(12 * MIB, seed=1).astype(np.float64) + 3)
    generator = cp.random.default_rng(0)
    return generator.beta(shapes, others), generator.poisson(shapes)


def case_concatenate_of_views():
    sources = [random(N if i else 25 * MIB, seed=i) for i in range(12)]
    return cp.concatenate([source[-100_000 - i :] for i, source in enumerate(sources)])


def case_stack_of_views():
    sources = [random(N, seed=i) for i in range(12)]
    return cp.stack([source[-100_000:] for source in sources])
