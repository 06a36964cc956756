"""The header, frames and records of a trace, as native/observe/trace/format.h writes them."""

import zlib
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from struct import Struct
from typing import BinaryIO, NamedTuple

from oversub.config.wording import printable
from oversub.errors import OversubError

MAGIC = b"\x89OVTRACE"
VERSION = 1

HEADER = Struct("<8sIIQQQQII4xI")
FRAME = Struct("<III")
RECORD = Struct("<IQ")
LARGEST_FRAME = 1 << 25

_OWNER = "IB?h"
NAME = Struct("<I")
SITE = Struct("<5I")
MESSAGE = Struct("<II")
BREAKDOWN = Struct("<i")
PART = Struct("<qBHH")
SAMPLE = Struct("<16Q")
SAMPLE_ARRAYS = Struct("<4Q")
GPU_SAMPLE = Struct("<q3Q")
USE = Struct("<5Q")
OWNER = Struct(f"<{_OWNER}")
HELD = Struct(f"<{OWNER.size}sQ")
HOLDER = Struct(f"<{_OWNER}7Q")
HOLDER_SAMPLED = Struct("<Q")
FATE = Struct("<3I")
PROGRESS = Struct("<8QII")
BLOCK = Struct(f"<{_OWNER}QQ")
MOVE = Struct("<3QiHH")
MOVE_TIMES = Struct("<4Q")
STALL = Struct("<QQq")
STALL_CAUSES = Struct("<5Q")


class Content(IntEnum):
    SUMMARY = 1
    EVENTS = 2
    STATE = 3


class Kind(IntEnum):
    FACT = 1
    NAME = 2
    SITE = 3
    MESSAGE = 4
    BREAKDOWN = 5
    SAMPLE = 6
    GPU_SAMPLE = 7
    USE = 8
    HELD = 9
    HOLDER = 10
    PROGRESS = 11
    FATE = 13
    ALLOCATED = 64
    FREED = 65
    MOVED = 66
    STALLED = 67


class TraceError(OversubError):
    """A file cannot be read as a trace."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(printable(f"{path} {problem}"))


class Header(NamedTuple):
    slot_size: int
    run: int
    wall_clock_ns: int
    steady_clock_ns: int
    limit: int
    pid: int
    parent: int

    @property
    def log_start(self) -> int:
        return HEADER.size + 2 * self.slot_size


def read_header(file: BinaryIO, path: Path) -> Header:
    data = file.read(HEADER.size)
    if not data:
        raise TraceError(path, "is empty: the program ended before it recorded anything")
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise TraceError(path, "is not an oversub trace; make one with oversub run --trace FILE")
    if len(data) < HEADER.size:
        raise TraceError(path, f"is cut short: only {len(data)} bytes of its header are left")
    _, version, *fields, checksum = HEADER.unpack(data)
    if version > VERSION:
        raise TraceError(
            path,
            f"is a trace of version {version}, and this oversub reads up to version {VERSION}; "
            "upgrade oversub",
        )
    if version < 1 or checksum != zlib.crc32(data[:-4]):
        raise TraceError(path, "is damaged: its header does not match its checksum")
    return Header(*fields)


def read_frame(file: BinaryIO) -> tuple[int, bytes] | None:
    """The content and the records of the frame that starts here, if it is whole and sound."""
    head = file.read(FRAME.size)
    if len(head) < FRAME.size:
        return None
    checksum, content, size = FRAME.unpack(head)
    if size > LARGEST_FRAME:
        return None
    body = file.read(size)
    if len(body) < size or checksum != zlib.crc32(body, zlib.crc32(head[4:])):
        return None
    return content, body


def records(body: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The kind, time and payload of each. Raises struct.error or ValueError if they are cut off."""
    unpack, head_size, offset, end = RECORD.unpack_from, RECORD.size, 0, len(body)
    while offset < end:
        kind_and_size, time = unpack(body, offset)
        start = offset + head_size
        offset = start + (kind_and_size >> 8)
        if offset > end:
            raise ValueError("a record runs past its frame")
        yield kind_and_size & 255, time, body[start:offset]


def added(fields: Struct, payload: bytes, offset: int) -> tuple[int, ...]:
    """Fields that the first traces lack read as 0."""
    return fields.unpack_from(payload.ljust(offset + fields.size, b"\0"), offset)


def text(data: bytes) -> str:
    """Bytes that are not UTF-8 are spelled out, as in \\xff."""
    return data.decode(errors="backslashreplace")
