"""What other host budgets would do for a run that used no GPU.

Each sample of a trace has the time that went to host arrays, and the budget that would have held
everything just then. Random reads miss in proportion to what is not in RAM, and so do loops, since
the part that is stays there. So the waiting falls in a line from the one budget to the other.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oversub.config.sizes import MIB
from oversub.errors import SettingError
from oversub.tools.trace import Trace, TraceError
from oversub.tools.tune.findings import about_the_ending

# Processes that wait within one such stretch are taken to wait side by side.
_STRETCH_NS = 250_000_000
_SHARES_OF_SHORTFALL = (0, 1 / 4, 1 / 2, 3 / 4, 1)


class HostPrediction(NamedTuple):
    host_budget: int
    seconds: float
    stalled_seconds: float
    read: float


@dataclass(frozen=True)
class HostAdvice:
    trace: Trace
    start: int
    tolerance: float
    traced_budget: int
    budget_to_hold_all: int
    roomy: HostPrediction
    by_host_budget: dict[int, HostPrediction | None]
    """None below the traced budget, unless everything would still be in RAM."""
    recommended: HostPrediction | None
    notes: list[str]

    def slowdown(self, prediction: HostPrediction) -> float:
        return prediction.seconds / max(self.roomy.seconds, 1e-9)


class _Step(NamedTuple):
    """From one sample of a process to its next."""

    stretch: int
    pid: int
    limit: int
    needed: int
    stalled: int
    read: int

    def share_left(self, budget: int) -> float:
        if budget >= self.needed:
            return float(self.needed <= self.limit and budget <= self.limit)
        return min((self.needed - budget) / max(self.needed - self.limit, 1), 1)


def advise_on_host(
    traces: list[Trace], budgets: Sequence[int], skip: float, tolerance: float
) -> HostAdvice:
    first, start = traces[0], int(skip * 1e9)
    samples = [sample.tiers for trace in traces for sample in trace.samples]
    needed = max((each.budget_to_hold_all for each in samples), default=0)
    if not needed:
        raise TraceError(
            first.path,
            "has no GPU work and no record of host arrays, so there is nothing to tune; trace the "
            "program again, without --observe",
        )
    if start >= first.duration_ns:
        raise SettingError(
            f"--skip {skip:g} leaves nothing: the run ends at {first.duration_ns / 1e9:.3g} s"
        )
    traced = max(each.host_limit for each in samples)
    steps = [step for trace in traces for step in _steps(trace, first, start)]
    working = (first.duration_ns - start) / 1e9 - _stalled_seconds(steps, traced)

    def predict(budget: int) -> HostPrediction:
        stalled = _stalled_seconds(steps, budget)
        read = sum(step.read * step.share_left(budget) for step in steps)
        return HostPrediction(budget, max(working, 0) + stalled, stalled, read)

    least = min(traced, needed)
    tried = sorted(set(budgets or _budgets_between(least, needed)), reverse=True)
    table = {budget: predict(budget) if budget >= least else None for budget in tried}
    known = [each for each in table.values() if each]
    good = [each for each in known if each.seconds <= (1 + tolerance) * known[0].seconds]
    return HostAdvice(
        trace=first,
        start=start,
        tolerance=tolerance,
        traced_budget=traced,
        budget_to_hold_all=needed,
        roomy=predict(max(needed, traced + 1)),
        by_host_budget=table,
        recommended=good[-1] if good else None,
        notes=list(_notes(traces)),
    )


def _steps(trace: Trace, first: Trace, start: int) -> Iterator[_Step]:
    offset = trace.header.wall_clock_ns - first.header.wall_clock_ns
    before = None
    for sample in trace.samples:
        now, time = sample.tiers, sample.time + offset
        stalled = now.arrays_stalled_ns - (before.arrays_stalled_ns if before else 0)
        read = now.arrays_read - (before.arrays_read if before else 0)
        needed = max(now.budget_to_hold_all, before.budget_to_hold_all if before else 0)
        if time > start and (stalled or read):
            yield _Step(
                time // _STRETCH_NS, trace.header.pid, now.host_limit, needed, stalled, read
            )
        before = now


def _stalled_seconds(steps: list[_Step], budget: int) -> float:
    stretches: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for step in steps:
        stretches[step.stretch][step.pid] += step.stalled * step.share_left(budget)
    return sum(max(processes.values()) for processes in stretches.values()) / 1e9


def _budgets_between(least: int, most: int) -> Iterator[int]:
    for share in _SHARES_OF_SHORTFALL:
        size = round(least + share * (most - least))
        unit = max(1 << max(size.bit_length() - 6, 0), MIB) if 0 < share < 1 else MIB
        yield min(-(-size // unit) * unit, -(-most // MIB) * MIB)


def _notes(traces: list[Trace]) -> Iterator[str]:
    yield from about_the_ending(traces[0])
    if any(message.level == "out_of_memory" for trace in traces for message in trace.messages):
        yield "The program ran out of memory. What it was refused is not counted."
