"""Reads trace files, checking every byte that it relies on."""

import fcntl
import functools
import os
import re
import stat
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from oversub.tools.trace import format, model
from oversub.tools.trace.format import Content, Kind, TraceError
from oversub.tools.trace.model import Trace


def read(path: str | os.PathLike[str]) -> Trace:
    """One process's trace. Raises TraceError."""
    path = Path(path)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise TraceError(path, "is not a file, so it is not a trace")
        with path.open("rb") as file:
            return _Reader(file, path).read()
    except OSError as error:
        raise TraceError(path, f"cannot be read: {error.strerror}") from None
    except (struct.error, ValueError, IndexError):
        raise TraceError(path, "is damaged: a record is malformed") from None


def read_run(
    path: str | os.PathLike[str], on_error: Callable[[TraceError], object] | None = None
) -> list[Trace]:
    """The trace in `path`, then those of the same run beside it, in the order of their starts.

    One of the latter that cannot be read goes to `on_error` if that is given, and is left out.
    """
    first = read(path)
    others = []
    for other in _others_of_run(first):
        try:
            others.append(read(other))
        except TraceError as error:
            if on_error is None:
                raise
            on_error(error)
    return [first, *sorted(others, key=lambda trace: trace.header.wall_clock_ns)]


def _others_of_run(first: Trace) -> list[Path]:
    pattern = re.compile(re.escape(first.path.name) + r"\.([0-9]+)(-[0-9]+)?")
    found = []
    try:
        names = sorted(os.listdir(first.path.parent))
    except OSError as error:
        raise TraceError(first.path.parent, f"cannot be listed: {error.strerror}") from None
    for match in filter(None, map(pattern.fullmatch, names)):
        path = first.path.with_name(match[0])
        if not path.is_file():
            continue
        try:
            with path.open("rb") as file:
                is_trace = file.read(len(format.MAGIC)) == format.MAGIC
                file.seek(0)
                header = format.read_header(file, path) if is_trace else None
        except (OSError, TraceError):
            found.append(path)  # It may be of this run, so its error must be shown.
            continue
        if header and (header.run, header.pid) == (first.header.run, int(match[1])):
            found.append(path)
    return found


