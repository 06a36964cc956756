"""Lays jobs out as lines of text: a table where there is room, and a paragraph each where not."""

import os
import shlex
from collections.abc import Iterator

from rich.text import Text

from oversub.config.wording import printable
from oversub.tools.top.jobs import Job, Process
from oversub.tools.top.pages import Tier

_STATE_STYLES = {
    "working": "green",
    "paging": "cyan",
    "idle": "dim",
    "waiting": "bold red",
    "locked": "bold red",
    "silent": "bold red",
    "failed": "bold red",
}
_LEAST_COMMAND = 16
_NOTHING = "-"
# Heading in the table, label in a paragraph, and width.
_COLUMNS = (
    ("HOST", "host", 5),
    ("SPILL", "spill", 5),
    ("TO GPU", "to GPU", 7),
    ("TO HOST", "to host", 7),
    ("DISK RD", "disk read", 7),
    ("DISK WR", "disk write", 7),
    ("STALL", "stalled", 5),
    ("CPU", "CPU", 5),
)


def lines(jobs: list[Job], problems: list[str], width: int | None) -> list[Text]:
    """None is as wide as it takes."""
    table = _Table([process for job in jobs for process in job.processes])
    fits = width is None or table.width + _LEAST_COMMAND <= width
    shown = [table.heading()] if jobs and fits else []
    for job in jobs:
        shown += [Text(), *_flow(_job_summary(job), width, indent=0)]
        for process in job.processes:
            shown += table.rows(process) if fits else _paragraph(process, width)
    if not jobs and not problems:
        shown = [Text("No job of yours is running under oversub.")]
    for problem in problems:
        words = [Text(word, "yellow") for word in printable(problem).split()]
        shown += _flow(words, width, indent=0, gap=1)
    for line in shown if width else ():
        line.truncate(width or 0, overflow="ellipsis")
    return shown if fits or not jobs else shown[1:]


def _job_summary(job: Job) -> list[Text]:
    budget = job.budget
    title = f"budget {budget.name}" if budget.name else f"job {job.processes[0].report.pid}"
    parts = [Text(printable(title), "bold"), Text("host ") + _gauge(budget.host)]
    if budget.spill.limit or budget.spill.used:
        parts.append(Text("spill ") + _gauge(budget.spill))
    return parts


def _gauge(tier: Tier, cells: int = 10) -> Text:
    if not tier.limit:
        return Text(_size(tier.used))
    full = min(round(cells * tier.used / tier.limit), cells)
    bar = ("|" * full, "red" if tier.used > tier.limit else "blue")
    return Text.assemble("[", bar, " " * (cells - full), f"] {_share(tier)}")


def _share(tier: Tier) -> str:
    return f"{_size(tier.used)}/{_size(tier.limit)}" if tier.limit else _size(tier.used)


def _size(size: float) -> str:
    """In binary units, as budgets are given, and five characters at most."""
    for unit in "KMGT":
        size /= 1024
        if size < 999.5 or unit == "T":
            break
    return f"{size:.1f}{unit}" if 0 < size < 99.95 else f"{size:.0f}{unit if size else ''}"


def _figures(process: Process) -> list[str]:
    report, rates = process.report, process.rates
    links = (rates.to_device, rates.to_host, rates.disk_read, rates.disk_written)
    return [
        _size(report.host),
        _size(report.spill) if report.spill else _NOTHING,
        *(f"{_size(rate)}/s" if rate >= 1024 else _NOTHING for rate in links),
        f"{rates.stalled:.0%}" if rates.stalled >= 0.005 else _NOTHING,
        f"{rates.cpu:.0%}",
    ]


def _gpus(process: Process) -> list[str]:
    gpus = process.report.gpus.items()
    return [("" if device is None else f"{device}: ") + _share(tier) for device, tier in gpus]


def _state(process: Process) -> Text:
    return Text(printable(process.state_text), _STATE_STYLES.get(process.state.name, "yellow"))


def _command(process: Process) -> str:
    program, *arguments = process.report.command
    return printable(shlex.join([os.path.basename(program), *arguments]))


class _Table:
    def __init__(self, processes: list[Process]) -> None:
        gpus = [cell for process in processes for cell in _gpus(process)]
        # Wide enough for the usual values, so that columns do not jump about.
        self._state_width = max([20, *(_state(process).cell_len for process in processes)])
        self._gpu_width = max([13, *map(len, gpus)])
        self.width = self._line("", Text(), "", [""] * len(_COLUMNS), "").cell_len

    def heading(self) -> Text:
        names = [name for name, *_ in _COLUMNS]
        line = self._line("PID", Text("STATE"), "GPU", names, "COMMAND")
        line.stylize("bold")
        return line

    def rows(self, process: Process) -> Iterator[Text]:
        first, *others = _gpus(process) or [_NOTHING]
        pid = str(process.report.pid)
        yield self._line(pid, _state(process), first, _figures(process), _command(process))
        for gpu in others:
            yield self._line("", Text(), gpu, [], "")

    def _line(self, pid: str, state: Text, gpu: str, figures: list[str], command: str) -> Text:
        state.align("left", self._state_width)
        widths = (width for *_, width in _COLUMNS)
        cells = " ".join(map(str.rjust, figures, widths))
        return Text.assemble(f"{pid:>7} ", state, f" {gpu:<{self._gpu_width}} {cells}  {command}")


def _paragraph(process: Process, width: int | None) -> Iterator[Text]:
    report = process.report
    yield Text(f"  {report.pid} {_command(process)}")
    parts = [_state(process)]
    parts += [Text.assemble(("GPU", "dim"), f" {gpu}") for gpu in _gpus(process)]
    parts += [
        Text.assemble((label, "dim"), f" {figure}")
        for (_, label, _), figure in zip(_COLUMNS, _figures(process), strict=True)
        if figure != _NOTHING
    ]
    yield from _flow(parts, width, indent=4)


def _flow(parts: list[Text], width: int | None, indent: int, gap: int = 2) -> Iterator[Text]:
    """Fills lines with parts, and breaks none."""
    line = Text(" " * indent) + parts[0]
    for part in parts[1:]:
        if width and line.cell_len + gap + part.cell_len > width:
            yield line
            line = Text(" " * indent) + part
        else:
            line += Text(" " * gap) + part
    yield line
