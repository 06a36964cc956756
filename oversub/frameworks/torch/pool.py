"""PyTorch's caching allocator, set up so that the pager can tell tensors apart."""

import contextlib
import os
import re
import sys
from typing import Any

from oversub._native import notice
from oversub.config.settings import Settings
from oversub.config.sizes import MIB
from oversub.frameworks import pool_observers

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# Segments of 20 MiB hold PyTorch's middle-sized tensors, and must still be split.
_UNSPLIT_FROM_MIB = range(21, 129)
_SEGMENT_SIZE = "large_segment_size_mb"
# From here on, PyTorch's out-of-memory error says to turn on what cannot be paged.
_BAD_ADVICE = " If reserved but unallocated memory is large"


def install(settings: Settings) -> bool:
    """False for a build without CUDA."""
    if not pool_observers.observe_torch(_BAD_ADVICE):
        return False
    budget = settings.device_budget.size if settings.device_budget else None
    _amend_allocator_settings(sys.modules["torch"], smallest_unsplit_mib(budget))
    return True


def empty_pinned_cache() -> None:
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()


def smallest_unsplit_mib(device_budget: int | None) -> int:
    """A split segment moves as one, so it must be small beside the GPU."""
    share = device_budget // MIB // 100 if device_budget else _UNSPLIT_FROM_MIB[-1]
    return min(max(share, _UNSPLIT_FROM_MIB[0]), _UNSPLIT_FROM_MIB[-1])


def amend(options: str, unsplit_mib: int) -> str:
    """The user's allocator options, without expandable segments and with a limit on splitting."""
    given = dict(re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", re.sub(r"\s", "", options)))
    if given.get("expandable_segments", "").lower() == "true":
        notice("PyTorch's expandable segments are turned off: they cannot be paged")
    given["expandable_segments"] = "False"
    asked = given.get("max_split_size_mb", "")
    given["max_split_size_mb"] = min(int(asked), unsplit_mib) if asked.isdigit() else unsplit_mib
    if (segment := given.get(_SEGMENT_SIZE, "")).isdigit():
        given[_SEGMENT_SIZE] = min(int(segment), unsplit_mib - 1)
    return ",".join(f"{name}:{value}" for name, value in given.items())


def _amend_allocator_settings(torch: Any, unsplit_mib: int) -> None:
    names = (
        "_accelerator_setAllocatorSettings",
        "_cuda_cudaCachingAllocator_set_allocator_settings",
    )
    name = names[0] if hasattr(torch._C, names[0]) else names[1]
    apply = getattr(torch._C, name)
    applied = False

    # Each call resets what it does not mention, so the program's own calls are amended too.
    def apply_amended(options: str) -> None:
        nonlocal applied
        if not applied:
            # This option alone outlasts the call that set it. Older releases do not know it.
            with contextlib.suppress(RuntimeError, ValueError):
                apply(f"{_SEGMENT_SIZE}:{_UNSPLIT_FROM_MIB[0] - 1}")
        apply(amend(options, unsplit_mib))
        applied = True

    def apply_variables() -> None:
        if not applied:
            apply_amended(next(filter(None, map(os.environ.get, _VARIABLES)), ""))

    setattr(torch._C, name, apply_amended)
    # Programs often set the variable after the import, and PyTorch reads it as CUDA starts.
    torch.cuda._lazy_call(apply_variables)
