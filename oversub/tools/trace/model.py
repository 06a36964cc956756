"""What one process's trace holds. Times are in nanoseconds from its start, and sizes in bytes."""

import struct
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from oversub.tools.trace import format

MEMORIES = ("gpu", "pool", "pinned", "host")
LEVELS = ("notice", "alert", "out_of_memory")
BASES = ("measured", "estimated", "remainder", "total")
ROUTES = ("to_device", "to_host", "to_spill", "from_spill")
FATES = ("signalled", "exited", "killed")
NO_DEVICE = -1


class Site(NamedTuple):
    file: str
    line: int
    function: str
    caller: int


class Owner(NamedTuple):
    site: int
    memory: int
    pooled: bool
    device: int


class Holder(NamedTuple):
    bytes: int
    blocks: int
    bytes_at_peak: int
    blocks_at_peak: int
    most: int
    total_bytes: int
    total_blocks: int
    sampled_bytes: int = 0
    """The part of `total_bytes` that is estimated from samples of small blocks."""


class Tiers(NamedTuple):
    """`host`, `swap` and `spill` are the highest since the sample before. Bytes moved and
    times stalled are sums so far."""

    host: int
    host_limit: int
    host_peak: int
    host_chunks: int
    """The part of `host` that is GPU data."""
    host_others: int
    """What other processes hold of the same budget, beside `host`."""
    swap: int
    spill: int
    spill_limit: int
    spill_peak: int
    spill_others: int
    allocated: int
    to_device: int
    to_host: int
    to_spill: int
    from_spill: int
    stalled_ns: int
    arrays_read: int = 0
    arrays_written: int = 0
    arrays_stalled_ns: int = 0
    """The part of `stalled_ns` that went to host arrays."""
    budget_to_hold_all: int = 0
    """The host budget under which nothing would have been on the disk. 0 if not known."""


class Gpu(NamedTuple):
    used: int
    limit: int
    peak: int


class Use(NamedTuple):
    """Of one kind of memory. `low` and `high` are since the sample before."""

    low: int
    high: int
    peak: int
    peak_time: int


@dataclass
class Sample:
    time: int
    tiers: Tiers
    gpus: dict[int, Gpu] = field(default_factory=dict)
    uses: dict[int, Use] = field(default_factory=dict)
    held: dict[Owner, int] = field(default_factory=dict)
    """Only the owners whose bytes have changed."""


class Message(NamedTuple):
    time: int
    level: str
    site: int
    text: str


class Fate(NamedTuple):
    """This process sent another the signal `number`, or saw it end with that status or signal."""

    time: int
    pid: int
    what: str
    number: int


class Part(NamedTuple):
    label: str
    size: int
    basis: str
    detail: str


class Breakdown(NamedTuple):
    time: int
    device: int
    parts: tuple[Part, ...]


@dataclass
class Trace:
    path: Path
    header: format.Header
    facts: dict[str, str] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    sites: dict[int, Site] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    breakdowns: list[Breakdown] = field(default_factory=list)
    fates: list[Fate] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    holders: dict[Owner, Holder] = field(default_factory=dict)
    """As of the end."""

    duration_ns: int = 0
    ended: bool = False
    """False if the process was killed, left by `_exit` or `exec`, or still runs."""
    running: bool = False
    times_arrays: bool = False
    """Whether its samples count the traffic of host arrays, and the waiting for them."""
    event_count: int = 0
    dropped_events: int = 0
    events_until_ns: int = 0
    dropped_notes: int = 0
    stalls: int = 0
    longest_stall_ns: int = 0
    write_error: int = 0
    """The errno that ended the log early, or 0."""
    missing_bytes: int = 0
    """How much has been cut off the end of the file since it was written."""
    torn_bytes: int = 0
    """The size of an incomplete frame at the end."""
    log_end: int = 0

    def events(self, kinds: Container[int] | None = None) -> Iterator[tuple[int, int, bytes]]:
        """The kind, time and payload of each event, in order, read from the file as needed."""
        try:
            with self.path.open("rb") as file:
                if format.read_header(file, self.path) != self.header:
                    raise format.TraceError(self.path, "was replaced while it was being read")
                file.seek(self.header.log_start)
                while file.tell() < self.log_end:
                    if (frame := format.read_frame(file)) is None:
                        raise format.TraceError(self.path, "changed while it was being read")
                    if frame[0] != format.Content.EVENTS:
                        continue
                    for record in format.records(frame[1]):
                        if kinds is None or record[0] in kinds:
                            yield record
        except OSError as error:
            raise format.TraceError(self.path, f"cannot be read: {error.strerror}") from None
        except (struct.error, ValueError):
            raise format.TraceError(self.path, "is damaged: an event is malformed") from None
