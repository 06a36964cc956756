"""The content of a report: what `--json` prints, and what the page shows."""

import os
import shlex
from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from oversub.config.sizes import format_size
from oversub.tools.report import tiers
from oversub.tools.report.activity import Activity, activity, read_activities
from oversub.tools.report.endings import Endings
from oversub.tools.report.findings import findings
from oversub.tools.report.grid import Grid
from oversub.tools.report.holders import holders
from oversub.tools.report.phrases import counted, duration
from oversub.tools.report.places import place_of
from oversub.tools.report.tiers import Json
from oversub.tools.trace import Trace, TraceError
from oversub.tools.trace.model import MEMORIES, NO_DEVICE, Breakdown, Sample

VERSION = 1

_ON_GPUS = MEMORIES.index("gpu"), MEMORIES.index("pool")
_STEPS = 1000
_STEPS_OF_ALL_PROCESSES = 6000
_FEWEST_STEPS = 100


class ListLimits(NamedTuple):
    """How much of each list is kept. None is all of it."""

    lines: int | None = None
    messages: int | None = None
    views: int | None = None


EVERYTHING = ListLimits()
FOR_A_PAGE = ListLimits(lines=40, messages=100, views=32)


def build(
    traces: Sequence[Trace], unread: Sequence[TraceError] = (), most: ListLimits = EVERYTHING
) -> Json:
    """`job` is the view of all processes. If there are several, each has a view of its own too."""
    grid = Grid.over(traces, _STEPS)
    viewed = sorted(traces, key=_weight, reverse=True)[: most.views] if len(traces) > 1 else []
    steps = min(_STEPS, max(_STEPS_OF_ALL_PROCESSES // max(len(viewed), 1), _FEWEST_STEPS))
    activities, endings = read_activities(traces), Endings(traces)
    views = {
        trace.path: _view([trace], activities, endings, Grid.over([trace], steps), most)
        for trace in viewed
    }
    return {
        "version": VERSION,
        "gaps": [
            *(f"{error}. That process is left out." for error in unread),
            *gaps_of_run(traces),
        ],
        "job": _view(traces, activities, endings, grid, most),
        "processes": [
            _process(trace, endings, grid) | {"view": views.get(trace.path)} for trace in traces
        ],
    }


def _weight(trace: Trace) -> tuple[int, int]:
    last = trace.samples[-1]
    return sum(use.peak for use in last.uses.values()), last.tiers.host_peak


def _view(
    traces: Sequence[Trace],
    activities: Sequence[Activity],
    endings: Endings,
    grid: Grid,
    most: ListLimits,
) -> Json:
    timeline = tiers.timeline(traces, grid)
    totals = tiers.totals(traces, timeline)
    held = holders(traces, grid, totals["host"]["peak"], most.lines)
    totals["gpu_arrays"] = {"peak": held["gpu"]["at_peak"]["bytes"] if "gpu" in held else 0}
    messages = _messages(traces, grid)
    view = {
        "started": datetime.fromtimestamp(grid.start / 1e9, timezone.utc).isoformat(),
        "seconds": (grid.end - grid.start) / 1e9,
        "ending": endings.of(traces[0]).kind,
        "abrupt_ends": endings.abrupt(traces, grid),
        "totals": totals,
        "timeline": timeline,
        "activity": activity(activities, traces, grid),
        "holders": held,
        "breakdowns": _breakdowns(traces, grid),
        "messages": messages,
        "message_count": len(messages),
    }
    view["findings"] = findings(view, traces)
    if most.messages is not None and len(messages) > most.messages:
        view["messages"] = messages[: most.messages // 2] + messages[-most.messages // 2 :]
    return view


def command_of(trace: Trace) -> str:
    program, *arguments = trace.facts.get("command", "").removesuffix("\0").split("\0")
    return shlex.join([os.path.basename(program), *arguments]) if program else "unknown"


def _process(trace: Trace, endings: Endings, grid: Grid) -> Json:
    last, facts = trace.samples[-1], trace.facts
    return {
        "pid": trace.header.pid,
        "parent": trace.header.parent,
        "rank": facts.get("rank"),
        "host": facts.get("host", ""),
        "command": command_of(trace),
        "file": os.fsencode(trace.path).decode(errors="backslashreplace"),
        "start_seconds": grid.seconds(trace, 0),
        "seconds": trace.duration_ns / 1e9,
        "ending": endings.of(trace).kind,
        "gpu_peak": max(map(_most_on_gpus, trace.samples)),
        "host_peak": last.tiers.host_peak,
        "spill_peak": last.tiers.spill_peak,
        "stalled_seconds": last.tiers.stalled_ns / 1e9,
        "events": trace.event_count,
        "dropped_events": trace.dropped_events,
        "settings": {
            key.removeprefix("setting."): value
            for key, value in facts.items()
            if key.startswith("setting.")
        },
    }


def _most_on_gpus(sample: Sample) -> int:
    """The peaks of several GPUs need not have come at once."""
    gpus = sample.gpus.values()
    return max([sum(gpu.used for gpu in gpus), *(gpu.peak for gpu in gpus)])


def _messages(traces: Sequence[Trace], grid: Grid) -> list[Json]:
    """A message that repeats is given once, at its first time."""
    rows: dict[tuple[int, str, int, str], Json] = {}
    for trace in traces:
        # An error that is also printed arrives a second time, as an alert.
        errors = {each.text for each in trace.messages if each.level == "out_of_memory"}
        for message in trace.messages:
            if message.level == "alert" and message.text in errors:
                continue
            row = {
                "seconds": grid.seconds(trace, message.time),
                "pid": trace.header.pid,
                "level": message.level,
                "text": message.text,
                "place": place_of(trace, message.site).as_json() if message.site else None,
                "times": 0,
            }
            key = trace.header.pid, message.level, message.site, message.text
            rows.setdefault(key, row)["times"] += 1
            rows[key]["last_seconds"] = row["seconds"]
    return sorted(rows.values(), key=lambda row: row["seconds"])


def _breakdowns(traces: Sequence[Trace], grid: Grid) -> list[Json]:
    """Each covers the whole GPU, so they cannot be added: a device gets its largest user's.

    The host's cover the whole budget, so several processes get the fullest that any of them took.
    """
    taken_on: dict[int, tuple[Trace, list[Breakdown]]] = {}
    for trace in sorted(traces, key=_weight):
        for device in {each.device for each in trace.breakdowns}:
            taken = [each for each in trace.breakdowns if each.device == device]
            taken_on[tiers.gpu_number(trace, device, traces)] = trace, taken
    rows = []
    for device in sorted(taken_on, key=lambda device: (device == NO_DEVICE, device)):
        trace, taken = taken_on[device]
        fullest, seen_by = _near_the_peak(taken, trace), trace
        if device == NO_DEVICE and len(traces) > 1:
            all_taken = ((each, its) for its in traces for each in its.breakdowns)
            of_host = (pair for pair in all_taken if pair[0].device == NO_DEVICE)
            fullest, seen_by = max(of_host, key=lambda pair: _used(pair[0]))
        rows.append(
            {
                "device": None if device == NO_DEVICE else device,
                "pid": trace.header.pid,
                "near_peak": _breakdown(fullest, seen_by, grid),
                "last": _breakdown(taken[-1], trace, grid),
            }
        )
    return rows


def _near_the_peak(taken: Sequence[Breakdown], trace: Trace) -> Breakdown:
    """By this process's own use, since the totals count other processes too."""
    times = [sample.time for sample in trace.samples]

    def own_use(breakdown: Breakdown) -> tuple[int, int]:
        sample = trace.samples[min(bisect_left(times, breakdown.time), len(times) - 1)]
        on_gpus = sum(use.low for memory, use in sample.uses.items() if memory in _ON_GPUS)
        return sample.tiers.host if breakdown.device == NO_DEVICE else on_gpus, _used(breakdown)

    return max(taken, key=own_use)


def _used(breakdown: Breakdown) -> int:
    return sum(part.size for part in breakdown.parts if part.basis != "total")


def _breakdown(breakdown: Breakdown, trace: Trace, grid: Grid) -> Json:
    total = next((part for part in breakdown.parts if part.basis == "total"), None)
    untitled = "Host" if breakdown.device == NO_DEVICE else f"GPU {breakdown.device}"
    return {
        "seconds": grid.seconds(trace, breakdown.time),
        "pid": trace.header.pid,
        "title": total.label if total else untitled,
        "used": total.size if total else _used(breakdown),
        "source": total.detail if total else "",
        "parts": [part._asdict() for part in breakdown.parts if part.basis != "total"],
    }


def gaps_of_run(traces: Sequence[Trace]) -> list[str]:
    """What the traces lack, in words."""
    return [
        f"Process {trace.header.pid}: {gap}" if len(traces) > 1 else gap[0].upper() + gap[1:]
        for trace in traces
        for gap in _gaps(trace)
    ]


def _gaps(trace: Trace) -> list[str]:
    gaps = []
    until = duration(trace.events_until_ns / 1e9)
    if trace.missing_bytes:
        whole_until = trace.samples[-2].time if len(trace.samples) > 1 else 0
        gaps.append(
            f"the file has been cut short by {format_size(trace.missing_bytes)}. The totals are "
            f"complete, but events, names and the timeline after {duration(whole_until / 1e9)} "
            "are missing."
        )
    if trace.torn_bytes:
        gaps.append(
            f"the file ends in a torn write of {format_size(trace.torn_bytes)}, which was skipped."
        )
    if trace.write_error:
        gaps.append(
            f"writing the trace failed after {until} ({os.strerror(trace.write_error)}). The "
            "totals are complete, but later events, names and the timeline are missing."
        )
    elif trace.dropped_events:
        gaps.append(
            f"the trace reached its limit of {format_size(trace.header.limit)} (trace_limit), so "
            f"{counted(trace.dropped_events, 'single event')} after {until} went unrecorded. That "
            "affects the busy shares, --perfetto and oversub tune; the timeline, totals and "
            "holders cover the whole run."
        )
    if trace.dropped_notes:
        gaps.append(
            "there was no room for some names or messages (trace_limit), so some holders may "
            "show as unknown. The latest messages are kept."
        )
    return gaps
