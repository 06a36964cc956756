"""Ordinary work in PyTorch, to be run whole and in tiles, on the GPU and on the CPU.

Each function takes a matrix of normal numbers, whose sides are multiples of 64. The results of an
`exact_` function must not differ at all, and those of a `close_` function only by rounding.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def noise(like, *shape):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=generator).to(like.device, like.dtype)


def indices(like, below, *shape):
    generator = torch.Generator().manual_seed(below)
    return torch.randint(below, shape, generator=generator).to(like.device)


def with_gradients(function, *inputs):
    """The weights are uneven: under even ones, the gradient of a softmax is only rounding."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    weights = torch.arange(result.numel(), dtype=torch.int32, device=result.device) % 7 + 1
    gradients = torch.autograd.grad(result, inputs, weights.view(result.shape).to(result.dtype))
    return result.detach(), *gradients


def images(x):
    return x.view(-1, 8, 16, 16)


def channels_last(x):
    return x.view(-1, 16, 16, 8).permute(0, 3, 1, 2)


def one_image(x):
    return x.view(1, 2, x.shape[0] // 2, -1)


def one_volume(x):
    return x.view(1, 1, x.shape[0] // 8, 8, -1)


def matrices(x):
    """Symmetric and positive definite."""
    batch = x.view(-1, 16, 16) / 32
    return batch + batch.mT + torch.eye(16, device=x.device)


def close_softmax(x):
    return with_gradients(lambda x: x.softmax(1), x)


def close_log_softmax_of_columns(x):
    return with_gradients(lambda x: x.log_softmax(0), x)


def close_softmax_of_one_row(x):
    return with_gradients(lambda x: x.softmax(0), x.view(-1))


def close_softmax_from_half_to_float(x):
    return x.repeat(2, 1).half().softmax(1, dtype=torch.float)


def close_cross_entropy(x):
    labels, weight = indices(x, 9, len(x)), noise(x, x.shape[1]).abs()
    return (
        *with_gradients(lambda x: F.cross_entropy(x, labels, ignore_index=3), x),
        *with_gradients(lambda x: F.cross_entropy(x, labels, weight, label_smoothing=0.1), x),
    )


def close_cross_entropy_of_pixels(x):
    labels = images(x).argmin(1)
    return with_gradients(lambda x: F.cross_entropy(x, labels), images(x))


def close_losses_of_elements(x):
    return (
        *with_gradients(F.mse_loss, x, x.sin()),
        *with_gradients(lambda p: F.binary_cross_entropy(p, x.cos().abs()), x.sigmoid()),
        F.huber_loss(x, x.sin(), reduction="sum"),
    )


def close_layer_norm(x):
    shape, weight = x.shape[1:], noise(x, x.shape[1])
    return with_gradients(lambda x, w, b: F.layer_norm(x, shape, w, b), x, weight, weight)


def close_rms_norm(x):
    return with_gradients(lambda x, w: F.rms_norm(x, w.shape, w), x, noise(x, x.shape[1]))


def close_group_norm(x):
    weight = noise(x, 8)
    return with_gradients(lambda x, w, b: F.group_norm(x, 4, w, b), images(x), weight, weight)


def close_group_norm_of_one_image(x):
    return with_gradients(lambda x, w: F.group_norm(x, 32, w), x.view(1, 64, -1), noise(x, 64))


def batch_norm(x, training):
    weight = noise(x, x.shape[1])
    mean, variance = weight.clone(), weight.abs() + 1

    def normalize(x, w, b):
        return F.batch_norm(x, mean, variance, w, b, training)

    return *with_gradients(normalize, x, weight, weight), mean, variance


def close_batch_norm(x):
    return batch_norm(x.view(4, 32, -1, 16), training=True)


def close_batch_norm_of_few_channels(x):
    return batch_norm(x.view(-1, 2, 16, 16), training=True)


def close_batch_norm_in_evaluation(x):
    return batch_norm(channels_last(x), training=False)


def attention(x, backend, key_heads=4, dtype=torch.bfloat16, **options):
    """The heads lie inside the tokens, as they do in a model."""
    if x.is_cpu:
        backend, dtype = SDPBackend.FLASH_ATTENTION, torch.float
    query = x.view(-1, 16 if x.is_cpu else 256, 4, 16 if x.is_cpu else 64).to(dtype).transpose(1, 2)
    key, value = query[:, :key_heads].sin(), query[:, :key_heads].cos()
    if options.pop("masked", False):
        tokens = query.shape[2]
        options["attn_mask"] = x.view(-1, 1, tokens, tokens)[: len(query)].to(dtype)

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, enable_gqa=key_heads < 4, **options)

    with sdpa_kernel(backend):
        return with_gradients(attend, query, key, value)


def close_flash_attention(x):
    return attention(x, SDPBackend.FLASH_ATTENTION, key_heads=2, is_causal=True)


def close_efficient_attention(x):
    return attention(x, SDPBackend.EFFICIENT_ATTENTION, dtype=torch.float, masked=True)


def close_cudnn_attention(x):
    return attention(x, SDPBackend.CUDNN_ATTENTION, masked=True)


def close_attention_of_one_sequence(x):
    query = x.view(1, -1, 16 if x.is_cpu else 256, 64).to(torch.float if x.is_cpu else torch.half)
    return with_gradients(F.scaled_dot_product_attention, query, query.sin(), query.cos())


def close_attention_to_a_cache(x):
    cache = x.view(2, 16, -1, 64)[:, :, :-3]
    return F.scaled_dot_product_attention(noise(x, 2, 16, 1, 64), cache, cache)


def close_transformer_layer(x):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).to(x.device).eval()
    tokens = x.view(-1, 16, 16) if x.is_cpu else x.view(-1, 128, 16)[:4096]
    with torch.no_grad():
        return layer(tokens), *layer.self_attn(tokens, tokens, tokens)


