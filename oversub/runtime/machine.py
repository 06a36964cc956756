"""Reads how much memory Linux will let this process have. What cannot be read is None, not 0."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from os import fsdecode, fsencode
from pathlib import Path, PurePosixPath

from oversub._native.host import read_file

# cgroup v1 spells "no limit" as a number just under 2**63.
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Supply:
    """One stock of memory that we draw on, along with others."""

    name: str
    total: int
    available: int
    # The kernel charges the GPU driver's host chunks to the machine, but to no cgroup.
    includes_pinned: bool = False


@dataclass(frozen=True)
class Reading:
    supplies: tuple[Supply, ...]
    # Seconds since boot in which every task waited for memory.
    stalled: float | None = None
    swap_used: int | None = None


@dataclass(frozen=True)
class _CgroupFiles:
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


_V1 = _CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _CgroupFiles(
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file", "slab_reclaimable"),
)


class Machine:
    """`root` is where /proc and the cgroup mounts are looked for."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._proc = f"{root / 'proc'}"
        self.find_limits()

    def find_limits(self) -> None:
        """Look again for which limits exist, so that `read` need visit those only."""
        self._strict = _text(f"{self._proc}/sys/vm/overcommit_memory").strip() == "2"
        self._cgroups = [
            (name, f"{folder}", files, limit)
            for name, folder, files in self._cgroups_above()
            if (limit := _cgroup_limit(folder, files)) is not None
        ]

    def read(self) -> Reading:
        meminfo = _text(f"{self._proc}/meminfo")
        supplies = [self._ram(meminfo), self._commit(meminfo)]
        supplies += [_cgroup_supply(*cgroup) for cgroup in self._cgroups]
        swap_total, swap_free = _field(meminfo, "SwapTotal:"), _field(meminfo, "SwapFree:")
        stall = re.search(r"full .*total=(\d+)", _text(f"{self._proc}/pressure/memory"))
        return Reading(
            supplies=tuple(supply for supply in supplies if supply is not None),
            stalled=int(stall[1]) / 1e6 if stall else None,
            swap_used=None if swap_total is None or swap_free is None else swap_total - swap_free,
        )

    def _ram(self, meminfo: str) -> Supply | None:
        total, available = _field(meminfo, "MemTotal:"), _field(meminfo, "MemAvailable:")
        if available is None:
            available = _field(meminfo, "MemFree:")
        if total is None or available is None:
            return None
        return Supply("the machine's available memory", total, available, includes_pinned=True)

    def _commit(self, meminfo: str) -> Supply | None:
        if not self._strict:
            return None
        limit, committed = _field(meminfo, "CommitLimit:"), _field(meminfo, "Committed_AS:")
        if limit is None or committed is None:
            return None
        return Supply("the commit limit of strict overcommit", limit, max(limit - committed, 0))

    def _cgroups_above(self) -> Iterator[tuple[str, Path, _CgroupFiles]]:
        """Our memory cgroup and every ancestor that is mounted."""
        for line in _text(f"{self._proc}/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            files = _V1 if controllers else _V2
            own = PurePosixPath(path)
            for top, mount_point in self._mounts(files):
                # A container may see its own cgroup as the whole mount, under another name.
                inside = own.is_relative_to(top) and ".." not in own.parts
                below = own.relative_to(top) if inside else PurePosixPath()
                for level in (below, *below.parents):
                    yield f"{top / level}", self._root / mount_point.lstrip("/") / level, files

    def _mounts(self, files: _CgroupFiles) -> Iterator[tuple[PurePosixPath, str]]:
        for line in _text(f"{self._proc}/self/mountinfo").splitlines():
            mount, _, source = line.partition(" - ")
            kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
            if kind == "cgroup2" if files is _V2 else kind == "cgroup" and "memory" in options:
                top, mount_point = map(_unescape, mount.split(" ")[3:5])
                yield PurePosixPath(top), mount_point


def _cgroup_limit(folder: Path, files: _CgroupFiles) -> int | None:
    limits = (_number(f"{folder / name}") for name in files.limits)
    return min((limit for limit in limits if limit is not None and limit < _NO_LIMIT), default=None)


def _cgroup_supply(name: str, folder: str, files: _CgroupFiles, limit: int) -> Supply | None:
    usage = _number(f"{folder}/{files.usage}")
    if usage is None:
        return None
    stat = _text(f"{folder}/memory.stat")
    reclaimable = sum(_field(stat, f"{key} ") or 0 for key in files.reclaimable)
    available = min(max(limit - usage + reclaimable, 0), limit)
    return Supply(f"the memory limit of cgroup {name}", limit, available)


def _text(path: str) -> str:
    """A file's text, or ""."""
    return fsdecode(read_file(fsencode(path)))


def _number(path: str) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None


def _field(text: str, key: str) -> int | None:
    """The bytes in a line such as "MemTotal:  16 kB" or "active_file 4096"."""
    words = f"\n{text}".partition(f"\n{key}")[2].partition("\n")[0].split()
    if not words or not words[0].isdecimal():
        return None
    return int(words[0]) * (1024 if words[1:] == ["kB"] else 1)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
