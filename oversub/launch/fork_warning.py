"""From Python 3.12, os.fork() warns if the process has threads. oversub's must not count: they are
made to survive a fork."""

import _thread
import _warnings
import contextlib
import functools
import os
import posix
import sys
from collections.abc import Callable

from oversub._native import surround_forks

# In a SigBlk mask: SIGHUP to SIGVTALRM but for SIGKILL and SIGSTOP.
_ALL_SIGNALS = 0x3FBFEFF


@functools.cache
def ignore_own_threads() -> None:
    if sys.version_info >= (3, 12):
        surround_forks(posix.fork, posix.forkpty, _add_filter)


def _add_filter() -> Callable[[], None]:
    """Returns how to remove it. It is there during the fork only, ahead of the program's."""
    filters = getattr(sys.modules.get("warnings"), "filters", _warnings.filters)
    entry = ("ignore", _AboutOwnThreads(), DeprecationWarning, None, 0)
    filters.insert(0, entry)
    return functools.partial(filters.remove, entry)


class _AboutOwnThreads:
    """In place of a filter's pattern, since libraries such as OpenBLAS end their threads as the
    fork begins, and so cannot be counted sooner."""

    def match(self, text: str) -> bool:
        return "is multi-threaded" in text and not _program_has_threads()


def _program_has_threads() -> bool:
    """Ours block every signal, and bear the name of the thread that made them until they take
    their own."""
    if _thread._count():
        return True
    with contextlib.suppress(OSError):
        caller = str(_thread.get_native_id())
        names = (b"oversub", _status(caller)[b"Name"] + b"\n")
        for thread in set(os.listdir("/proc/self/task")) - {caller}:
            with contextlib.suppress(OSError):
                status = _status(thread)
                takes_signals = ~int(status[b"SigBlk"], 16) & _ALL_SIGNALS
                if takes_signals or not (status[b"Name"] + b"\n").startswith(names):
                    return True
    return False


def _status(thread: str) -> dict[bytes, bytes]:
    with open(f"/proc/self/task/{thread}/status", "rb") as file:
        return {key: value.strip() for key, _, value in (line.partition(b":") for line in file)}
