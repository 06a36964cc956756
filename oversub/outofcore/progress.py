"""Shows on a terminal how far a long operation has come."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

_LONG_SECONDS = 10
_SECONDS_TO_ESTIMATE = 1  # The first tiles compile kernels, and say little about the rest.
_SECONDS_BETWEEN_UPDATES = 0.25
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """One line on stderr, for one operation. It may pass over its data several times."""

    quiet = False  # the setting

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._name = name
        self._clock = clock
        self._start = clock()
        self._passes = 0
        self._in_pass = False
        self._shown_at: float | None = None

    def count(self, tiles: int) -> Iterator[int]:
        """Counts the tiles of a pass. Passes within one of those tiles are not shown."""
        if self._in_pass or tiles < 2:
            yield from range(tiles)
            return
        self._in_pass = True
        self._passes += 1
        began = self._clock()
        try:
            for index in range(tiles):
                yield index
                self._update(began, (index + 1) / tiles)
        finally:
            self._in_pass = False

    def erase(self) -> None:
        if self._shown_at is not None:
            _write("")

    def _update(self, began: float, done: float) -> None:
        now = self._clock()
        left = (now - began) * (1 - done) / done
        if self._shown_at is None:
            spent = now - self._start
            if spent < _SECONDS_TO_ESTIMATE or spent + left <= _LONG_SECONDS:
                return
        elif now - self._shown_at < _SECONDS_BETWEEN_UPDATES:
            return
        self._shown_at = now
        which = f", pass {self._passes}" if self._passes > 1 else ""
        _write(f"oversub: {self._name}{which}: {done:.0%}, about {left:.0f} s left")


def _write(line: str) -> None:
    # The program may have closed or replaced its stderr, which must not stop the operation.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if not Progress.quiet and sys.stderr.isatty():
            # A line that wraps cannot be erased.
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            sys.stderr.write(_ERASE_LINE + line[: width - 1])
            sys.stderr.flush()
