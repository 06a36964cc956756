"""Reports as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import asdict

from report import (
    BUDGET_SLACK,
    SPEEDUP_TARGET,
    Comparison,
    Outcome,
    Overhead,
    PeerResult,
    Report,
    Result,
    fastest,
    merge,
)
from workloads import (
    DEFAULT,
    DISK,
    GIB,
    GROUPS,
    JAX,
    OPERATIONS,
    PEER,
    SECONDS,
    SETTLING_TARGET,
    SLOW_PEERS,
    VARIANTS,
)

TITLES = {
    DEFAULT: "Against the floor",
    VARIANTS: "Variants of the jobs",
    OPERATIONS: "Operations larger than the GPU",
    DISK: "Through the disk",
    SLOW_PEERS: "Slow peers",
    JAX: "JAX",
}
LEADS = {
    DEFAULT: "Time is the median step. The floor is the slowest of the plain run on the whole GPU, "
    "the bus and the disk. The ratio is to what the target names, or else to the floor.",
    VARIANTS: "These must be right and keep their limits. They have no target for time.",
    OPERATIONS: "Each works on about 6 GiB, or 10 for the KV cache, and is repeated.",
    DISK: "The `large` workloads are timed from start to exit.",
    SLOW_PEERS: "These take too long for the default run.",
    JAX: "With XLA's command buffers, and no variable of JAX's set.",
}


def details(report: Report) -> list[str]:
    """For whoever is tuning."""
    lines = ["GiB moved in a step (and the least possible), then every step in ms:"]
    for result in report.results:
        lines.append(f"- {result.name}: {result.traffic()}; {_steps(result.paged.seconds)}")
    for pair in report.comparisons:
        times = f"{_steps(pair.paged.seconds)}; static {_steps(pair.static.seconds)}"
        lines.append(f"- {pair.name}: {times}")
    for peer in report.peers:
        tuning = re.findall(r"^tuned: (.*)", peer.record.stderr, re.MULTILINE)
        lines.append("; ".join([f"- {peer.name}: {_steps(peer.record.seconds)}", *tuning]))
    return lines


def headline(reports: list[Report]) -> list[str]:
    """The jobs, each beside its fastest peer."""
    merged = merge(reports).only(DEFAULT)
    rows = [
        _headline_row(result, fastest(merged.peers_of(result.name)))
        for result in merged.results
        if result.workload.title
    ]
    gpus = dict.fromkeys(report.gpu.partition(",")[0] for report in reports if report.gpu)
    lead = (
        f"Unchanged programs on an {' and an '.join(gpus)}, each beside the fastest peer that is "
        "measured. The limits are the device and host budgets. A ratio over 1 is a loss."
    )
    return _table("", lead, "job | limits | whole GPU | oversub | peer's time | ratio | peer", rows)


def results(reports: list[Report]) -> list[str]:
    return [line for group in GROUPS for line in section(reports, group)]


def section(reports: list[Report], group: str) -> list[str]:
    """A group's tables, and the builds and hardware that their rows came from."""
    workloads = {result.name: result for result in merge(reports).results}
    merged = merge(reports).only(group)
    if not merged.outcomes():
        return []
    jobs = headline(reports) if group == DEFAULT else []
    return [
        *(["### Real jobs", "", *jobs] if jobs else []),
        *(["### " + TITLES[group], "", LEADS[group], ""]),
        *_table(
            "",
            "",
            "work | limits | time | plain | floor | ratio | target | GPU peak | RAM peak | verdict",
            map(_result_row, merged.results),
        ),
        *_table(
            "",
            "The first steps. Set-up includes imports and making the data. A loop is steady from "
            "the first step that is within 10% of the time above.",
            "work | set-up | plain | first step | plain | steady from step | target | verdict",
            (_settling_row(result) for result in merged.results if result.settling_step),
        ),
        *_table(
            "Peers" if group == DEFAULT else "",
            "The same work, given the same limits where the tool has any. A peak in bold is over "
            "the limit.",
            "work | tool | time | x oversub | GPU peak | RAM peak | note",
            (_peer_row(peer, workloads.get(peer.workload)) for peer in merged.peers),
        ),
        *_table(
            "Against static placement",
            "Time is the sum of the steps after warm-up. Allocated memory includes the pools' "
            "caches, and is a multiple of the device budget.",
            "work | limits | allocated | time | static | ratio | target | verdict",
            map(_comparison_row, merged.comparisons),
        ),
        *_table(
            "Overheads",
            "What oversub costs apart from moving data.",
            "what | from | cost | target | verdict",
            map(_overhead_row, merged.overheads),
        ),
        *(["### Builds and hardware", ""] if group == DEFAULT else []),
        *_sources(reports, merged),
        "",
    ]


def verdict(outcome: Outcome) -> str:
    """A fault is in bold. A missed target is no fault."""
    words = [f"**{_summary(problem)}**" for problem in outcome.problems]
    if words or outcome.missed:
        return "; ".join(words + ["missed"] * outcome.missed)
    if isinstance(outcome, Result) and outcome.seconds is None:
        return "**did not finish**"
    if isinstance(outcome, Result) and outcome.workload.target is None:
        return "right"
    return "not compared" if isinstance(outcome, Result) and outcome.ratio is None else "met"


def _summary(problem: str) -> str:
    return problem.partition(":")[0].partition("\n")[0].replace("|", "/")


def _table(title: str, lead: str, head: str, rows: Iterable[list[str]]) -> list[str]:
    body = [f"| {' | '.join(row)} |" for row in rows]
    rule = "|---|---|" + "--:|" * (head.count("|") - 2) + "---|"
    above = [f"### {title}", ""] * bool(title) + [lead, ""] * bool(lead)
    return [*above, f"| {head} |", rule, *body, ""] if body else []


