"""Chooses the folder for spill files. It must be on a disk: spilling to RAM frees nothing."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from oversub.config.wording import quoted
from oversub.errors import SettingError

# Filesystems by the f_type that statfs(2) reports.
_IN_MEMORY = {0x01021994: "tmpfs", 0x858458F6: "ramfs", 0x958458F6: "hugetlbfs"}
_REMOTE = {
    0x00006969: "NFS",
    0x0000517B: "SMB",
    0xFE534D42: "SMB2",
    0xFF534D42: "CIFS",
    0x0BD00BD0: "Lustre",
    0x47504653: "GPFS",
    0x19830326: "BeeGFS",
    0xAAD7AAEA: "PanFS",
    0x00C36400: "Ceph",
    0x5346414F: "AFS",
    0x01021997: "9P",
    0x65735546: "FUSE",
}


def choose(asked: Path | None) -> Path | None:
    """The folder that was asked for, or else the first usual place on a writable local disk.

    A folder that was asked for is created if need be, and may be on a network filesystem.
    """
    if asked is not None:
        if problem := _prepare(asked):
            raise SettingError(
                f"the spill folder {quoted(asked)} {problem}; "
                "give --spill-dir a writable folder on a disk"
            )
        return asked
    for folder in _candidates():
        if remote_kind(folder) is None and _prepare(folder) is None:
            return folder
    return None


def remote_kind(folder: Path) -> str | None:
    """The name of the network filesystem that `folder` is on, if it is on one."""
    return _REMOTE.get(_filesystem(folder))


def memory_kind(folder: Path) -> str | None:
    """The name of the filesystem or the RAM disk, if it keeps the files of `folder` in RAM."""
    return _IN_MEMORY.get(_filesystem(folder)) or _ram_disk(folder)


def _candidates() -> Iterator[Path]:
    for name in (os.environ.get("SLURM_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp"):
        if name and os.path.isdir(name):
            yield Path(name).absolute()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(cache):
        yield Path(cache)


def _prepare(folder: Path) -> str | None:
    """Make `folder` ready for use, or say what is wrong with it."""
    if kind := memory_kind(folder):
        return f"is on {kind}, which keeps its files in RAM"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        return "is not a folder"
    except OSError as error:
        return f"cannot be created ({error.strerror})"
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot be written to ({error.strerror})"
    return None


def _nearest_existing(folder: Path) -> Path:
    real = Path(os.path.realpath(folder))
    return next((path for path in (real, *real.parents) if os.path.exists(path)), Path("/"))


def _filesystem(folder: Path) -> int:
    # f_type leads struct statfs, which is 15 longs in all. It stays 0 if the call fails.
    statfs = (ctypes.c_ulong * 32)()
    ctypes.CDLL(None).statfs(os.fsencode(_nearest_existing(folder)), statfs)
    return int(statfs[0]) & 0xFFFFFFFF


def _ram_disk(folder: Path) -> str | None:
    device = _nearest_existing(folder).stat().st_dev
    name = os.path.basename(
        os.path.realpath(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    )
    return name if name.startswith(("zram", "ram")) else None
