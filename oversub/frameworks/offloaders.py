"""Says so, once, when another library moves GPU data to the host as well.

Each moves what the other has just placed, and both keep copies, so two are slower than either.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from oversub._native import notice

_ACCELERATE = (
    "Accelerate is offloading this model's weights, on top of oversub's paging, which is slower "
    'than either. Load it with device_map="cuda", or set OVERSUB_MEM_GET_INFO=capacity so that '
    'device_map="auto" leaves it all to oversub'
)
_DASK_CUDA = (
    "Dask-CUDA is spilling GPU data, on top of oversub's paging, which is slower than either. "
    "Turn that off with device_memory_limit=None"
)


def watch_accelerate() -> None:
    """Hooks that only carry inputs between GPUs offload nothing."""
    hooks = sys.modules["accelerate.hooks"]
    _tell_when_called(
        getattr(hooks, "AlignDevicesHook", None),
        "init_hook",
        _ACCELERATE,
        lambda hook: getattr(hook, "offload", False),
    )
    _tell_when_called(getattr(hooks, "CpuOffload", None), "init_hook", _ACCELERATE)


def watch_dask_cuda() -> None:
    _tell_when_called(sys.modules["dask_cuda.device_host_file"], "device_to_host", _DASK_CUDA)


def _tell_when_called(
    owner: Any, name: str, text: str, applies: Callable[[Any], bool] = lambda _: True
) -> None:
    """A release that has no such function goes unwatched."""
    function = getattr(owner, name, None)
    if function is None:
        return

    @functools.wraps(function)
    def telling(first: Any, *arguments: Any, **keywords: Any) -> Any:
        if applies(first):
            _tell_once(text)
        return function(first, *arguments, **keywords)

    setattr(owner, name, telling)


@functools.cache
def _tell_once(text: str) -> None:
    notice(text)
