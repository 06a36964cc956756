"""Listens to the frameworks' pools, and changes nothing of what they do."""

import sys
from collections.abc import Callable
from typing import Any

from oversub._native import attribution as native
from oversub._native import gpu

Allocator = Callable[[int], Any]


def watched_if_tracing(allocator: Allocator) -> Allocator:
    """For small arrays, whose operations would show the cost."""
    return native.watched(allocator) if native.records_every_block() else allocator


def observe_cupy() -> None:
    cupy = sys.modules["cupy"]
    allocator = cupy.cuda.get_allocator()
    if getattr(allocator, "__self__", None) is cupy.get_default_memory_pool():
        cupy.cuda.set_allocator(native.watched(allocator))
    _add_explanation(sys.modules["cupy.cuda.memory"].OutOfMemoryError)


def observe_torch(cut_errors_at: str | None = None) -> bool:
    """False for a build without CUDA."""
    torch = sys.modules["torch"]
    if not getattr(getattr(torch, "version", None), "cuda", None):
        return False
    gpu.watch_torch_pool()
    gpu.share_cupti_with_torch()
    _attribute_backward_to_caller(torch)
    _add_explanation(torch.cuda.OutOfMemoryError, cut_errors_at)
    return True


def _attribute_backward_to_caller(torch: Any) -> None:
    """Autograd's threads run no Python, so what they allocate goes to the line that waits."""
    autograd = getattr(torch, "autograd", None)
    if autograd and hasattr(autograd, "_engine_run_backward"):
        autograd._engine_run_backward = native.lending_site(autograd._engine_run_backward)


def _add_explanation(error_type: Any, cut_at: str | None = None) -> None:
    initialise = error_type.__init__

    def initialise_explained(error: BaseException, *args: object, **keywords: object) -> None:
        initialise(error, *args, **keywords)
        if len(error.args) == 1 and (reason := gpu.take_refusal()):
            text = str(error.args[0])
            error.args = (f"{text.partition(cut_at)[0] if cut_at else text}\noversub: {reason}",)

    error_type.__init__ = initialise_explained
