"""The time that some spans cover, which may overlap."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

Span = tuple[int, int]


class BusyTime:
    def __init__(self, spans: Iterable[Span]) -> None:
        self.union: list[Span] = []
        for start, end in sorted(spans):
            if self.union and start <= self.union[-1][1]:
                self.union[-1] = self.union[-1][0], max(end, self.union[-1][1])
            elif start < end:
                self.union.append((start, end))
        self._starts = [start for start, _ in self.union]
        self._totals = list(accumulate(end - start for start, end in self.union))

    def until(self, time: int) -> int:
        last = bisect_right(self._starts, time) - 1
        return self._totals[last] - max(self.union[last][1] - time, 0) if last >= 0 else 0
