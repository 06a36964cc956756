"""PyTorch's kernels and libraries. Each case returns what is to be compared."""

import numpy as np
import torch
import torch.nn.functional as F
from support import MIB, Unavailable, well_conditioned
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_kit import cold, cool, random, reset  # noqa: F401 (the runner calls reset)

N = 4 * MIB

# Many small matrices, 100 MiB in all.
BATCH = (25600, 32, 32)


def indices(count, below):
    return cold(np.random.default_rng(0).integers(0, below, count))


def with_gradients(function, *inputs):
    """The result, and what autograd's thread makes of it once the saved tensors have gone cold."""
    result = function(*(tensor.requires_grad_() for tensor in inputs))
    slope = random(*result.shape, seed=9, dtype=result.dtype)
    return result, *torch.autograd.grad(result, inputs, slope)


def attention(backend):
    inputs = [random(4, 8, 1024, 64, seed=i, dtype=torch.bfloat16) for i in range(3)]
    with sdpa_kernel(backend):
        return with_gradients(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *inputs
        )


def optimize(optimizer_type, **options):
    weights = [random(size, seed=i) for i, size in enumerate([25 * MIB, *[MIB] * 8, 100])]
    optimizer = optimizer_type(weights, lr=0.1, **options)
    for weight in weights:
        weight.grad = weight.flip(0)
    for _ in range(2):
        cool()
        optimizer.step()
    return weights


def needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        raise Unavailable("needs compute capability 9.0")


def case_elementwise():
    return torch.addcmul(random(N), random(N, seed=1), random(N, seed=2)).sin_()


def case_jit_compiled_elementwise():
    return torch.special.i1(random(N))


def case_reductions():
    x = random(2048, 2048)
    return x.sum(), x.std(dim=0), x.argmax(dim=1)


def case_cumsum():
    return indices(N, 100).cumsum(0)


def case_sort_and_topk():
    x = random(N)
    return *x.sort(stable=True), x.topk(1000).values


def case_unique_and_nonzero():
    x = indices(N, MIB)
    return *x.unique(return_counts=True), (x > 1000).nonzero()


def case_index_and_index_put():
    x, where = random(8 * N), indices(N, 8 * N)
    return x[where], x.index_put((where,), random(N), accumulate=True)


def case_embedding():
    tokens = indices(8192, 50_000)
    return with_gradients(lambda table: F.embedding(tokens, table), random(50_000, 512))


def case_cat():
    return torch.cat([random(MIB if i else 25 * MIB, seed=i) for i in range(12)])


def case_random_numbers():
    dropped = F.dropout(random(N))
    return dropped, torch.randn(N, device="cuda"), torch.randperm(MIB, device="cuda")


def case_pinned_copies():
    x = random(8 * N)
    staged = torch.empty(8 * N, pin_memory=True).copy_(x, non_blocking=True)
    cool()
    x.zero_()
    cool()
    x[1:].copy_(staged[:-1], non_blocking=True)
    return x


def case_printing():
    return torch.tensor(list(str(random(4096, 4096)).encode()))


def case_matmul():
    return random(2048, 1024) @ random(1024, 2048)


def case_linear_in_bfloat16():
    shapes = (4096, 2048), (2048, 2048), (2048,)
    return with_gradients(F.linear, *(random(*shape, dtype=torch.bfloat16) for shape in shapes))


def case_bmm():
    return torch.bmm(random(64, 256, 256, dtype=torch.half), random(64, 256, 128, dtype=torch.half))


def case_scaled_mm_in_float8():
    needs_hopper()
    a, b = (random(2048, 2048, seed=i, dtype=torch.float8_e4m3fn) for i in range(2))
    rows, columns = random(2048, 1) + 1, random(1, 2048) + 1
    return torch._scaled_mm(a, b.t(), rows, columns, out_dtype=torch.bfloat16)


def case_fft():
    return with_gradients(lambda x: torch.fft.rfft2(x).real, random(2048, 2048))


def case_solve():
    return torch.linalg.solve(cold(well_conditioned(1024, 1024)), random(1024, 1024))


def case_cholesky_and_qr():
    lower = torch.linalg.cholesky(cold(well_conditioned(1024, 1024)))
    return lower, *torch.linalg.qr(random(4096, 256))


