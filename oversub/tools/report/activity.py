"""How busy each GPU and its links were, and what the program's calls waited for."""

import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from oversub.tools.report.gpu_work import gpus_with_calls, read_gpu_work
from oversub.tools.report.grid import Grid
from oversub.tools.report.tiers import Json, gpu_number
from oversub.tools.trace import Trace, TraceError
from oversub.tools.trace.format import Kind
from oversub.tools.trace.paging import CAUSES, Stall, move_of, stall_of
from oversub.tools.trace.spans import BusyTime, Span

RESOURCES = ("gpu", "to_device", "to_host", "disk", "remapping", "pinning")

_SHARED = {"to_spill": "disk", "from_spill": "disk"}
# For all processes and GPUs together, so that a report takes seconds.
_MOST_EVENTS = 1_000_000


@dataclass
class Activity:
    """Of one process on one GPU, in the trace's own time."""

    trace: Trace
    device: int
    cut_at: int | None
    """When the events that were read end, if the run went on."""
    busy: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    stalls: list[Stall] = field(default_factory=list)


def read_activities(traces: Sequence[Trace]) -> list[Activity]:
    readings = sum(len(gpus_with_calls(trace)) for trace in traces)
    return [each for trace in traces for each in _read(trace, _MOST_EVENTS // max(readings, 1))]


def _read(trace: Trace, most_events: int) -> list[Activity]:
    is_cut = trace.dropped_events or trace.write_error
    cut_at = trace.events_until_ns if is_cut else None
    found: dict[int, Activity] = {}

    def of(device: int) -> Activity:
        return found.get(device) or found.setdefault(device, Activity(trace, device, cut_at))

    for device in gpus_with_calls(trace):
        work = read_gpu_work(trace, device, most_events)
        cut_at = work.cut_at
        of(device).busy["gpu"] = BusyTime(zip(work.starts, work.ends, strict=True)).union
    try:
        for kind, time, payload in trace.events():
            if cut_at is not None and time > cut_at:
                break
            if kind == Kind.MOVED:
                move = move_of(time, payload)
                for resource, start, end in move.phases():
                    of(move.device).busy[_SHARED.get(resource, resource)].append((start, end))
            elif kind == Kind.STALLED:
                stall = stall_of(time, payload)
                of(stall.device).stalls.append(stall)
    except struct.error:
        raise TraceError(trace.path, "is damaged: an event is malformed") from None
    return [each for each in found.values() if each.stalls or any(each.busy.values())]


def activity(activities: Sequence[Activity], traces: Sequence[Trace], grid: Grid) -> list[Json]:
    """A row for each GPU that these traces used."""
    by_gpu = defaultdict(list)
    for each in activities:
        if any(each.trace is trace for trace in traces):
            by_gpu[gpu_number(each.trace, each.device, traces)].append(each)
    return [{"device": number} | _row(by_gpu[number], grid) for number in sorted(by_gpu)]


def _row(activities: Sequence[Activity], grid: Grid) -> Json:
    """Only up to where all processes' events were read. Times here count from the grid's start."""
    offsets = [(each, each.trace.header.wall_clock_ns - grid.start) for each in activities]
    cuts = [each.cut_at + offset for each, offset in offsets if each.cut_at is not None]
    length = grid.end - grid.start
    until = min(cuts, default=length)
    edges = [min(length * index // grid.steps, until) for index in range(grid.steps + 1)]

    busy = {
        resource: BusyTime(
            (start + offset, end + offset)
            for each, offset in offsets
            for start, end in each.busy.get(resource, ())
        )
        for resource in RESOURCES
    }
    stalls = [
        stall._replace(start=stall.start + offset, end=stall.end + offset)
        for each, offset in offsets
        for stall in each.stalls
    ]
    bounds = [(time.union[0][0], time.union[-1][1]) for time in busy.values() if time.union]
    bounds += [(stall.start, stall.end) for stall in stalls]
    busy_ns = {resource: _time_in_steps(time, edges) for resource, time in busy.items()}
    stalled_ns = _stalled_in_steps(stalls, edges)
    return {
        "start_seconds": max(min(start for start, _ in bounds), 0) / 1e9,
        "end_seconds": min(max(end for _, end in bounds), until) / 1e9,
        "cut_short": bool(cuts),
        "busy_seconds": {name: sum(steps) / 1e9 for name, steps in busy_ns.items()},
        "stalled_seconds": {name: sum(steps) / 1e9 for name, steps in stalled_ns.items()},
        "busy_ns": busy_ns,
        "stalled_ns": stalled_ns,
    }


def _time_in_steps(busy: BusyTime, edges: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(map(busy.until, edges))]


def _stalled_in_steps(stalls: Iterable[Stall], edges: Sequence[int]) -> dict[str, list[int]]:
    """The order of a stall's causes is not recorded, so each is spread over all of it."""
    steps = {cause: [0] * (len(edges) - 1) for cause in CAUSES}
    for start, end, _, _, causes in stalls:
        index = max(bisect_right(edges, start) - 1, 0)
        while index + 1 < len(edges) and edges[index] < end:
            overlap = min(end, edges[index + 1]) - max(start, edges[index])
            for cause, time in causes.items():
                steps[cause][index] += time * overlap // max(end - start, 1)
            index += 1
    return steps
