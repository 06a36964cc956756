"""cuBLAS, cuFFT, cuSOLVER and cuSPARSE through CuPy. Each case returns what is to be compared."""

import functools

import cupy as cp
import cupyx.lapack
import cupyx.linalg
import cupyx.scipy.sparse
import numpy as np
from cupy_kit import cold, cool, random, reset  # noqa: F401 (the runner calls reset)
from support import MIB, noise, well_conditioned

# Many small matrices, 100 MiB in all.
BATCH = (25600, 32, 32)


def sparse_matrix(side=2**18, per_row=8):
    stride = side // per_row
    offsets = np.random.default_rng(0).integers(0, stride, (side, per_row))
    columns = (offsets + np.arange(per_row) * stride).astype(np.int32).ravel()
    starts = np.arange(side + 1, dtype=np.int32) * per_row
    parts = random(side * per_row), cold(columns), cold(starts)
    matrix = cupyx.scipy.sparse.csr_matrix(parts, shape=(side, side))
    cool()
    return matrix


def case_gemm():
    return random(2048, 1024) @ random(1024, 2048)


def case_gemm_in_half_precision():
    return cold(noise(2048, 1024).astype(np.float16)) @ cold(noise(1024, 2048).astype(np.float16))


def case_gemv():
    return random(4096, 2048) @ random(2048)


def case_strided_batched_gemm():
    return random(64, 128, 256) @ random(64, 256, 128)


def case_einsum():
    return cp.einsum("bij,bkj->bik", random(64, 128, 256), random(64, 128, 256, seed=1))


def case_fft():
    return cp.fft.fft(cold(noise(2 * MIB).view(np.complex64)))


def case_fft_with_a_cached_plan():
    x = random(2048, 2048)
    spectrum = cp.fft.rfft2(x)
    cool()
    return spectrum, cp.fft.rfft2(x), cp.fft.irfft2(spectrum)


def case_fft_of_prime_length():
    return cp.fft.fft(cold(noise(2 * 1_000_003).view(np.complex64)))


def case_solve():
    return cp.linalg.solve(cold(well_conditioned(1024, 1024)), random(1024, 1024))


def case_cholesky():
    return cp.linalg.cholesky(cold(well_conditioned(1024, 1024)))


def case_qr():
    return tuple(cp.linalg.qr(random(4096, 256)))


def case_singular_values():
    return cp.linalg.svd(random(8192, 128), compute_uv=False)


def case_eigenvalues():
    return cp.linalg.eigvalsh(cold(well_conditioned(768, 768)))


def case_sparse_times_vector():
    return sparse_matrix() @ random(2**18)


def case_sparse_times_dense():
    return sparse_matrix() @ random(2**18, 8)


def case_sparse_times_sparse():
    matrix = sparse_matrix(per_row=4)
    return (matrix @ matrix) @ random(2**18)


def case_sparse_conversion():
    matrix = sparse_matrix().tocsc()
    return matrix.data, matrix.indices, matrix.indptr


# These reach their operands through a table of pointers.


def case_broadcast_matmul():
    return random(8, 1, 1024, 3200) @ random(1, 3, 3200, 256)


def case_integer_batched_matmul():
    left = cold((noise(400, 1, 256, 256) * 20).astype(np.int32))
    return left @ cold((noise(1, 2, 256, 32) * 20).astype(np.int32))


def case_batched_cholesky():
    return cp.linalg.cholesky(cold(well_conditioned(*BATCH)))


def case_batched_inv():
    return cp.linalg.inv(cold(well_conditioned(*BATCH)))


def case_batched_solve():
    return cp.linalg.solve(cold(well_conditioned(*BATCH)), random(*BATCH[:2], 8))


def case_batched_det():
    return cp.linalg.det(cold(well_conditioned(*BATCH)))


def apart(make):
    """What `make` gives, out of another slab of the pool than later small arrays come from."""
    with cp.cuda.Stream() as stream:
        made = make()
    stream.synchronize()
    return made


def case_batched_cho_solve():
    lower = np.linalg.cholesky(well_conditioned(3, 4, 2, 2))
    factors = cold(lower), apart(lambda: cp.asarray(lower))
    return [cupyx.linalg.cho_solve((each, True), random(3, 4, 2, 8)) for each in factors]


def case_batched_cho_solve_of_many():
    lower = cp.linalg.cholesky(cold(well_conditioned(4096, 16, 16)))
    return cupyx.linalg.cho_solve((lower, True), random(4096, 16, 12))


def case_batched_posv():
    return cupyx.lapack.posv(cold(well_conditioned(4096, 16, 16)), random(4096, 16, 12))


ROWS = 1024
TABLE_KERNELS = """
__device__ float* remembered;
extern "C" __global__ void put(float** table, long long index, float* row) { table[index] = row; }
extern "C" __global__ void double_rows(float** table) { table[blockIdx.x][threadIdx.x] *= 2; }
extern "C" __global__ void remember(float* row) { remembered = row; }
extern "C" __global__ void double_remembered() { remembered[threadIdx.x] *= 2; }
"""


@functools.cache
def table_module():
    return cp.RawModule(code=TABLE_KERNELS)


def kernel(name):
    return table_module().get_function(name)


def row_pointers(matrix):
    return cp.arange(ROWS, dtype=cp.int64) * matrix.strides[0] + matrix.data.ptr


def case_table_from_arithmetic_used_much_later():
    matrix = random(ROWS, 1024)
    table = row_pointers(matrix)[::-1].copy()
    for _ in range(3):
        cool()
        kernel("double_rows")((ROWS,), (1024,), (table,))
    return matrix


def case_table_at_the_end_of_a_large_array():
    matrices, table = [random(ROWS, 1024, seed=seed) for seed in range(3)], cp.zeros(MIB, cp.int64)
    for index, matrix in enumerate(matrices):
        kernel("put")((1,), (64,), (table, np.int64(MIB - 1 - index), matrix))
        cool()
    kernel("double_rows")((3,), (1024,), (table[-3:],))
    return matrices


def case_pointer_in_a_variable():
    matrix = random(ROWS, 1024)
    kernel("remember")((1,), (1,), (matrix,))
    cool()
    kernel("double_remembered")((1,), (1024,), ())
    return matrix
