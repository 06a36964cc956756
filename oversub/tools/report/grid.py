"""Puts samples that come at uneven times onto equal steps, so that processes can be added up."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from oversub.tools.trace import Trace

_SHORTEST_STEP_NS = 10_000_000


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
            changes[index - 1][1] if begin < end and (index := bisect_right(times, edge)) else 0
            for begin, edge in pairwise(self._edges)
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