def _headline_row(result: Result, peer: PeerResult | None) -> list[str]:
    sound = result.seconds and not result.problems
    return [
        result.workload.title,
        _budgets(result),
        duration(result.plain_seconds),
        duration(result.seconds) if sound else verdict(result),
        duration(peer and peer.seconds),
        _number(result.seconds / peer.seconds if sound and peer else None),
        peer.tool if peer else "no sound run" if result.workload.against == PEER else "",
    ]


def _settling_row(result: Result) -> list[str]:
    judged = result.workload.target is not None
    return [
        f"`{result.name}`",
        duration(result.paged.set_up_seconds),
        duration(result.plain.set_up_seconds),
        duration(result.paged.seconds[0]),
        duration(next(iter(result.plain.seconds), None)),
        str(result.settling_step),
        str(SETTLING_TARGET) if judged else "",
        "missed" if result.settles_late else "met" if judged else "",
    ]


def _result_row(result: Result) -> list[str]:
    ratio = _number(result.ratio)
    workload = result.workload
    if result.ratio_error is not None:
        ratio = f"{result.ratio:.3f} ± {result.ratio_error:.3f}"
    target = f"{workload.target:g} x {workload.against}" if workload.target else ""
    if workload.against == SECONDS:
        ratio, target = "", duration(workload.target)
    return [
        f"`{result.name}`",
        _budgets(result),
        duration(result.seconds),
        duration(result.plain_seconds),
        f"{duration(result.floor)} ({result.floor_set_by})" if result.floor else "",
        ratio,
        target,
        _peak(result.device_peak, workload.device_budget),
        _peak(result.host_peak, workload.host_budget),
        verdict(result),
    ]


def _peer_row(peer: PeerResult, ours: Result | None) -> list[str]:
    work = [f"`{peer.workload}`", peer.tool]
    if peer.seconds is None or peer.device_peak is None:
        return [*work, "", "", "", "", verdict(peer) if peer.installed else "not installed"]
    if not (ours and ours.seconds and ours.plain.context_size):
        peaks = [f"{_peak(peer.device_peak)} with its context", _peak(peer.host_peak)]
        return [*work, duration(peer.seconds), "", *peaks, _peer_note(peer)]
    return [
        *work,
        duration(peer.seconds),
        f"{peer.seconds / ours.seconds:.2f}",
        _peak(max(0, peer.device_peak - ours.plain.context_size), ours.workload.device_budget),
        _peak(peer.host_peak, ours.workload.host_budget),
        _peer_note(peer),
    ]


def _peer_note(peer: PeerResult) -> str:
    if peer.speedup is None:
        return verdict(peer) if peer.problems else peer.note
    faster = f"{peer.speedup:.1f} x as fast as with its own spilling"
    return f"{faster}; target {SPEEDUP_TARGET}: {verdict(peer)}"


def _comparison_row(pair: Comparison) -> list[str]:
    allocated = max((stats["allocated"] for stats in pair.paged.stats), default=None)
    return [
        f"`{pair.name}`",
        _budgets(pair),
        _number(allocated and allocated / pair.workload.device_budget),
        duration(pair.seconds(pair.paged)),
        duration(pair.seconds(pair.static)),
        _number(pair.ratio),
        f"{pair.workload.target:g}",
        verdict(pair),
    ]


def _overhead_row(overhead: Overhead) -> list[str]:
    cost = "" if overhead.value is None else f"{overhead.value:.3f} {overhead.unit}"
    target = f"{overhead.target:g} {overhead.unit}"
    return [overhead.name, overhead.basis, cost, target, verdict(overhead)]


def _sources(reports: list[Report], merged: Report) -> list[str]:
    """A row for each run, with the largest last, so that its many rows need no list."""
    shown = {id(outcome) for outcome in merged.outcomes()}
    runs: dict[tuple[str, str, str], list[str]] = {}
    for report in reports:
        if names := [outcome.name for outcome in report.outcomes() if id(outcome) in shown]:
            runs.setdefault(_description(report), []).extend(names)
    if runs:
        largest = max(runs, key=lambda run: len(runs[run]))
        del runs[largest]
        runs[largest] = ["all others" if runs else "all"]
    lines = ["| rows | build | links in GB/s | machine |", "|---|---|---|---|"]
    above = None
    for (build, links, machine), names in runs.items():
        where = "the same" if machine == above else machine
        lines.append(f"| {'; '.join(names)} | {build} | {links} | {where} |")
        above = machine
    return lines


def _description(report: Report) -> tuple[str, str, str]:
    speeds = asdict(report.links) if report.links else {}
    links = ", ".join(f"{name} {speed / 1e9:.1f}" for name, speed in speeds.items())
    machine = [report.gpu, report.machine, *map("=".join, report.settings.items())]
    return report.build or "not recorded", links.replace("_", " "), ". ".join(filter(None, machine))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _budgets(outcome: Result | Comparison) -> str:
    return f"{outcome.workload.device_budget / GIB:g}G, {outcome.workload.host_budget / GIB:g}G"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _peak(size: int | None, budget: float = float("inf")) -> str:
    if size is None:
        return ""
    text = f"{size / GIB:.2f} GiB"
    return f"**{text}**" if size > budget * BUDGET_SLACK else text


def _steps(seconds: list[float]) -> str:
    return " ".join(f"{step * 1e3:.0f}" for step in seconds[:14])