class _Reader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._trace = Trace(path, format.read_header(file, path))
        self._written_size = 0
        self._handlers: dict[int, Callable[[int, bytes], None]] = {
            Kind.FACT: self._fact,
            Kind.NAME: self._name,
            Kind.SITE: self._site,
            Kind.MESSAGE: self._message,
            Kind.BREAKDOWN: self._breakdown,
            Kind.SAMPLE: self._sample,
            Kind.GPU_SAMPLE: self._gpu_sample,
            Kind.USE: self._use,
            Kind.HELD: self._held,
            Kind.HOLDER: self._holder,
            Kind.PROGRESS: self._progress,
            Kind.FATE: self._fate,
        }
        self._sites: dict[int, tuple[int, ...]] = {}

    def read(self) -> Trace:
        trace = self._trace
        # The state comes first: the log of a running job grows meanwhile, and never shrinks.
        state, self._written_size = self._latest_state()
        trace.running = self._is_locked()
        self._read_log()
        self._apply(state)
        trace.running &= not trace.ended
        trace.samples[-1].held = {owner: each.bytes for owner, each in trace.holders.items()}
        # The state repeats the latest of these.
        trace.messages = sorted(set(trace.messages))
        trace.breakdowns = sorted(set(trace.breakdowns))
        name = trace.names.get
        for number, (file, line, function, caller) in self._sites.items():
            trace.sites[number] = model.Site(name(file, ""), line, name(function, ""), caller)
        return trace

    def _is_locked(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(self._file, fcntl.LOCK_UN)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _latest_state(self) -> tuple[bytes, int]:
        """Its records, and the size that the file had then."""
        trace = self._trace
        states: list[tuple[int, int, bytes]] = []
        for slot in range(2):
            self._file.seek(format.HEADER.size + slot * trace.header.slot_size)
            content, body = format.read_frame(self._file) or (0, b"")
            for kind, _, payload in format.records(body if content == Content.STATE else b""):
                if kind == Kind.PROGRESS:
                    sequence, size, *_ = format.PROGRESS.unpack_from(payload)
                    states.append((sequence, size, body))
        if self._size() < trace.header.log_start:
            raise TraceError(trace.path, f"is cut short: only {self._size()} bytes are left")
        if not states:
            raise TraceError(trace.path, "is damaged: neither copy of its totals can be read")
        _, size, body = max(states)
        return body, size

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _read_log(self) -> None:
        trace, file, size = self._trace, self._file, self._size()
        trace.log_end = file.seek(trace.header.log_start)
        while trace.log_end < size and (frame := format.read_frame(file)):
            trace.log_end = file.tell()
            # A summary that is newer than the state would put the samples out of order.
            if frame[0] == Content.SUMMARY and trace.log_end <= self._written_size:
                self._apply(frame[1])
        if trace.log_end < self._written_size:
            if size >= self._written_size or not self._is_cut_off(trace.log_end, size):
                problem = f"the data at byte {trace.log_end} does not match its checksum"
                raise TraceError(trace.path, f"is damaged: {problem}")
            trace.missing_bytes = self._written_size - trace.log_end
        elif not trace.running:
            trace.torn_bytes = max(size - trace.log_end, 0)
        trace.log_end = min(trace.log_end, self._written_size)

    def _is_cut_off(self, start: int, size: int) -> bool:
        self._file.seek(start)
        head = self._file.read(format.FRAME.size)
        if len(head) < format.FRAME.size:
            return True
        return bool(start + len(head) + format.FRAME.unpack(head)[2] > size)

    def _apply(self, body: bytes) -> None:
        for kind, time, payload in format.records(body):
            if handler := self._handlers.get(kind):
                handler(time, payload)

    def _fact(self, time: int, payload: bytes) -> None:
        key, _, value = payload.partition(b"\0")
        self._trace.facts[format.text(key)] = format.text(value)

    def _name(self, time: int, payload: bytes) -> None:
        (number,) = format.NAME.unpack_from(payload)
        self._trace.names[number] = format.text(payload[format.NAME.size :])

    def _site(self, time: int, payload: bytes) -> None:
        fields = format.SITE.unpack_from(payload)
        self._sites[fields[0]] = fields[1:]

    def _message(self, time: int, payload: bytes) -> None:
        level, site = format.MESSAGE.unpack_from(payload)
        text = format.text(payload[format.MESSAGE.size :])
        self._trace.messages.append(model.Message(time, _word(model.LEVELS, level), site, text))

    def _breakdown(self, time: int, payload: bytes) -> None:
        (device,) = format.BREAKDOWN.unpack_from(payload)
        offset, parts = format.BREAKDOWN.size, []
        while offset < len(payload):
            size, basis, label_size, detail_size = format.PART.unpack_from(payload, offset)
            label_at = offset + format.PART.size
            detail_at = label_at + label_size
            offset = detail_at + detail_size
            label, detail = payload[label_at:detail_at], payload[detail_at:offset]
            parts.append(
                model.Part(format.text(label), size, _word(model.BASES, basis), format.text(detail))
            )
        self._trace.breakdowns.append(model.Breakdown(time, device, tuple(parts)))

    def _sample(self, time: int, payload: bytes) -> None:
        arrays = format.added(format.SAMPLE_ARRAYS, payload, format.SAMPLE.size)
        tiers = model.Tiers(*format.SAMPLE.unpack_from(payload), *arrays)
        self._trace.times_arrays = len(payload) > format.SAMPLE.size
        self._trace.samples.append(model.Sample(time, tiers))

    def _gpu_sample(self, time: int, payload: bytes) -> None:
        device, *fields = format.GPU_SAMPLE.unpack_from(payload)
        self._trace.samples[-1].gpus[device] = model.Gpu(*fields)

    def _use(self, time: int, payload: bytes) -> None:
        memory, *fields = format.USE.unpack_from(payload)
        self._trace.samples[-1].uses[memory] = model.Use(*fields)

    def _held(self, time: int, payload: bytes) -> None:
        rows = format.HELD.iter_unpack(payload)
        self._trace.samples[-1].held |= {_owner(packed): size for packed, size in rows}

    def _holder(self, time: int, payload: bytes) -> None:
        fields = format.HOLDER.unpack_from(payload)
        fields += format.added(format.HOLDER_SAMPLED, payload, format.HOLDER.size)
        self._trace.holders[model.Owner(*fields[:4])] = model.Holder(*fields[4:])

    def _fate(self, time: int, payload: bytes) -> None:
        pid, what, number = format.FATE.unpack_from(payload)
        if what < len(model.FATES):
            self._trace.fates.append(model.Fate(time, pid, model.FATES[what], number))

    def _progress(self, time: int, payload: bytes) -> None:
        trace = self._trace
        (
            trace.event_count,
            trace.dropped_events,
            trace.events_until_ns,
            trace.dropped_notes,
            trace.stalls,
            trace.longest_stall_ns,
            ended,
            trace.write_error,
        ) = format.PROGRESS.unpack_from(payload)[2:]
        trace.duration_ns, trace.ended = time, bool(ended)


@functools.lru_cache(maxsize=1 << 13)
def _owner(packed: bytes) -> model.Owner:
    return model.Owner(*format.OWNER.unpack(packed))


def _word(words: Sequence[str], number: int) -> str:
    """A value that a later release has added reads as the second, the cautious one."""
    return words[number] if number < len(words) else words[1]