def case_sparse_times_dense():
    dense = random(2048, 2048)
    sparse = (dense * (dense > 0.25)).to_sparse_csr()
    return sparse @ random(2048, 512)


def case_conv2d():
    return with_gradients(
        lambda x, weight: F.conv2d(x, weight, padding=1),
        random(16, 256, 32, 32),
        random(256, 256, 3, 3),
    )


def case_conv2d_channels_last():
    shapes = (16, 384, 32, 32), (384, 384, 3, 3)
    inputs = [random(*shape, dtype=torch.half) for shape in shapes]
    return with_gradients(F.conv2d, *(x.to(memory_format=torch.channels_last) for x in inputs))


def case_batch_norm():
    return with_gradients(
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
        random(16, 64, 64, 64),
        random(64),
        random(64, seed=1),
    )


def case_lstm():
    lstm = torch.nn.LSTM(512, 512, num_layers=2).to("cuda")
    return with_gradients(lambda x: lstm(x)[0], random(16, 128, 512))


def case_layer_norm_and_softmax():
    return with_gradients(lambda x: F.layer_norm(x, (2048,)).log_softmax(1), random(2048, 2048))


def case_flash_attention():
    return attention(SDPBackend.FLASH_ATTENTION)


def case_efficient_attention():
    return attention(SDPBackend.EFFICIENT_ATTENTION)


def case_cudnn_attention():
    needs_hopper()
    return attention(SDPBackend.CUDNN_ATTENTION)


def case_foreach_adamw():
    return optimize(torch.optim.AdamW, foreach=True)


def case_fused_adamw():
    return optimize(torch.optim.AdamW, fused=True)


def case_fused_sgd():
    return optimize(torch.optim.SGD, momentum=0.9, fused=True)


def case_foreach_after_its_last_operands_were_freed():
    torch._foreach_mul_([random(MIB, seed=i) for i in range(16)], 2)
    torch.cuda.empty_cache()
    return torch._foreach_norm([random(N), random(N, seed=1)])


# These reach their operands through a table of pointers.


def case_batched_inv():
    return torch.linalg.inv(cold(well_conditioned(*BATCH)))


def case_batched_solve():
    return torch.linalg.solve(cold(well_conditioned(*BATCH)), random(*BATCH[:2], 8))


def case_batched_cholesky():
    return torch.linalg.cholesky(cold(well_conditioned(*BATCH)))


def case_batched_triangular_solve():
    matrices = cold(well_conditioned(*BATCH))
    return torch.linalg.solve_triangular(matrices, random(*BATCH[:2], 8), upper=True)


def case_batched_least_squares():
    return torch.linalg.lstsq(cold(well_conditioned(4096, 32, 32)), random(4096, 32, 8)).solution


def case_magma():
    if not torch.cuda.has_magma:
        raise Unavailable("this PyTorch has no MAGMA")
    matrices, sides = cold(well_conditioned(*BATCH)), random(*BATCH[:2], 8)
    torch.backends.cuda.preferred_linalg_library("magma")
    try:
        lower = torch.linalg.cholesky(matrices)
        cool()
        solution = torch.cholesky_solve(sides, lower)
        cool()
        return lower, solution, torch.linalg.lu_factor(matrices).LU
    finally:
        torch.backends.cuda.preferred_linalg_library("default")


def case_grouped_mm():
    needs_hopper()
    tokens = random(4096, 2048, dtype=torch.bfloat16)
    experts = random(8, 3200, 2048, dtype=torch.bfloat16)
    ends = cold(np.arange(1, 9, dtype=np.int32) * 512)
    return torch._grouped_mm(tokens, experts.transpose(1, 2), offs=ends)


def case_split_with_sizes_copy():
    sizes = [16 * MIB, *[MIB] * 9]
    parts = [random(size, seed=i) for i, size in enumerate(sizes)]
    torch.split_with_sizes_copy(random(25 * MIB), sizes, out=parts)
    return parts


def case_chunk_cat():
    parts = [random(1024 if i else 25 * 1024, 1024, seed=i) for i in range(8)]
    return torch._chunk_cat(parts, 0, 4)
