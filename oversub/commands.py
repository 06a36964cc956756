"""The help of the command line, and its commands other than `run`."""

import inspect
import json
from typing import Annotated, Any

import typer

from oversub import profiles, settings
from oversub.errors import SettingError
from oversub.setting_types import Switch
from oversub.wording import printable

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


def run(**_: object) -> None:
    """Run a Python program inside memory budgets.

    The program is given as to python, and everything after it is its own.

    In a SIZE, 12G and 12GiB are binary, 12GB is decimal, and 75% is a share of what there is.
    """
    # `oversub.cli` starts programs itself, and comes here for the help alone.
    raise SettingError("run must be the first word after oversub")


def _register_run() -> None:
    """typer reads options off a function's signature, so make one from the declared settings."""
    annotations: dict[str, Any] = {"words": Annotated[list[str] | None, _PROGRAM]}
    defaults: dict[str, object] = {"words": None}
    for name, each in settings.FLAGS.items():
        is_switch = isinstance(each.type, Switch)
        option = typer.Option(each.flag, help=each.help, metavar=each.type.placeholder or None)
        annotations[name] = Annotated[bool if is_switch else str | None, option]
        defaults[name] = False if is_switch else None
    keyword = inspect.Parameter.KEYWORD_ONLY
    signature = inspect.Signature(
        [
            inspect.Parameter(name, keyword, default=defaults[name], annotation=annotation)
            for name, annotation in annotations.items()
        ]
    )
    run.__annotations__ = annotations
    run.__dict__["__signature__"] = signature
    app.command(options_metavar="[OPTIONS] (script.py | -m module | -c code | -)")(run)


_register_run()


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
        for name, (value, origin) in settings.explain(profile=profile).items()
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
