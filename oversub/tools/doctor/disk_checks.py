"""The check of the spill folder. It runs in a process of its own, and leaves nothing behind."""

import contextlib
import errno
import fcntl
import mmap
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from oversub.config.settings import Settings
from oversub.config.sizes import GIB, MIB, format_size
from oversub.errors import OversubError
from oversub.runtime import limits, spill_dir
from oversub.tools.doctor.findings import Finding, format_speed, from_error, ok, problem, warning

_BLOCK = 16 * MIB
_LARGEST_TRIAL = 256 * MIB
_SECONDS_EACH_WAY = 1.0
# Below what a SATA SSD does.
_SLOW = 200e6
ANOTHER_DISK = "give --spill-dir a folder on a local SSD"


def spill(settings: Settings) -> Iterator[Finding]:
    if settings.spill_budget is not None and settings.spill_budget.of(GIB) == 0:
        yield ok("spill budget", "0, so nothing goes to disk", limit=0)
        return
    with _leaving_no_folders(settings.spill_dir):
        try:
            folder = spill_dir.choose(settings.spill_dir)
        except OversubError as error:
            yield from_error("folder", error, ANOTHER_DISK)
            return
        if folder is None:
            yield warning("folder", "no local disk was found, so nothing can spill", ANOTHER_DISK)
            return
        yield _folder(folder)
        free = shutil.disk_usage(folder).free
        limit = limits.spill_limit(settings, free, 0)
        yield _budget(settings, limit, free)
        if size := _trial_size(min(limit, free // 4)):
            yield _speed(folder, size)


@contextlib.contextmanager
def _leaving_no_folders(folder: Path | None) -> Iterator[None]:
    missing = (
        [each for each in (folder, *folder.parents) if not os.path.lexists(each)] if folder else []
    )
    try:
        yield
    finally:
        for each in missing:
            with contextlib.suppress(OSError):
                each.rmdir()


def _folder(folder: Path) -> Finding:
    real = folder.resolve()
    mounts = [
        each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)
    ]
    # Of several on one point, the last hides the others.
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else None
    text = f"{folder}, on {kind}" if kind else str(folder)
    values = {"path": str(folder), "filesystem": kind}
    if spill_dir.remote_kind(folder):
        return warning("folder", f"{text}, which is not a local disk", ANOTHER_DISK, **values)
    return ok("folder", text, **values)


def _budget(settings: Settings, limit: int, free: int) -> Finding:
    text = f"{format_size(limit)}, with {format_size(free)} free"
    asked = settings.spill_budget and settings.spill_budget.size
    if limit < (asked or GIB):
        cure = "make room there, or choose another disk with --spill-dir"
        return warning("spill budget", f"only {text}", cure, limit=limit, free=free)
    return ok("spill budget", text, limit=limit, free=free)


def _trial_size(room: int) -> int:
    largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if largest_file != resource.RLIM_INFINITY:
        room = min(room, largest_file)
    return min(room, _LARGEST_TRIAL) // _BLOCK * _BLOCK


def _speed(folder: Path, size: int) -> Finding:
    buffer = mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE)
    noise = os.urandom(_BLOCK)  # Some disks skip zeros.
    buffer.write(noise)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            fd = file.fileno()
            direct = _go_direct(fd)

            def write(offset: int) -> int:
                written = os.pwritev(fd, [buffer], offset)
                if not direct:
                    os.fdatasync(fd)
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                return written

            os.posix_fallocate(fd, 0, size)
            size, writing = _timed(write, size)
            buffer[:] = bytes(_BLOCK)
            _, reading = _timed(lambda offset: os.preadv(fd, [buffer], offset), size)
    except OSError as error:
        return problem("disk", f"a trial file failed: {error.strerror}", ANOTHER_DISK)
    if buffer[:] != noise:
        return problem("disk", "it gave back other bytes than were written", ANOTHER_DISK)

    how = "with direct I/O" if direct else "through the page cache, for want of direct I/O"
    text = f"writes {format_speed(writing)}, reads {format_speed(reading)}, {how}"
    values = {"write": writing, "read": reading, "direct": direct}
    if min(writing, reading) < _SLOW:
        return warning("disk", f"slow: {text}", ANOTHER_DISK, **values)
    return ok("disk", text, **values)


def _go_direct(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def _timed(transfer: Callable[[int], int], size: int) -> tuple[int, int]:
    """The bytes that there was time for, and how many that is a second."""
    start, done = time.perf_counter(), 0
    while done < size and (not done or time.perf_counter() < start + _SECONDS_EACH_WAY):
        if transfer(done) != _BLOCK:
            raise OSError(errno.EIO, "only part of a block was transferred")
        done += _BLOCK
    return done, int(done / (time.perf_counter() - start))
