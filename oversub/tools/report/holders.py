"""Who held the memory: by source line, at the peak, at the end, and over time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from oversub.config.sizes import MIB
from oversub.tools.report.grid import Grid, Resampler, added
from oversub.tools.report.peaks import peak_of
from oversub.tools.report.places import Place, place_of, source_of, stack_of
from oversub.tools.report.tiers import Json
from oversub.tools.trace import Trace
from oversub.tools.trace.model import MEMORIES, Holder, Owner, Sample

_POOL = MEMORIES.index("pool")
_IN_RAM = ("pinned", "host")
_CHARTED = 7
_STACKS = 5
# Growth is judged on this many parts of the time since a line's first allocation, less the first
# part, in which a program sets itself up, and the last, in which it may be clearing up.
_PARTS = 8
_LEAST_GROWTH = 8 * MIB


@dataclass
class _Line:
    """The owners that one source line stands for, in each process."""

    owners: list[tuple["_History", Owner]] = field(default_factory=list)

    def totals(self) -> Holder:
        each = (history.holders[owner] for history, owner in self.owners)
        return Holder(*map(sum, zip(*each, strict=True)))


class _History:
    def __init__(self, trace: Trace, grid: Grid, is_merged: bool) -> None:
        self.trace = trace
        self.holders: dict[Owner, Holder] = {}  # With their figures for the peak of all processes.
        self._resampler = Resampler(grid, trace)
        self._samples: dict[Owner, list[Sample]] = defaultdict(list)  # Those in which it changed.
        for sample in trace.samples:
            for owner in sample.held:
                self._samples[owner].append(sample)
        # What was freed since the sample before must not meet what another process then took.
        times = [sample.time for sample in trace.samples] if is_merged else []
        self._freed_at = {now: before + 1 for before, now in pairwise(times) if now > before}

    def series(self, owners: Sequence[Owner]) -> list[int]:
        """Of their sum. Merging their changes first keeps thousands of owners quick."""
        steps: dict[int, int] = defaultdict(int)
        for owner in owners:
            before = 0
            for sample in self._samples[owner]:
                size = sample.held[owner]
                at = self._freed_at.get(sample.time, sample.time) if size < before else sample.time
                steps[at] += size - before
                before = size
        total = 0
        return self._resampler.at_step_ends(
            [(at, total := total + steps[at]) for at in sorted(steps)]
        )


def holders(traces: Sequence[Trace], grid: Grid, ram_peak: int, most_lines: int | None) -> Json:
    """For each kind of memory that was used."""
    histories = [_History(trace, grid, len(traces) > 1) for trace in traces]
    kinds = {}
    for memory, name in enumerate(MEMORIES):
        lines: dict[Place, _Line] = defaultdict(_Line)
        peak = peak_of(traces, memory)
        for history, its in zip(histories, peak.holders, strict=True):
            history.holders |= its
            for owner in its:
                lines[place_of(history.trace, owner.site)].owners.append((history, owner))
        if lines:
            kind = _of_kind(lines, grid, most_lines)
            kinds[name] = kind | {
                "peak_seconds": round((peak.time - grid.start) / 1e9, 6),
                "peak_is_exact": peak.is_exact,
                # Some RAM belongs to no line, and some arrays are in files or were never touched.
                "shares_of": max(kind["at_peak"]["bytes"], ram_peak if name in _IN_RAM else 0),
            }
    if "pool" in kinds:
        kinds["pool"] |= _caches(histories, grid)
    return kinds


def _series(owners: Sequence[tuple[_History, Owner]], grid: Grid) -> list[int]:
    by_process = defaultdict(list)
    for history, owner in owners:
        by_process[history].append(owner)
    return added((history.series(its) for history, its in by_process.items()), grid.steps)


def _of_kind(lines: dict[Place, _Line], grid: Grid, most_lines: int | None) -> Json:
    totals = {place: line.totals() for place, line in lines.items()}
    whole = _series([owner for line in lines.values() for owner in line.owners], grid)
    ranked = sorted(lines, key=lambda at: (-totals[at].bytes_at_peak, -totals[at].most, at))
    by_most = sorted(ranked, key=lambda place: -totals[place].most)
    by_end = sorted(ranked, key=lambda place: -totals[place].bytes)
    series = {
        place: _series(lines[place].owners, grid)
        for index, place in enumerate(by_most[:200])
        if index < _CHARTED or totals[place].most >= _LEAST_GROWTH
    }
    # Importing a framework can take most of a short run, and memory all the while.
    growth = {
        place: 0 if place.function == "<import>" else _growth(values, whole)
        for place, values in series.items()
    }
    charted = sorted(series, key=lambda place: (not growth[place], -totals[place].most))[:_CHARTED]
    shown = {*ranked[:most_lines], *by_end[:most_lines], *charted}
    rows = [
        _row(place, lines[place], totals[place])
        | {"growth": growth.get(place, 0), "over_time": series[place] if place in charted else None}
        for place in ranked
        if place in shown
    ]
    return {
        "lines": rows,
        "line_count": len(lines),
        "over_time": whole,
        **_figures(Holder(*map(sum, zip(*totals.values(), strict=True)))),
    }


def _row(place: Place, line: _Line, totals: Holder) -> Json:
    by_callers: dict[tuple[Place, ...], _Line] = defaultdict(_Line)
    for history, owner in line.owners:
        by_callers[tuple(stack_of(history.trace, owner.site)[1:])].owners.append((history, owner))
    stacks = [(callers, part.totals()) for callers, part in by_callers.items()]
    stacks.sort(key=lambda each: (-each[1].bytes_at_peak, -each[1].most))
    return {
        **place.as_json(),
        "source": source_of(line.owners[0][0].trace, place),
        "stacks": [
            {"callers": [each.as_json() for each in callers], **_figures(figures)}
            for callers, figures in stacks[:_STACKS]
        ],
        "devices": sorted({each.device for _, each in line.owners if each.device >= 0}),
        **_figures(totals),
    }


def _figures(totals: Holder) -> Json:
    return {
        "at_peak": {"bytes": totals.bytes_at_peak, "blocks": totals.blocks_at_peak},
        "at_end": {"bytes": totals.bytes, "blocks": totals.blocks},
        "allocated": {"bytes": totals.total_bytes, "blocks": totals.total_blocks},
        "sampled": totals.sampled_bytes > 0,
    }


def _growth(values: Sequence[int], whole: Sequence[int]) -> int:
    """How far a line's floor rose, if it rose all the time: temporaries come and go above it."""
    busy = [index for index, size in enumerate(whole) if size]
    first = next((index for index, size in enumerate(values) if size), None)
    if first is None or (span := busy[-1] + 1 - first) < max(2 * _PARTS, len(busy) // 5):
        return 0
    edges = [first + span * part // _PARTS for part in range(1, _PARTS)]
    floors = [min(values[begin:end]) for begin, end in pairwise(edges)]
    rise = floors[-1] - floors[0]
    steady = all(after > before for before, after in pairwise(floors))
    return rise if steady and rise >= max(_LEAST_GROWTH, max(whole) // 50) else 0


def _caches(histories: Sequence[_History], grid: Grid) -> Json:
    """What the pools held and no array used, in the processes whose pools' arrays were recorded."""
    seen = [each for each in histories if any(owner.pooled for owner in each.trace.holders)]
    owners = [(history, owner) for history in seen for owner in history.trace.holders]
    taken = [each for each in owners if each[1].memory == _POOL]
    handed_out = [each for each in owners if each[1].pooled]
    pairs = zip(_series(taken, grid), _series(handed_out, grid), strict=True)

    def at_end(chosen: Sequence[tuple[_History, Owner]]) -> int:
        return sum(history.trace.holders[owner].bytes for history, owner in chosen)

    return {
        "has_arrays": bool(seen),
        "cached_at_end": max(at_end(taken) - at_end(handed_out), 0),
        "cached_over_time": [max(pool - arrays, 0) for pool, arrays in pairs],
    }
