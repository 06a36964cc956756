"""The RAM that processes hold, as the kernel tells it to someone else."""

import contextlib
import ctypes
import mmap
import os
import re
import stat
import threading
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def held_by(pids):
    """Their share of anonymous and shared pages, and what is cached of their nameless files."""
    total = 0
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):  # ended
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", rollup)))
            total += sum(map(_cached, _nameless_files(pid)))
    return total


def _nameless_files(pid):
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found = link.stat()
            if stat.S_ISREG(found.st_mode) and not found.st_nlink and found.st_size:
                files[found.st_dev, found.st_ino] = link
    return files.values()


def _cached(path):
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:  # closed since
        return 0
    size = os.fstat(file).st_size
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file, 0)
    os.close(file)
    if address == ctypes.c_void_p(-1).value:
        return 0
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    failed = _libc.mincore(*span, pages)
    _libc.munmap(*span)
    assert not failed, os.strerror(ctypes.get_errno())
    return pages.raw.count(1) * mmap.PAGESIZE


class Watch(threading.Thread):
    """Samples `held_by(pids())` while the `with` block runs."""

    def __init__(self, pids):
        super().__init__(daemon=True)
        self._pids = pids
        self._done = threading.Event()
        self._samples = []
        self._ran_to_the_end = False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._done.wait(0.05):
            self._samples.append(held_by(self._pids()))
        self._ran_to_the_end = True

    @property
    def peak(self):
        """Of two samples in a row: one alone counts twice what changes hands as it is taken."""
        assert self._ran_to_the_end
        return max(map(min, self._samples, self._samples[1:]))
