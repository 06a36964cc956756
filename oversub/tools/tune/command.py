"""The command `oversub tune`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from oversub.config.settings import DECLARED
from oversub.config.sizes import MIB, Budget, parse_budget, parse_size
from oversub.config.wording import printable, quoted
from oversub.errors import OversubError, SettingError
from oversub.tools.command_support import read_option, read_seconds, replace_file

_MOST_BUDGETS = 32
_LARGEST_BUDGET = 1 << 42


def _option(flag: str, metavar: str, help: str) -> object:
    return typer.Option(flag, metavar=metavar, help=help)


_OUTPUT = typer.Option(
    "-o", "--output", metavar="FILE.yaml", help="Write the recommendation as a profile."
)
_DEVICE = _option("--device-budget", "SIZE", "Ask about this device budget. May be repeated.")
_HOST = _option("--host-budget", "SIZE", "Ask about this host budget. May be repeated.")
_TOLERANCE = _option("--tolerance", "PERCENT", "How much time a smaller budget may lose.")
_SKIP = _option("--skip", "SECONDS", "Do not count this much of the trace, such as its set-up.")
_BUS = _option("--bus-speed", "SIZE", "Bytes a second between host and GPU, such as 25GB.")
_DISK = _option("--disk-speed", "SIZE", "Bytes a second to and from the spill file.")


def tune(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", hidden=True)],
    output: Annotated[Path | None, _OUTPUT] = None,
    device_budget: Annotated[list[str] | None, _DEVICE] = None,
    host_budget: Annotated[list[str] | None, _HOST] = None,
    tolerance: Annotated[str, _TOLERANCE] = "10%",
    skip: Annotated[str, _SKIP] = "0",
    bus_speed: Annotated[str | None, _BUS] = None,
    disk_speed: Annotated[str | None, _DISK] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Predict a traced run's time under other budgets and settings, and recommend some.

    Record the trace with oversub run --trace FILE. This needs no GPU. The exit status is 1 if there
    is no prediction for any budget that was asked about.
    """
    from oversub.tools.trace import TraceError, read_run
    from oversub.tools.tune import findings, host_budgets, host_output
    from oversub.tools.tune import output as gpu_output
    from oversub.tools.tune.program import gpu_use

    if output:
        _check_output(output)
    devices = _budgets("device_budget", device_budget or [])
    hosts = _budgets("host_budget", host_budget or [])
    share = read_option("--tolerance", tolerance, _share)
    start = read_seconds("--skip", skip, zero_allowed=True)
    bus = None if bus_speed is None else read_option("--bus-speed", bus_speed, _speed)
    disk = None if disk_speed is None else read_option("--disk-speed", disk_speed, _speed)
    unreadable: list[TraceError] = []
    traces = read_run(trace, unreadable.append)
    left_out = [f"{error}; it is left out." for error in unreadable]

    if any(map(gpu_use, traces)):
        found = findings.examine(
            traces,
            device_budgets=devices,
            host_budgets=hosts,
            tolerance=share,
            skip=start,
            bus_speed=bus,
            disk_speed=disk,
        )
        found.notes[:0] = left_out
        _show(gpu_output.as_json(found) if as_json else gpu_output.as_text(found))
        best = found.advice.recommended
        profile = gpu_output.as_profile(found, best) if best else None
    else:
        given = {"--device-budget": devices, "--bus-speed": bus, "--disk-speed": disk}
        if flag := next((flag for flag, value in given.items() if value), None):
            raise SettingError(f"{flag} is for GPU work, and {quoted(trace)} has none")
        advice = host_budgets.advise_on_host(traces, hosts, start, share)
        advice.notes[:0] = left_out
        _show(host_output.as_json(advice) if as_json else host_output.as_text(advice))
        least = advice.recommended
        profile = host_output.as_profile(advice, least) if least else None
    if profile is None:
        raise typer.Exit(1)
    if output:
        _write_profile(output, profile)


def _show(advice: str | dict[str, Any]) -> None:
    print(advice if isinstance(advice, str) else json.dumps(advice, indent=2))


def _write_profile(path: Path, text: str) -> None:
    try:
        replace_file(path, [text])
    except OSError as error:
        raise OversubError(f"cannot write {quoted(path)}: {error.strerror}") from None
    print(f"oversub: wrote {printable(path)}; give it to run --profile", file=sys.stderr)


def _budgets(name: str, texts: list[str]) -> list[int]:
    declared = DECLARED[name]

    def size(text: str) -> int:
        budget = declared.type.read(text, Path())
        if not isinstance(budget, Budget) or budget.size is None:
            raise SettingError(f"{quoted(text)} depends on the machine; write a size, such as 8G")
        if budget.size >= _LARGEST_BUDGET:
            raise SettingError(f"{quoted(text)} is more than a replay can have; write less than 4T")
        return budget.size

    if len(texts) > _MOST_BUDGETS:
        raise SettingError(f"{declared.flag} may be given {_MOST_BUDGETS} times at most")
    return [read_option(declared.flag, text, size) for text in texts]


def _share(text: str) -> float:
    share = parse_budget(text).fraction if text.strip().endswith("%") else None
    if share is None:
        raise SettingError(f"{quoted(text)} is not a percentage; write one such as 10%")
    return share


def _speed(text: str) -> int:
    speed = parse_size(text.strip().removesuffix("/s"))
    if speed < MIB:
        raise SettingError(f"{quoted(text)} is too slow to replay; write 1M or more")
    return speed


def _check_output(path: Path) -> None:
    """Before the work. The suffix also keeps a typo from overwriting the trace."""
    if path.suffix not in (".yaml", ".yml"):
        raise SettingError(f"--output: {quoted(path)} should end in .yaml, as a profile does")
    if not os.path.isdir(path.parent):
        raise SettingError(f"--output: there is no folder {quoted(path.parent)}")
