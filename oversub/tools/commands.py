"""The help of the command line, and its commands other than `run`."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from oversub.config import profiles, resolution, settings
from oversub.config.setting_types import Switch
from oversub.config.wording import printable
from oversub.errors import SettingError
from oversub.tools.command_support import read_seconds
from oversub.tools.report.command import report
from oversub.tools.tune.command import tune

_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
    "no_args_is_help": True,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}
app = typer.Typer(
    help="Run unchanged CuPy and PyTorch programs on data larger than GPU memory and RAM.", **_PLAIN
)
profile_app = typer.Typer(help="List profiles, and show the settings in force.", **_PLAIN)
app.add_typer(profile_app, name="profile")

_PROGRAM = typer.Argument(metavar="ARGS", hidden=True)
_AS_JSON = typer.Option("--json", help="Print JSON.")
_TIMEOUT = typer.Option("--timeout", metavar="SECONDS", help="How long each check may take.")


_Command = Callable[..., None]


def _with_flags(*names: str) -> Callable[[_Command], _Command]:
    """typer reads options off a function's signature, so put these settings in place of its **."""

    def parameter(each: settings.Declaration) -> inspect.Parameter:
        is_switch = isinstance(each.type, Switch)
        option = typer.Option(each.flag, help=each.help, metavar=each.type.placeholder or None)
        return inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if is_switch else None,
            annotation=Annotated[bool if is_switch else str | None, option],
        )

    def decorate(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(parameter(settings.FLAGS[name]) for name in names)]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        return command

    return decorate


@app.command(options_metavar="[OPTIONS] (script.py | -m module | -c code | - | -- program)")
@_with_flags(*settings.FLAGS)
def run(words: Annotated[list[str] | None, _PROGRAM] = None, **_: object) -> None:
    """Run a program inside memory budgets.

    Give it as to python, or give any other program after --. Everything after it is its own.

    In a SIZE, 12G and 12GiB are binary, 12GB is decimal, and 75% is a share of what there is.
    """
    # `oversub.cli` starts programs itself, and comes here for the help alone.
    raise SettingError("run must be the first word after oversub")


@app.command()
@_with_flags("host_budget", "device_budget", "spill_budget", "spill_dir", "memory", "profile")
def doctor(
    as_json: Annotated[bool, _AS_JSON] = False,
    timeout: Annotated[str, _TIMEOUT] = "60",
    **flags: str | None,
) -> None:
    """Check the driver, GPUs, limits and disk.

    Give it the flags that you would give to run. The exit status is 1 if there is a problem.
    """
    from oversub.tools.doctor import command

    given = {name: value for name, value in flags.items() if value is not None}
    seconds = read_seconds("--timeout", timeout, zero_allowed=False)
    raise typer.Exit(command.run(given, timeout=seconds, as_json=as_json))


@app.command()
def top(
    once: Annotated[bool, typer.Option("--once", help="Print once, as when piped.")] = False,
    as_json: Annotated[bool, _AS_JSON] = False,
) -> None:
    """Watch your jobs' memory, rates and stalls."""
    from oversub.tools.top import command

    command.run(once=once, as_json=as_json)


app.command()(report)
app.command()(tune)


@profile_app.command("list")
def list_profiles(as_json: Annotated[bool, _AS_JSON] = False) -> None:
    """List the profiles that have a name."""
    rows = [
        {"name": name, "description": profiles.describe(path), "file": str(path)}
        for name, path in profiles.named().items()
    ]
    if as_json:
        print(json.dumps({"version": 1, "profiles": rows}, indent=2))
    else:
        _print_table([[row["name"], row["description"]] for row in rows])


@profile_app.command("show")
def show_profile(
    profile: Annotated[str | None, typer.Argument(metavar="NAME|FILE", hidden=True)] = None,
    as_json: Annotated[bool, _AS_JSON] = False,
) -> None:
    """Show the settings in force, and where each comes from."""
    rows = {
        name: {"value": settings.DECLARED[name].type.write(value), "origin": origin}
        for name, (value, origin) in resolution.explain(profile=profile).items()
    }
    if as_json:
        print(json.dumps({"version": 1, "settings": rows}, indent=2))
    else:
        table = [[name, *row.values()] for name, row in rows.items()]
        _print_table([["SETTING", "VALUE", "FROM"], *table])


def _print_table(rows: list[list[str]]) -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
