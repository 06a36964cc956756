"""Attaches tiling to PyTorch.

While the data fits, PyTorch's entry points are only watched, from C. Once it does not, a Python
kernel is registered just above the CUDA kernel of every operator. Unlike a dispatch mode, that
reaches all threads, autograd's too, and the operators that other operators call. Products,
attention and convolutions get theirs sooner, once one of them could exceed the GPU.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from oversub._native import gates, gpu
from oversub.frameworks.torch import compiled
from oversub.frameworks.torch.dispatch import (
    Interceptor,
    hide_from_dynamo,
    prepare_for_interception,
)
from oversub.frameworks.torch.tiler import TorchTiler
from oversub.outofcore.pager import NativePager

# These may launch a copy before they allocate their result, and change nothing that they are given.
_PURE = {
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "tensordot"),
    *("cat", "stack", "kron", "where", "index_select", "embedding", "__getitem__"),
    *("to", "cuda", "clone", "contiguous", "rand", "randn", "zeros", "ones", "full", "empty"),
    # Operators that call others. None writes to an `out` argument before its last step.
    *("scaled_dot_product_attention", "_native_multi_head_attention"),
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


@functools.cache
def install() -> None:
    prepare_for_interception()
    interceptor = Interceptor(TorchTiler(NativePager()))
    hide_from_dynamo(Interceptor.register)
    watch_entry_points()
    _watch_backward(interceptor)
    gates.set_switch(interceptor.register)
    gpu.allow_oversized(True)
    compiled.install(TorchTiler(NativePager()))


def watch_entry_points() -> None:
    core = torch._C
    for owner in core._VariableFunctions, core._nn, core._linalg, core._fft, core._special:
        for name in dir(owner):
            if isinstance(function := getattr(owner, name), types.BuiltinFunctionType):
                gates.watch(function, name in _PURE)
    for name, method in vars(core.TensorBase).items():
        if isinstance(method, types.MethodDescriptorType):
            gates.watch(method, name in _PURE)
    gates.watch(core.TensorBase.__getitem__, True)
    # Setting an attribute is what makes Python fill the slots of a class and its subclasses anew.
    if "__getitem__" not in vars(torch.Tensor):
        torch.Tensor.__getitem__ = core.TensorBase.__getitem__
        del torch.Tensor.__getitem__


def _watch_backward(interceptor: Interceptor) -> None:
    """Autograd's calls cannot be repeated, so tiling is switched on if one may be too large."""
    engine = torch._C._ImperativeEngine
    run_backward = engine.run_backward

    def watched(*args: Any, **kwargs: Any) -> Any:
        if not interceptor.is_complete and gpu.largest_allocation() > gpu.operand_capacity() // 4:
            interceptor.register()
        return run_backward(*args, **kwargs)

    hide_from_dynamo(watched, callees_too=False)
    gates.set_attribute(engine, "run_backward", watched)
