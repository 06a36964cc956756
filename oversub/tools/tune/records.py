"""The events for a program's calls, as native/observe/call_recorder/records.h writes them."""

from enum import IntEnum, IntFlag
from struct import Struct

VERSION_FACT = "calls.version"
VERSION = 1


class Kind(IntEnum):
    SHAPE = 128
    LAUNCH = 129
    TIMED_LAUNCH = 130
    TIMING = 131
    COPY = 132
    WAIT = 133
    END = 134


class Flag(IntFlag):
    PLAIN = 1
    SINGLE_PASS = 2
    GRAPH = 8  # Older traces use 4.
    FOREACH = 16


SHAPE = Struct("<4QIi")
LAUNCH = Struct("<Q")
TIMED_LAUNCH = Struct("<4Q")
TIMING = Struct("<2Q")
COPY = Struct("<5QIi")
WAIT = Struct("<2Q")
ALL_STREAMS = 0
