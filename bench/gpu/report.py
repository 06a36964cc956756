"""What was measured and how it is judged, and the JSON that holds it."""

from __future__ import annotations

import json
import math
import re
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from links import Links
from runs import Record
from workloads import (
    DEFAULT,
    FLOOR,
    GIB,
    NO_CLIFF,
    PEER,
    PLAIN,
    SECONDS,
    SETTLING_TARGET,
    WORKLOADS,
    Workload,
)

FORMAT_VERSION = 3
BUDGET_SLACK = 1.02  # the outside view also holds page tables and the rest of the machine
SPEEDUP_TARGET = 5  # of a tool under oversub, over its own spilling
SETTLED = 1.1  # times the steady step
KINDS = ("results", "comparisons", "overheads", "peers")
NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")


def same_print(expected: str, actual: str, tolerance: float) -> bool:
    """Whether words and integers are equal, and fractions close."""
    left, right = NUMBER.split(expected), NUMBER.split(actual)
    if left[::2] != right[::2] or re.search(r"\b(nan|inf)\b", expected):
        return False
    return all(
        a == b or ("." in a and math.isclose(float(a), float(b), rel_tol=tolerance))
        for a, b in zip(left[1::2], right[1::2], strict=True)
    )


def wrong_results(expected: Record, actual: Record, tolerance: float) -> list[str]:
    """The first print that differs, as a problem."""
    return [
        f"wrong result: {b!r}, where {a!r} was expected"
        for a, b in zip(expected.prints, actual.prints, strict=False)
        if not same_print(a, b, tolerance)
    ][:1]


def broken_budgets(workload: Workload, device_peak: int | None, host_peak: int | None) -> list[str]:
    return [
        f"over the {tier} budget: {peak / GIB:.2f} GiB"
        for tier, peak, budget in (
            ("device", device_peak, workload.device_budget),
            ("host", host_peak, workload.host_budget),
        )
        if peak is not None and peak > budget * BUDGET_SLACK
    ]


