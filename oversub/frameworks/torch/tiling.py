"""Attaches tiling to PyTorch.

While the data fits, PyTorch's entry points are only watched, from C. While it does not, a Python
kernel runs just above the CUDA kernel of every operator. Unlike a dispatch mode, that reaches all
threads, autograd's too, and the operators that other operators call. Products, attention and
convolutions get theirs sooner, while one of them could exceed the GPU.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from oversub._native import gates, gpu, interception
from oversub.frameworks.torch import compiled, entry_points
from oversub.frameworks.torch.cache import CacheTrimmer
from oversub.frameworks.torch.dispatch import (
    Interceptor,
    hide_from_dynamo,
    prepare_for_interception,
)
from oversub.frameworks.torch.tiler import TorchTiler
from oversub.outofcore.pager import NativePager


@functools.cache
def install() -> None:
    attach(TorchTiler(NativePager()))
    gpu.allow_oversized(True)


def attach(tiler: TorchTiler) -> None:
    prepare_for_interception()
    interceptor = Interceptor(tiler, CacheTrimmer(torch.cuda.empty_cache).note_call)
    hide_from_dynamo(Interceptor.register)
    os.register_at_fork(after_in_child=interceptor.resume_in_child)
    entry_points.watch(tiler)
    _watch_backward()
    interception.attach(interceptor.register)
    compiled.install(tiler)


def _watch_backward() -> None:
    """Autograd's calls cannot be repeated, so they are intercepted if one may be too large."""
    engine = torch._C._ImperativeEngine
    run_backward = engine.run_backward

    def watched(*args: Any, **kwargs: Any) -> Any:
        # A temporary of the forward pass may be gone, and have a gradient of its size.
        largest = gpu.take_largest_allocation()
        if interception.is_needed() or largest > gpu.operand_capacity() // 4:
            return interception.call_held_for_all_threads(run_backward, *args, **kwargs)
        return run_backward(*args, **kwargs)

    hide_from_dynamo(watched, callees_too=False)
    gates.set_attribute(engine, "run_backward", watched)
