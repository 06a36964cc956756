"""Turns two rounds of reports into jobs, rates and states. Reads nothing and changes nothing."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from oversub.config.sizes import MIB
from oversub.tools.top.pages import Budget, Report

# Reports come four times a second.
_SILENT_AFTER = 3.0
_RECENT = 2.0
_NO_CALL_AFTER = 5.0
_MOSTLY = 0.5
_BUSY_DISK = MIB

_WORDS = {
    "working": "working",
    "paging": "paging",
    "paused": "waiting for the disk",
    "waiting": "waiting for memory",
    "in_call": "in {call}",
    "no_gpu_call": "no GPU call",
    "idle": "idle",
    "stopped": "stopped",
    "locked": "pager locked",
    "silent": "no report",
    "failed": "GPU work has failed",
}


@dataclass(frozen=True)
class Rates:
    """Each second: bytes on the links, driver calls, and shares of the time."""

    to_device: float = 0
    to_host: float = 0
    disk_read: float = 0
    disk_written: float = 0
    calls: float = 0
    cpu: float = 0
    stalled: float = 0
    paused: float = 0


@dataclass(frozen=True)
class State:
    name: str
    seconds: float | None = None


@dataclass(frozen=True)
class Process:
    report: Report
    rates: Rates
    state: State

    @property
    def state_text(self) -> str:
        words = _WORDS[self.state.name].format(call=self.report.call)
        seconds = self.state.seconds
        return words if seconds is None else f"{words} for {format_duration(seconds)}"


@dataclass(frozen=True)
class Job:
    budget: Budget
    processes: list[Process]


def assess(before: Iterable[Report], reports: Iterable[Report], now: float) -> list[Job]:
    """Oldest first, so that rows stay where they are."""
    earlier = {report.page: report for report in before}
    groups: dict[str, list[Process]] = {}
    for report in sorted(reports, key=lambda report: report.started_at):
        rates = _rates(earlier.get(report.page), report)
        process = Process(report, rates, _state(report, rates, now))
        groups.setdefault(report.budget.id, []).append(process)
    return [
        Job(max((each.report for each in group), key=lambda report: report.at).budget, group)
        for group in groups.values()
    ]


def _rates(before: Report | None, after: Report) -> Rates:
    if before is None or after.at <= before.at:
        return Rates()
    seconds = after.at - before.at

    def rate(total: str) -> float:
        return max(float(getattr(after, total) - getattr(before, total)), 0) / seconds

    return Rates(
        to_device=rate("to_device"),
        to_host=rate("to_host"),
        # Linux counts host arrays too, but on some filesystems it counts nothing.
        disk_read=max(rate("disk_read"), rate("from_spill")),
        disk_written=max(rate("disk_written"), rate("to_spill")),
        calls=rate("calls"),
        cpu=rate("cpu"),
        stalled=min(rate("stalled") + rate("paused"), 1),
        paused=min(rate("paused"), 1),
    )


def _state(report: Report, rates: Rates, now: float) -> State:
    def age(instant: float | None) -> float | None:
        return None if instant is None else report.at - instant

    def is_recent(instant: float | None) -> bool:
        return instant is not None and report.at - instant < _RECENT

    silence = now - report.at
    if report.stopped:
        return State("stopped", silence if silence > _SILENT_AFTER else None)
    if silence > _SILENT_AFTER:
        return State("locked" if report.asking_pager else "silent", silence)
    if report.failed:
        return State("failed")
    if report.stalled_since is not None and not is_recent(report.stalled_since):
        return State("waiting", age(report.stalled_since))
    if rates.paused > _MOSTLY:
        return State("paused")
    uses_disk = report.spill > 0 and rates.disk_read + rates.disk_written > _BUSY_DISK
    if uses_disk or is_recent(report.moved_at):
        return State("paging")
    if report.in_call_since is not None and not is_recent(report.in_call_since):
        return State("in_call", age(report.in_call_since))
    # An observer does not see every kind of call.
    if not report.observing and (age(report.called_at) or 0) > _NO_CALL_AFTER:
        return State("no_gpu_call", age(report.called_at))
    if is_recent(report.called_at) or is_recent(report.busy_at):
        return State("working")
    return State("idle", age(max(report.busy_at or report.started_at, report.called_at or 0)))


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else f"{seconds // 3600:.0f} h"


def as_json(jobs: list[Job], problems: list[str]) -> dict[str, Any]:
    return {
        "version": 1,
        "jobs": [
            {**asdict(job.budget), "processes": list(map(_process_json, job.processes))}
            for job in jobs
        ],
        "problems": problems,
    }


def _process_json(process: Process) -> dict[str, Any]:
    report = process.report
    return {
        "pid": report.pid,
        "command": report.command,
        "running_seconds": round(report.at - report.started_at, 3),
        "state": process.state.name,
        "state_seconds": process.state.seconds and round(process.state.seconds, 3),
        "state_text": process.state_text,
        "gpus": [{"device": device, **asdict(tier)} for device, tier in report.gpus.items()],
        "host": report.host,
        "spill": report.spill,
        "rates": {name: round(value, 3) for name, value in asdict(process.rates).items()},
        "stalled_seconds": round(report.stalled + report.paused, 3),
    }