@dataclass
class Result:
    """A workload plain and under oversub. A missed target is not among its `problems`."""

    workload: Workload
    plain: Record = field(default_factory=Record)
    paged: Record = field(default_factory=Record)
    device_peak: int | None = None
    host_peak: int | None = None
    seconds: float | None = None
    plain_seconds: float | None = None
    floor: float | None = None
    floor_set_by: str | None = None
    ratio: float | None = None  # to what the workload is held against
    ratio_error: float | None = None  # 95% confidence, for runs that took turns
    problems: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def group(self) -> str:
        return self.workload.group

    @property
    def missed(self) -> bool:
        target = self.workload.target
        return self.ratio is not None and target is not None and self.ratio > target

    @property
    def settling_step(self) -> int | None:
        """The first within 10% of the steady time, counting from 1, for a loop that pages."""
        workload = self.workload
        if self.seconds is None or workload.fits or workload.start_to_exit or workload.uneven:
            return None
        steps = enumerate(self.paged.seconds, 1)
        return next(number for number, seconds in steps if seconds <= SETTLED * self.seconds)

    @property
    def settles_late(self) -> bool:
        return self.workload.target is not None and (self.settling_step or 0) > SETTLING_TARGET

    def judge(self, links: Links | None) -> None:
        self._judge_time(links)
        workload = self.workload
        self.problems += wrong_results(self.plain, self.paged, workload.tolerance)
        self.problems += broken_budgets(workload, self.device_peak, self.host_peak)

    def _judge_time(self, links: Links | None) -> None:
        workload = self.workload
        steady = slice(workload.warmup, workload.warmup + workload.steps)
        plain, paged = self.plain.seconds[steady], self.paged.seconds[steady]
        if workload.start_to_exit:
            plain, paged = (
                [record.wall_seconds] if len(record.prints) == workload.prints else []
                for record in (self.plain, self.paged)
            )
        typical = statistics.mean if workload.uneven else statistics.median
        self.seconds = typical(paged) if paged else None
        self.plain_seconds = typical(plain) if plain else None
        if self.seconds is None or self.plain_seconds is None:
            return
        if workload.fits:
            # Neighbouring steps met the same machine, so their ratio cancels its drift.
            ratios = [b / a for a, b in zip(plain, paged, strict=False)]
            self.floor, self.floor_set_by = self.plain_seconds, "plain"
            self.ratio = statistics.median(ratios)
            if len(ratios) > 1:
                low, _, high = statistics.quantiles(ratios)
                self.ratio_error = 1.57 * (high - low) / math.sqrt(len(ratios))
        elif links:
            self.floor, self.floor_set_by = workload.floor(self.plain_seconds, links)
            if workload.against in (FLOOR, PLAIN):
                self.ratio = self.seconds / self.floor
            elif workload.against == SECONDS:
                self.ratio = self.seconds
        else:
            self.problems.append("no floor: the links were not measured")

    def judge_against_rival(self, report: Report) -> None:
        """Where that is a peer or another workload. Only a sound run in this report will do."""
        workload = self.workload
        rivals = [other for other in report.results if other.name == workload.against]
        for peer in report.peers_of(self.name) if workload.checks_peers else []:
            peer.problems += wrong_results(self.plain, peer.record, workload.tolerance)
        if workload.against == PEER:
            rivals = report.peers_of(self.name)
        if (rival := fastest(rivals)) and self.seconds:
            self.ratio = self.seconds / rival.seconds

    def traffic(self) -> str:
        """What oversub counted in the median steady step, beside what had to cross."""
        workload, stats = self.workload, self.paged.stats
        last = min(len(stats), workload.warmup + workload.steps)
        steps = [(stats[i - 1] if i else None, stats[i]) for i in range(workload.warmup, last)]
        if workload.start_to_exit and stats:
            steps = [(None, stats[-1])]
        if not steps:
            return "no steady step"
        parts = []
        for link, least in workload.crossing().items():
            moved = statistics.median(
                b["moved"][link] - (a["moved"][link] if a else 0) for a, b in steps
            )
            if moved or least:
                parts.append(f"{link} {moved / GIB:.2f} ({least / GIB:.2f})")
        stalled = statistics.median(
            b["stalled_seconds"] - (a["stalled_seconds"] if a else 0) for a, b in steps
        )
        parts.append(f"stalled {stalled * 1e3:.0f} ms")
        host_limit = min(entry["host"]["limit"] for entry in stats)
        if host_limit < workload.host_budget:
            parts.append(f"host limit only {host_limit / GIB:.2f} GiB")
        return ", ".join(parts)


@dataclass
class Comparison:
    """A workload under `--profile static` and under the default."""

    workload: Workload
    static: Record = field(default_factory=Record)
    paged: Record = field(default_factory=Record)
    problems: list[str] = field(default_factory=list)
    group: str = DEFAULT

    @property
    def name(self) -> str:
        return self.workload.name

    def seconds(self, record: Record) -> float | None:
        """Of all the steps after warm-up, since a median would hide a slow change of phase."""
        steps = record.seconds[self.workload.warmup :][: self.workload.steps]
        return sum(steps) if len(steps) == self.workload.steps else None

    @property
    def ratio(self) -> float | None:
        static, paged = self.seconds(self.static), self.seconds(self.paged)
        return paged / static if static and paged else None

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.ratio > self.workload.target


@dataclass
class Overhead:
    name: str
    target: float
    unit: str
    value: float | None = None
    basis: str = ""  # the figures that the value came from
    problems: list[str] = field(default_factory=list)
    group: str = DEFAULT

    @property
    def missed(self) -> bool:
        return self.value is not None and self.value > self.target


