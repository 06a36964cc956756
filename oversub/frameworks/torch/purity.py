"""Which of PyTorch's functions can be called again, after an allocation has failed half-way."""

from enum import IntEnum


class Pure(IntEnum):
    """As in native/entry/python/gates.cpp."""

    NEVER = 0
    ALWAYS = 1
    WITHOUT_OUT = 2
    WITHOUT_DROPOUT = 3


# These may launch a copy before they allocate their result, and change nothing that they are given.
_ALWAYS = {
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "tensordot"),
    *("cat", "stack", "kron", "where", "index_select", "embedding", "__getitem__"),
    *("to", "cuda", "clone", "contiguous", "rand", "randn", "zeros", "ones", "full", "empty"),
    # Operators that call others. None writes to an `out` argument before its last step.
    "_native_multi_head_attention",
    *("_transformer_encoder_layer_fwd", "bilinear", "cdist", "cosine_similarity"),
    *("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "group_norm"),
    *("cross_entropy_loss", "nll_loss_nd", "binary_cross_entropy_with_logits", "kl_div"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "one_hot", "pad", "grid_sampler"),
    *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("sort", "argsort", "topk", "median", "quantile", "_unique2", "isin", "histc", "bincount"),
    *("nonzero", "argwhere", "masked_select", "take_along_dim", "repeat_interleave", "roll"),
    *("linalg_det", "linalg_slogdet", "linalg_svdvals", "linalg_eigvalsh", "linalg_pinv"),
    *("linalg_lstsq", "linalg_matrix_exp", "linalg_matrix_norm", "linalg_norm", "stft", "istft"),
    *(f"fft_{i}{kind}fft{n}" for i in ("", "i") for kind in ("", "r", "h") for n in ("", "2", "n")),
}
# They may factor a matrix in `out`, which may be the input.
_SOLVERS = {
    *("cholesky", "cholesky_ex", "eig", "eigh", "eigvals", "inv", "inv_ex", "lu", "lu_factor"),
    *("lu_factor_ex", "lu_solve", "qr", "solve", "solve_ex", "solve_triangular", "svd"),
}


def purity_of(name: str) -> Pure:
    if name == "scaled_dot_product_attention":
        return Pure.WITHOUT_DROPOUT
    if name.removeprefix("linalg_") in _SOLVERS:
        return Pure.WITHOUT_OUT
    return Pure.ALWAYS if name in _ALWAYS else Pure.NEVER
