"""Run unchanged CuPy and PyTorch programs on data larger than GPU memory and RAM."""

# The launcher imports this package too, so each function loads what it needs when it is called.

from oversub import private_imports
from oversub.errors import OversubError, SettingError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from oversub.runtime.statistics import Stats

__all__ = [
    "OversubError",
    "SettingError",
    "allocator",
    "evict",
    "keep",
    "prefetch",
    "start",
    "stats",
]

private_imports.install()


def start(**settings: object) -> None:
    """Page this process's GPU memory from its next allocation on, in any framework.

    Takes the settings as keywords, such as `host_budget="12G"`. Call it again to change some; the
    others stay as they were.
    """
    from oversub.launch import lifecycle

    lifecycle.start_with(settings)


def allocator(**settings: object) -> "Callable[[int], Any]":
    """Start oversub with these settings, and return an allocator for `cupy.cuda.set_allocator`."""
    start(**settings)
    from oversub.frameworks.cupy import pool
    from oversub.launch import lifecycle

    if lifecycle.is_observing():
        import cupy

        own: Callable[[int], Any] = cupy.get_default_memory_pool().malloc
        return own
    return pool.install().allocator


def stats() -> "Stats":
    """Each tier's use, peak and limit, the bytes moved, and the time spent waiting for them."""
    from oversub.runtime import statistics

    return statistics.read()


def load_ipython_extension(shell: "Any") -> None:
    """What `%load_ext oversub` calls."""
    from oversub.frameworks.notebook import magic

    magic.load(shell, start)


def keep(array: object) -> None:
    """Hold a GPU array in place until it is freed or passed to `evict`.

    For an array whose address the program stores where oversub cannot see it. Raises MemoryError
    if GPU and host memory have no room for it.
    """
    from oversub.runtime import hints

    hints.keep(array)


def prefetch(array: object) -> None:
    """Start bringing a GPU array to the GPU, and return at once."""
    from oversub.runtime import hints

    hints.prefetch(array)


def evict(array: object) -> None:
    """Move a GPU array off the GPU, as far as there is room for it, once its kernels finish."""
    from oversub.runtime import hints

    hints.evict(array)
