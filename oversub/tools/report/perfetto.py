"""Every event of a run in Chrome's trace event format, which ui.perfetto.dev opens."""

import json
import struct
from collections.abc import Iterator, Sequence
from functools import cache

from oversub.tools.report.document import command_of
from oversub.tools.report.places import place_of
from oversub.tools.trace import Trace, TraceError, format
from oversub.tools.trace.format import Kind
from oversub.tools.trace.model import MEMORIES, Sample

VERSION = 1
# Older releases of Perfetto stop at a key that they do not know, so ours come last.
OPENING = '{"traceEvents":[\n{"ph": "M", "name": "process_name"'

_ROUTE_NAMES = ("RAM to GPU", "GPU to RAM", "RAM to disk", "disk to RAM")


def export(traces: Sequence[Trace]) -> Iterator[str]:
    """In pieces, since it may be larger than memory."""
    yield '{"traceEvents":[\n'
    start = min(trace.header.wall_clock_ns for trace in traces)
    pids: set[int] = set()
    separator = ""
    for trace in traces:
        # A process that calls exec writes a second trace, and ids are reused.
        pid = trace.header.pid
        while pid in pids:
            pid += 1 << 22
        pids.add(pid)
        try:
            for event in _Process(trace, pid, trace.header.wall_clock_ns - start).events():
                yield separator + event
                separator = ",\n"
        except struct.error:
            raise TraceError(trace.path, "is damaged: an event is malformed") from None
    yield f'\n],"otherData":{{"oversub_version":{VERSION}}}}}\n'


class _Process:
    """Events are formatted by hand, which is several times quicker than `json.dumps`."""

    def __init__(self, trace: Trace, pid: int, offset: int) -> None:
        self._trace, self._pid, self._offset = trace, pid, offset
        self._lanes: dict[str, list[list[int]]] = {}  # For each title: a lane's id, and its end.
        self._lane_count = 0
        self._live: dict[tuple[int, int], str] = {}
        self._block_count = 0
        self._name_of = cache(self._name_block)

    def events(self) -> Iterator[str]:
        trace = self._trace
        yield self._event("M", "process_name", 0, {"name": command_of(trace)[:200]})
        yield from self._counters()
        for message in trace.messages:
            yield self._event("i", message.level, message.time, {"text": message.text}, s="p")
        for kind, time, payload in trace.events(range(Kind.ALLOCATED, Kind.STALLED + 1)):
            if kind <= Kind.FREED:
                yield from self._block(kind, time, payload)
            elif kind == Kind.MOVED:
                span, address, size, device, route, copied = format.MOVE.unpack_from(payload)
                if route < len(_ROUTE_NAMES):
                    name = _ROUTE_NAMES[route] if copied else "clean: no copy"
                    details = f'"bytes":{size},"address":"{address:#x}","gpu":{device}'
                    yield from self._slice(_ROUTE_NAMES[route], name, time, span, details)
            else:
                span, operands, device = format.STALL.unpack_from(payload)
                details = f'"operand_bytes":{operands},"gpu":{device}'
                yield from self._slice("stalls", "waiting for memory", time, span, details)
        for identity in self._live.values():
            yield self._end(identity, trace.events_until_ns, ',"args":{"never_freed":true}')

    def _micros(self, time: int) -> str:
        return f"{(time + self._offset) / 1000:.3f}"

    def _event(self, phase: str, name: str, time: int, args: object, **more: object) -> str:
        place = {"pid": self._pid, "tid": self._pid, "ts": float(self._micros(time))}
        return json.dumps({"ph": phase, "name": name, **place, "args": args, **more})

    def _counters(self) -> Iterator[str]:
        latest: dict[str, int] = {}
        for sample in self._trace.samples:
            for name, value in _gauges(sample).items():
                if latest.get(name) != value:
                    yield self._event("C", name, sample.time, {"bytes": value})
                latest[name] = value

    def _name_block(self, site: int, memory: int) -> str:
        kind = MEMORIES[memory] if memory < len(MEMORIES) else "other"
        return json.dumps(f"{kind}: {place_of(self._trace, site).label}")

    def _block(self, kind: int, time: int, payload: bytes) -> Iterator[str]:
        site, memory, _, device, address, size = format.BLOCK.unpack_from(payload)
        if earlier := self._live.pop((memory, address), None):
            yield self._end(earlier, time)
        if kind == Kind.ALLOCATED:
            self._block_count += 1
            identity = self._live[memory, address] = (
                f'"cat":"memory","name":{self._name_of(site, memory)},"pid":{self._pid},'
                f'"tid":{self._pid},"id2":{{"local":"{self._block_count:#x}"}}'
            )
            details = f'"bytes":{size},"address":"{address:#x}","gpu":{device}'
            yield f'{{"ph":"b",{identity},"ts":{self._micros(time)},"args":{{{details}}}}}'

    def _end(self, identity: str, time: int, more: str = "") -> str:
        return f'{{"ph":"e",{identity},"ts":{self._micros(time)}{more}}}'

    def _slice(self, title: str, name: str, end: int, span: int, details: str) -> Iterator[str]:
        """Slices of one thread must not overlap, so concurrent ones take further lanes."""
        lanes = self._lanes.setdefault(title, [])
        lane = next((each for each in lanes if each[1] <= end - span), None)
        if lane is None:
            self._lane_count += 1
            # Apart from every process's id, which Perfetto takes for its main thread's.
            lanes.append(lane := [(1 << 30) + self._lane_count, 0])
            label = {"name": f"{title} {len(lanes)}"}
            yield self._event("M", "thread_name", 0, label, tid=lane[0])
        lane[1] = end
        yield (
            f'{{"ph":"X","name":"{name}","pid":{self._pid},"tid":{lane[0]},'
            f'"ts":{self._micros(end - span)},"dur":{span / 1000:.3f},"args":{{{details}}}}}'
        )


def _gauges(sample: Sample) -> dict[str, int]:
    tiers = sample.tiers
    gauges = {"RAM": tiers.host, "swap": tiers.swap, "spill": tiers.spill}
    gauges |= {f"GPU {device}": gpu.used for device, gpu in sample.gpus.items()}
    known = (each for each in sample.uses.items() if each[0] < len(MEMORIES))
    return gauges | {f"live {MEMORIES[memory]}": use.high for memory, use in known}
