"""How each process ended. One that did not close its trace is judged by what the others saw."""

import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oversub.tools.report.grid import Grid
from oversub.tools.report.tiers import Json
from oversub.tools.trace import Trace
from oversub.tools.trace.model import Fate

# A live process writes its state far more often, so a signal this much later found it dead.
_SILENCE_NS = 1_000_000_000
_VIOLENT = {
    *(signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS),
    *(signal.SIGABRT, signal.SIGILL, signal.SIGFPE),
}


class Ending(NamedTuple):
    kind: str
    """exited, running, terminated (by another process of the job) or cut_off."""
    cause: str = ""
    """For the last, a sentence."""


class _Seen(NamedTuple):
    time: int
    """Of the wall clock."""
    witness: int
    fate: Fate


class Endings:
    def __init__(self, run: Sequence[Trace]) -> None:
        self._starts: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._seen: dict[tuple[str, int], list[_Seen]] = defaultdict(list)
        for trace in run:
            start, pid = trace.header.wall_clock_ns, trace.header.pid
            self._starts[_key(trace, pid)].append(start)
            for fate in trace.fates:
                self._seen[_key(trace, fate.pid)].append(_Seen(start + fate.time, pid, fate))

    def of(self, trace: Trace) -> Ending:
        if trace.ended or trace.running:
            return Ending("exited" if trace.ended else "running")
        start, pid = trace.header.wall_clock_ns, trace.header.pid
        seen = sorted(each for each in self._seen[_key(trace, pid)] if each.time >= start)
        reaped = next((each for each in seen if each.fate.what != "signalled"), None)
        later = [time for time in self._starts[_key(trace, pid)] if time > start]
        if later and (not reaped or min(later) < reaped.time):
            return Ending("exited")  # By exec, and the next trace tells the rest.
        until = reaped.time if reaped else start + trace.duration_ns + _SILENCE_NS
        senders = {
            each.fate.number: each.witness
            for each in seen
            if each.fate.what == "signalled" and each.witness != pid and each.time <= until
        }
        return _judged(reaped.fate if reaped else None, senders)

    def abrupt(self, traces: Sequence[Trace], grid: Grid) -> list[Json]:
        """Of these processes, and of their children that have no trace. The earliest first."""
        rows = [row for trace in traces for row in self._abrupt(trace, grid)]
        return sorted(rows, key=lambda row: row["seconds"])

    def _abrupt(self, trace: Trace, grid: Grid) -> Iterator[Json]:
        if (ending := self.of(trace)).kind == "cut_off":
            seconds = grid.seconds(trace, trace.duration_ns)
            yield {"pid": trace.header.pid, "seconds": seconds, "cause": ending.cause}
        for fate in trace.fates:
            key = _key(trace, fate.pid)
            if fate.what != "killed" or fate.number not in _VIOLENT or self._starts[key]:
                continue
            # Programs kill their helpers, as `subprocess` does at a timeout.
            sent = [each.fate.number for each in self._seen[key] if each.fate.what == "signalled"]
            if fate.number not in sent:
                seconds = grid.seconds(trace, fate.time)
                yield {"pid": fate.pid, "seconds": seconds, "cause": _judged(fate, {}).cause}


def _key(trace: Trace, pid: int) -> tuple[str, int]:
    return trace.facts.get("host", ""), pid


def _judged(status: Fate | None, senders: dict[int, int]) -> Ending:
    """`senders` has, for each signal that the job sent to the process, who did."""
    what, number = (status.what, status.number) if status else (None, 0)
    if what == "exited" and number == 0:
        return Ending("exited")
    by_sigterm = (None, 0), ("killed", signal.SIGTERM), ("exited", 128 + signal.SIGTERM)
    if signal.SIGTERM in senders and (what, number) in by_sigterm:
        return Ending("terminated")
    if what == "exited":
        return Ending("cut_off", f"It exited with status {number}, without cleaning up.")
    if what == "killed":
        sender = f" from process {senders[number]}" if number in senders else ""
        return Ending("cut_off", f"It was killed by {_signal_name(number)}{sender}.")
    return Ending("cut_off", "It was killed or crashed, or left by _exit or exec.")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
