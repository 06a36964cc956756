"""What each owner held when one kind of memory was fullest, in all processes together."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from oversub.tools.report.grid import Level, together
from oversub.tools.trace import Trace
from oversub.tools.trace.model import Holder, Owner, Use

_UNUSED = Use(0, 0, 0, 0)


class Peak(NamedTuple):
    time: int
    """Of the wall clock."""
    holders: list[dict[Owner, Holder]]
    """Each trace's of that kind, with their figures for this peak."""
    is_exact: bool


def level_of(trace: Trace, memory: int) -> Level:
    uses = [sample.uses.get(memory, _UNUSED) for sample in trace.samples]
    return Level(trace, [use.low for use in uses], [use.high for use in uses])


def peak_of(traces: Sequence[Trace], memory: int) -> Peak:
    """A process knows its own peak exactly. Of the others, only what they surely held counts."""
    users = [_User(trace, memory) for trace in traces]
    active = [user for user in users if user.peak]

    def beside(user: _User) -> int:
        return sum(each.least_at(user.peak_time) for each in active if each is not user)

    moments: list[tuple[int, int, _User | None]] = [
        (user.peak + beside(user), user.peak_time, user) for user in active or users
    ]
    if len(active) > 1:
        floors = [user.level._replace(highs=user.level.lows) for user in active]
        moments += [(size, end, None) for _, end, size in together(floors)]
    _, time, exact = max(moments, key=lambda moment: moment[0])
    is_exact = all(user is exact or not user.least_at(time) for user in active)
    return Peak(
        time, [user.holders if user is exact else user.at(time) for user in users], is_exact
    )


class _User:
    """One process's use of one kind of memory. Times are the wall clock's."""

    def __init__(self, trace: Trace, memory: int) -> None:
        start, last = trace.header.wall_clock_ns, trace.samples[-1].uses.get(memory, _UNUSED)
        self.peak, self.peak_time = last.peak, start + last.peak_time
        self.level = level_of(trace, memory)
        self.holders = {key: each for key, each in trace.holders.items() if key.memory == memory}
        self._samples = trace.samples
        self._start, self._times = start, [start + sample.time for sample in trace.samples]

    def least_at(self, time: int) -> int:
        is_alive = self._start < time <= self._times[-1]
        return self.level.lows[bisect_left(self._times, time)] if is_alive else 0

    def at(self, time: int) -> dict[Owner, Holder]:
        """Each owner gets what it held at the samples on both sides, as far as the total allows."""
        room, index = self.least_at(time), bisect_left(self._times, time)
        held: dict[Owner, int] = {}
        if room:
            for sample in self._samples[:index]:
                held |= sample.held
            after = self._samples[index].held
            held = {owner: min(size, after.get(owner, size)) for owner, size in held.items()}
        holders = {}
        # What came and went between the samples is most likely an owner that allocates often.
        for owner, holder in sorted(self.holders.items(), key=lambda each: each[1].total_blocks):
            size = min(held.get(owner, 0), room)
            room -= size
            blocks = _blocks_in(size, holder)
            holders[owner] = holder._replace(bytes_at_peak=size, blocks_at_peak=blocks)
        return holders


def _blocks_in(size: int, holder: Holder) -> int:
    """Samples count no blocks, so this goes by their usual size."""
    whole, blocks = holder.bytes_at_peak, holder.blocks_at_peak
    if not whole:
        whole, blocks = holder.total_bytes, holder.total_blocks
    return max(round(size * blocks / max(whole, 1)), 1) if size else 0
