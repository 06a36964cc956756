"""Judges a workload's two runs, and writes the results as JSON and as Markdown."""

from __future__ import annotations

import json
import math
import re
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from links import Links
from runs import Record
from workloads import GIB, Workload

FORMAT_VERSION = 1
BUDGET_SLACK = 1.02  # the outside view also holds page tables and the rest of the machine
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


@dataclass
class Result:
    workload: Workload
    plain: Record = field(default_factory=Record)
    paged: Record = field(default_factory=Record)
    device_peak: int | None = None
    host_peak: int | None = None
    seconds: float | None = None
    plain_seconds: float | None = None
    floor: float | None = None
    floor_set_by: str | None = None
    ratio: float | None = None
    ratio_error: float | None = None  # 95% confidence, for runs that took turns
    problems: list[str] = field(default_factory=list)

    def judge(self, links: Links | None) -> None:
        self._judge_time(links)
        workload = self.workload
        for expected, actual in zip(self.plain.prints, self.paged.prints, strict=False):
            if not same_print(expected, actual, workload.tolerance):
                self.problems.append(f"wrong result: {actual!r}, where plain gave {expected!r}")
                break
        for tier, peak, budget in (
            ("device", self.device_peak, workload.device_budget),
            ("host", self.host_peak, workload.host_budget),
        ):
            if peak is not None and peak > budget * BUDGET_SLACK:
                self.problems.append(f"over the {tier} budget: {peak / GIB:.2f} GiB")

    def _judge_time(self, links: Links | None) -> None:
        workload = self.workload
        steady = slice(workload.warmup, workload.warmup + workload.steps)
        plain, paged = self.plain.seconds[steady], self.paged.seconds[steady]
        if workload.start_to_exit:
            plain, paged = (
                [record.wall_seconds] if len(record.prints) == workload.prints else []
                for record in (self.plain, self.paged)
            )
        self.seconds = statistics.median(paged) if paged else None
        self.plain_seconds = statistics.median(plain) if plain else None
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
            self.ratio = self.seconds / self.floor
        else:
            self.problems.append("no floor: the links were not measured")
            return
        if self.ratio > workload.target:
            self.problems.append(f"too slow: {self.ratio:.2f} x the floor")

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
class Report:
    gpu: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    links: Links | None = None
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}))

    def markdown(self) -> list[str]:
        lines = ["GiB moved in a step (and the least possible), then every step in ms:"]
        for result in self.results:
            times = " ".join(f"{seconds * 1e3:.0f}" for seconds in result.paged.seconds[:12])
            lines.append(f"- {result.workload.name}: {result.traffic()}; {times}")
        lines += ["", f"{self.gpu}. {self._links()}", ""]
        lines.append("| work | time | plain | floor | ratio | target | GPU peak | RAM peak | |")
        lines.append("|---|--:|--:|--:|--:|--:|--:|--:|---|")
        return lines + [_row(result) for result in self.results]

    def _links(self) -> str:
        if not self.links:
            return ""
        speeds = (f"{name} {speed / 1e9:.1f}" for name, speed in asdict(self.links).items())
        return "GB/s: " + ", ".join(speeds)


def load_plain_records(path: Path, gpu: str | None, workloads: list[Workload]) -> dict[str, Record]:
    """The finished plain runs in an earlier report, by workload."""
    saved = json.loads(path.read_text())
    if saved.get("version") != FORMAT_VERSION:
        raise ValueError(f"{path} is not a report of format version {FORMAT_VERSION}")
    if saved["gpu"] != gpu:
        raise ValueError(f"{path} was measured on {saved['gpu']}, and this is {gpu}")
    prints = {workload.name: workload.prints for workload in workloads}
    records = {r["workload"]["name"]: Record(**r["plain"]) for r in saved["results"]}
    return {
        name: record
        for name, record in records.items()
        if record.context_size is not None and len(record.prints) == prints.get(name)
    }


def _row(result: Result) -> str:
    def ms(seconds: float | None) -> str:
        return "" if seconds is None else f"{seconds * 1e3:.1f} ms"

    def gib(size: int | None) -> str:
        return "" if size is None else f"{size / GIB:.2f} GiB"

    ratio = "" if result.ratio is None else f"{result.ratio:.2f}"
    if result.ratio_error is not None:
        ratio = f"{result.ratio:.3f} ± {result.ratio_error:.3f}"
    cells = [
        result.workload.name,
        ms(result.seconds),
        ms(result.plain_seconds),
        f"{ms(result.floor)} ({result.floor_set_by})" if result.floor else "",
        ratio,
        f"{result.workload.target:g}",
        gib(result.device_peak),
        gib(result.host_peak),
        "; ".join(problem.partition(":")[0] for problem in result.problems) or "ok",
    ]
    return "| " + " | ".join(cells) + " |"
