"""Empties PyTorch's cache when that alone keeps every operator intercepted.

A cached block is handed out with no allocation that could be refused, so it counts as data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from oversub._native import gpu

# Intercepting so many calls costs about as much as allocating the blocks again.
_PATIENCE = 1000


class CacheTrimmer:
    def __init__(self, empty_cache: Callable[[], None]) -> None:
        self._empty_cache = empty_cache
        self._patience = _PATIENCE
        self._calls = 0  # in a row, while only the cache exceeded memory

    def note_call(self) -> None:
        self._calls = self._calls + 1 if gpu.only_cache_exceeds_memory() else 0
        if self._calls < self._patience:
            return
        self._calls = 0
        with contextlib.suppress(RuntimeError):  # Older releases refuse inside `use_mem_pool`.
            self._empty_cache()
        # The cache may be another library's.
        self._patience = 2 * self._patience if gpu.exceeds_memory() else _PATIENCE
