"""Reads the status pages that native/observe/status writes, and removes those of dead processes."""

import contextlib
import fcntl
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from oversub.runtime.budget import name_of

_PREFIX = "status-"
_MAGIC = b"oversubS"
_VERSION = 1
_HEADER = struct.Struct("8sII")
_SLOT = 8184
_FLOCK = struct.Struct("hhqqi4x")
_MICROSECOND = 1e-6


@dataclass(frozen=True)
class Tier:
    used: int
    limit: int


@dataclass(frozen=True)
class Budget:
    """What the processes of a job share, and hold together."""

    id: str
    name: str | None
    host: Tier
    spill: Tier


@dataclass(frozen=True)
class Report:
    """A process at one moment. Instants are of `time.monotonic`, and None is never."""

    page: str
    pid: int
    command: tuple[str, ...]
    budget: Budget
    gpus: dict[int | None, Tier]
    """By CUDA's number in that process. Managed memory has none."""
    host: int
    spill: int
    at: float
    started_at: float
    stopped: bool = False
    observing: bool = False
    failed: bool = False
    asking_pager: bool = False

    # Totals since the start, in bytes, calls and seconds.
    to_device: int = 0
    to_host: int = 0
    to_spill: int = 0
    from_spill: int = 0
    disk_read: int = 0
    disk_written: int = 0
    calls: int = 0
    cpu: float = 0
    stalled: float = 0
    paused: float = 0

    busy_at: float | None = None
    moved_at: float | None = None
    called_at: float | None = None
    stalled_since: float | None = None
    """Since when a GPU call has waited for its operands, with nothing moving."""
    in_call_since: float | None = None
    call: str = ""


class _UnreadableError(Exception):
    pass


def read_all(folder: Path) -> tuple[list[Report], list[str]]:
    """The reports of live processes, and a line for each whose page cannot be read."""
    reports, problems = [], []
    for path in sorted(folder.glob(f"{_PREFIX}*")):
        try:
            if report := _read(path):
                reports.append(report)
        except _UnreadableError as problem:
            problems.append(str(problem))
        except OSError:
            continue  # It has just gone, or is no page.
    return reports, problems


def _read(path: Path) -> Report | None:
    if _is_ours(path):
        return None
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        pid = _holder(fd)
        if pid is None:
            path.unlink()
            return None
        text = _latest_text(fd, pid)
    finally:
        os.close(fd)
    if text is None:
        return None
    try:
        return _parse(json.loads(text), path.name, pid)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _UnreadableError(f"process {pid} has a damaged status page") from None


def _is_ours(path: Path) -> bool:
    """To open and close our own page would release our lock on it."""
    return path.name.startswith(f"{_PREFIX}{os.getpid()}-")


def _holder(fd: int) -> int | None:
    """Its number as we know it, which is 0 for a process in another container."""
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def _latest_text(fd: int, pid: int) -> bytes | None:
    """None before the first report. The writer fills the other slot, and then counts."""
    while True:
        header = os.pread(fd, _HEADER.size, 0)
        magic, version, sequence = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if sequence == 0:
            return None
        if magic != _MAGIC or version != _VERSION:
            raise _UnreadableError(
                f"process {pid} has a status page of version {version}, and this oversub reads "
                f"version {_VERSION}; run top from that program's installation"
            )
        slot = os.pread(fd, _SLOT, _HEADER.size + sequence % 2 * _SLOT)
        if os.pread(fd, _HEADER.size, 0) == header:
            return slot.partition(b"\0")[0]


def _parse(page: dict[str, Any], name: str, pid: int) -> Report:
    def tier(fields: dict[str, Any]) -> Tier:
        return Tier(int(fields["used"]), int(fields["limit"]))

    def text(escaped: str) -> str:
        return os.fsdecode(escaped.encode("latin-1"))

    moved = ("to_device", "to_host", "to_spill", "from_spill", "disk_read", "disk_written")
    times = ("at", "started_at", "cpu", "stalled", "paused")
    instants = ("busy_at", "moved_at", "called_at", "stalled_since", "in_call_since")
    figures: dict[str, Any] = {
        **{key: int(page[key]) for key in (*moved, "calls", "host", "spill")},
        **{key: bool(page[key]) for key in ("observing", "failed", "asking_pager")},
        **{key: page[key] * _MICROSECOND for key in times},
        **{key: page[key] * _MICROSECOND or None for key in instants},
    }
    budget = page["budget"]
    path = text(budget["path"])
    return Report(
        page=name,
        pid=pid or int(page["pid"]),
        command=tuple(text(page["command"]).removesuffix("\0").split("\0")),
        budget=Budget(path or name, name_of(path), tier(budget["host"]), tier(budget["spill"])),
        gpus={gpu["device"]: tier(gpu) for gpu in page["gpus"]},
        stopped=_is_stopped(pid),
        call=text(page["call"]),
        **figures,
    )


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
