"""Measures the program's child processes, which count against its host budget."""

import contextlib
import os
import re
from pathlib import Path

import psutil

_HELD = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+) kB", re.MULTILINE)
_COUNTED_IN_FULL = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", re.MULTILINE)


def held_by_children() -> int:
    """What the tree holds beyond our own RSS. A page that fork shares counts once."""
    if not _has_children():
        return 0
    children = psutil.Process().children(recursive=True)
    theirs = sum(_total(_HELD, f"/proc/{child.pid}/smaps_rollup") for child in children)
    if not theirs:
        return 0
    ours_in_full = _total(_COUNTED_IN_FULL, "/proc/self/status")
    return max(theirs + _total(_HELD, "/proc/self/smaps_rollup") - ours_in_full, 0)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _total(fields: re.Pattern[bytes], path: str) -> int:
    with contextlib.suppress(OSError):
        return 1024 * sum(map(int, fields.findall(Path(path).read_bytes())))
    return 0