@dataclass
class PeerResult:
    """Another tool's run of a workload. It has a target only if it runs under oversub."""

    name: str
    tool: str
    workload: str
    note: str = ""
    installed: bool = True
    record: Record = field(default_factory=Record)
    seconds: float | None = None  # for a whole step of the workload
    device_peak: int | None = None  # with the context
    host_peak: int | None = None
    problems: list[str] = field(default_factory=list)
    speedup: float | None = None  # over the same tool without oversub, in the same run
    group: str = DEFAULT

    @property
    def missed(self) -> bool:
        return self.speedup is not None and self.speedup < SPEEDUP_TARGET

    def judge(self, workload: Workload, report: Report, rival_name: str) -> None:
        """Holds it to the budgets, and to its rival's time and last print if that ran too."""
        plain = next((each.plain for each in report.results if each.name == workload.name), None)
        context = plain and plain.context_size
        device_peak = self.device_peak - context if context else None
        self.problems += broken_budgets(workload, device_peak, self.host_peak)
        rival = next((each for each in report.peers if each.name == rival_name), None)
        if rival and rival.seconds:
            self.speedup = rival.seconds / self.seconds
            checksums = (Record(each.record.prints[-1:]) for each in (rival, self))
            self.problems += wrong_results(*checksums, tolerance=1e-4)


Outcome = Result | Comparison | Overhead | PeerResult
Timed = TypeVar("Timed", Result, PeerResult)


def fastest(runs: list[Timed]) -> Timed | None:
    sound = [run for run in runs if run.seconds and not run.problems]
    return min(sound, key=lambda run: run.seconds, default=None)


@dataclass
class Report:
    gpu: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    machine: str = ""
    build: str = ""
    links: Links | None = None
    results: list[Result] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
    peers: list[PeerResult] = field(default_factory=list)

    def outcomes(self) -> list[Outcome]:
        return [*self.results, *self.comparisons, *self.overheads, *self.peers]

    def peers_of(self, workload: str) -> list[PeerResult]:
        return [peer for peer in self.peers if peer.workload == workload]

    def only(self, group: str) -> Report:
        kept = {kind: [o for o in getattr(self, kind) if o.group == group] for kind in KINDS}
        return replace(self, **kept)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def load(cls, path: Path) -> Report:
        """Workloads are held to today's targets, whatever they were when it was written."""
        saved = json.loads(path.read_text())
        if not isinstance(saved, dict) or saved.pop("version", None) != FORMAT_VERSION:
            raise ValueError(f"{path} is not a report of format version {FORMAT_VERSION}")
        saved["links"] = saved["links"] and Links(**saved["links"])
        for key, kind in (
            ("results", Result),
            ("comparisons", Comparison),
            ("overheads", Overhead),
            ("peers", PeerResult),
        ):
            saved[key] = [kind(**_revive(entry)) for entry in saved[key]]
        return cls(**saved)


def _revive(entry: dict[str, Any]) -> dict[str, Any]:
    for key in entry.keys() & {"plain", "paged", "static", "record"}:
        entry[key] = Record(**entry[key])
    if isinstance(workload := entry.get("workload"), dict):
        targets = {today.name: today.target for today in WORKLOADS + NO_CLIFF}
        workload["target"] = targets.get(workload["name"], workload["target"])
        entry["workload"] = Workload(**workload | {"arguments": tuple(workload["arguments"])})
    return entry


def merge(reports: list[Report]) -> Report:
    """Their outcomes, each from the last report that has it."""

    def latest(key: str) -> list[Any]:
        order = {workload.name: i for i, workload in enumerate(WORKLOADS + NO_CLIFF)}
        by_name = {entry.name: entry for report in reports for entry in getattr(report, key)}
        return sorted(by_name.values(), key=lambda entry: order.get(entry.name, len(order)))

    return Report(**{key: latest(key) for key in KINDS})


def load_plain_records(path: Path, gpu: str | None, workloads: list[Workload]) -> dict[str, Record]:
    """The finished plain runs in an earlier report, by workload."""
    saved = Report.load(path)
    if saved.gpu != gpu:
        raise ValueError(f"{path} was measured on {saved.gpu}, and this is {gpu}")
    prints = {workload.name: workload.prints for workload in workloads}
    records = {result.name: result.plain for result in saved.results}
    return {
        name: record
        for name, record in records.items()
        if record.context_size is not None and len(record.prints) == prints.get(name)
    }
