"""Puts samples that come at uneven times onto equal steps, so that processes can be added up."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from oversub.tools.trace import Trace

_SHORTEST_STEP_NS = 10_000_000


class Level(NamedTuple):
    """How much a process held, at the least and at the most, in the time up to each sample."""

    trace: Trace
    lows: Sequence[int]
    highs: Sequence[int]

    @classmethod
    def of_readings(cls, trace: Trace, highs: Sequence[int]) -> "Level":
        return cls(trace, list(map(min, [highs[0], *highs], highs)), highs)

    def stretches(self) -> Iterator[tuple[int, int, int, int]]:
        """Each sample's start and end by the wall clock, its low and its high."""
        start = self.trace.header.wall_clock_ns
        times = [start, *(start + sample.time for sample in self.trace.samples)]
        return zip(times, times[1:], self.lows, self.highs, strict=False)


def together(levels: Sequence[Level]) -> Iterator[tuple[int, int, int]]:
    """Stretches of the wall clock, each with a sum that the processes did reach in it.

    Their highs need not have come at once, so one's high is added only to the others' lows.
    """
    changes: dict[int, int] = defaultdict(int)
    for level in levels:
        for start, end, low, _ in level.stretches():
            changes[start] += low
            changes[end] -= low
    times = sorted(changes)
    floors = list(accumulate(changes[time] for time in times))
    yield from zip(times, times[1:], floors, strict=False)
    for level in levels:
        for start, end, low, high in level.stretches():
            if high > low and end > start:
                floor = min(floors[bisect_left(times, start) : bisect_left(times, end)])
                yield start, end, floor + high - low


@dataclass(frozen=True)
class Grid:
    """`start` and `end` are nanoseconds of the wall clock."""

    start: int
    end: int
    steps: int

    @classmethod
    def over(cls, traces: Sequence[Trace], most_steps: int) -> "Grid":
        start = min(trace.header.wall_clock_ns for trace in traces)
        end = max(trace.header.wall_clock_ns + max(trace.duration_ns, 1) for trace in traces)
        return cls(start, end, max(1, min(most_steps, (end - start) // _SHORTEST_STEP_NS)))

    @property
    def step_seconds(self) -> float:
        return (self.end - self.start) / self.steps / 1e9

    def seconds(self, trace: Trace, time: int) -> float:
        return round((trace.header.wall_clock_ns + time - self.start) / 1e9, 6)

    def edges(self, trace: Trace) -> list[int]:
        """Where the steps begin and end, in the trace's own time."""
        offset, span = self.start - trace.header.wall_clock_ns, self.end - self.start
        return [offset + span * index // self.steps for index in range(self.steps + 1)]

    def highest_sum(self, levels: Sequence[Level]) -> list[int]:
        """For each step, the most that the processes held at one time."""
        levels = [level for level in levels if any(level.highs)]
        if len(levels) == 1:
            return Resampler(self, levels[0].trace).highest(levels[0].highs)
        highest, span = [0] * self.steps, self.end - self.start
        for start, end, size in together(levels):
            first = (start - self.start) * self.steps // span
            last = (end - self.start - 1) * self.steps // span
            for step in range(first, min(last + 1, self.steps)):
                highest[step] = max(highest[step], size)
        return highest


class Resampler:
    """For one process. Each method takes a value for each sample, and gives one for each step."""

    def __init__(self, grid: Grid, trace: Trace) -> None:
        self._times = times = [sample.time for sample in trace.samples]
        self._edges = grid.edges(trace)
        # A sample speaks for the time since the one before.
        self._ranges = [
            (bisect_right(times, begin), bisect_left(times, end) + 1) if end > 0 else (0, 0)
            for begin, end in pairwise(self._edges)
        ]

    def highest(self, values: Sequence[int]) -> list[int]:
        return [max(values[first:last], default=0) for first, last in self._ranges]

    def increase(self, counter: Sequence[int]) -> list[int]:
        """Spread evenly between samples. A counter starts again if its context is destroyed."""
        totals, total = [], 0
        for before, now in pairwise([0, *counter]):
            totals.append(total := total + max(now - before, 0))
        at_edges = [self._between(totals, edge) for edge in self._edges]
        return [after - before for before, after in pairwise(at_edges)]

    def at_step_ends(self, changes: Sequence[tuple[int, int]]) -> list[int]:
        """The value at each step's end, from the times at which it changed, and to what."""
        times, end = [time for time, _ in changes], self._times[-1]
        return [
            changes[index - 1][1] if edge <= end and (index := bisect_right(times, edge)) else 0
            for edge in self._edges[1:]
        ]

    def _between(self, totals: Sequence[int], time: int) -> int:
        index = bisect_left(self._times, time)
        if time <= 0 or index == len(totals):
            return 0 if time <= 0 else totals[-1]
        then, before = (self._times[index - 1], totals[index - 1]) if index else (0, 0)
        return before + (totals[index] - before) * (time - then) // (self._times[index] - then)


def added(series: Iterable[Sequence[int]], steps: int) -> list[int]:
    return [sum(column) for column in zip([0] * steps, *series, strict=True)]


def greatest(series: Iterable[Sequence[int]], steps: int) -> list[int]:
    return [max(column) for column in zip([0] * steps, *series, strict=True)]