def close_convolution(x):
    def convolve(x, w, b):
        return F.conv2d(x, w, b, padding=1, groups=2)

    return with_gradients(convolve, channels_last(x), noise(x, 8, 4, 3, 3), noise(x, 8))


def close_convolution_of_one_volume(x):
    def convolve(x, w, b):
        return F.conv3d(x, w, b, stride=(2, 1, 3), padding=(1, 2, 0))

    return with_gradients(convolve, one_volume(x), noise(x, 2, 1, 3, 3, 2), noise(x, 2))


def close_transposed_convolution_of_one_image(x):
    def convolve(x, w):
        return F.conv_transpose2d(x, w, stride=(2, 1), padding=1, output_padding=(1, 0))

    return with_gradients(convolve, one_image(x), noise(x, 2, 1, 3, 3))


def close_max_pooling_of_one_image(x):
    return with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), x[None, None])


def close_average_pooling(x):
    return (
        *with_gradients(lambda x: F.avg_pool3d(x, 3, 2, 1), one_volume(x)),
        *with_gradients(lambda x: F.adaptive_avg_pool2d(x, 5), images(x)),
    )


def close_interpolation(x):
    return (
        *with_gradients(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), images(x)),
        F.interpolate(images(x)[: len(images(x)) // 64 + 1], scale_factor=8),
    )


def close_padding(x):
    return with_gradients(lambda x: F.pad(x, (1, 2, 3, 0), "reflect"), images(x))


def exact_sort_of_rows(x):
    return *x.sort(stable=True), x.topk(5).values, x.median(1).values, x.kthvalue(3).values


def exact_sort_of_columns(x):
    return with_gradients(lambda x: x.sort(dim=0, descending=True, stable=True).values, x)


def exact_sort_of_one_row(x):
    return *x.view(-1).sort(stable=True), x.view(-1).topk(7).values, x.median()


def exact_scans(x):
    whole = x.round()
    return whole.cumsum(0), whole.view(-1).int().cumsum(0), *x.cummax(1), whole.cumsum_(1)


def exact_counts(x):
    whole = x.mul(9).abs().long().view(-1)
    return x.histc(50), whole.bincount(), *whole.unique(return_inverse=True, return_counts=True)


def exact_masks(x):
    return (
        *with_gradients(lambda x: x[x > 1], x),
        *with_gradients(lambda x: x.masked_select(x[0] > 0), x),
        (x > 2).nonzero(),
    )


def close_gather_and_scatter(x):
    columns, few = indices(x, x.shape[1], len(x), 3), indices(x, x.numel(), 100)
    return (
        *with_gradients(lambda x: x.gather(1, columns), x),
        *with_gradients(lambda x: x.view(-1).gather(0, few), x),
        x.scatter_add_(1, columns, x[:, :3].clone()),
    )


def exact_several_indices(x):
    rows, columns = torch.arange(len(x), device=x.device), indices(x, x.shape[1], len(x))
    return with_gradients(lambda x: x[rows, columns], x)


def exact_flips_and_triangles(x):
    return x.flip(0, 1), x.roll(3, 1), x.roll((5, -3), (0, 1)), x.triu(7), x.tril_(-2)


def close_fft_of_rows(x):
    spectrum = torch.fft.rfft(x)
    return spectrum, torch.fft.irfft(spectrum, norm="ortho"), torch.fft.ifft(spectrum)


def close_fft_of_everything(x):
    spectrum = torch.fft.rfft2(x)
    return spectrum.contiguous(), torch.fft.irfft2(spectrum).contiguous()


def close_batched_solvers(x):
    a, b = matrices(x), x.view(-1, 16, 16)[..., :2].contiguous()
    factor = torch.linalg.cholesky(a)
    return (
        factor,
        torch.linalg.solve_triangular(factor, b, upper=False),
        *with_gradients(torch.linalg.solve, a, b),
    )


def close_batched_inverses_and_determinants(x):
    return torch.linalg.inv(matrices(x)), *with_gradients(torch.linalg.det, matrices(x))
