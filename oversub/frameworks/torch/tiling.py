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
from oversub.frameworks.torch.purity import purity_of
from oversub.frameworks.torch.tiler import TorchTiler
from oversub.outofcore.pager import NativePager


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
                gates.watch(function, purity_of(name))
    for name, method in vars(core.TensorBase).items():
        if isinstance(method, types.MethodDescriptorType):
            gates.watch(method, purity_of(name))
    gates.watch(core.TensorBase.__getitem__, purity_of("__getitem__"))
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
