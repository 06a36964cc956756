"""The `oversub` command."""

import inspect
import json
import sys
from typing import Annotated, Any

import typer

from oversub import bootstrap, launcher, profiles, python_command, settings
from oversub.errors import OversubError, SettingError
from oversub.python_command import PythonCommand
from oversub.setting_types import Switch
from oversub.wording import closest, printable, quoted

# Plain help, because importing rich would slow every start.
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


def run(words: list[str] | None, **flags: object) -> None:
    """Run a Python program inside memory budgets.

    The program is given as to python, and everything after it is its own.

    In a SIZE, 12G and 12GiB are binary, 12GB is decimal, and 75% is a share of what there is.
    """
    command = python_command.interpret(words or [])
    # An absent switch must not override a variable or a profile.
    given = {name: value for name, value in flags.items() if value is not False}
    launcher.run(command, settings.Launch.from_flags(given))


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


def _separate(words: list[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the words for Python. No parser may look past the start of the program."""
    ours: list[str] = []
    pythons: list[str] = []
    while words:
        if words[0] in ("-h", "--help"):
            return ["--help"], []
        if words[0].startswith("--") and words[0] not in ("--", python_command.LONG_OPTION):
            length = _flag_length(words)
            ours += words[:length]
        elif length := python_command.option_length(words[0]):
            pythons += words[:length]
        else:
            break
        words = words[length:]
    return ours, pythons + words


def _flag_length(words: list[str]) -> int:
    flag, equals, _ = words[0].partition("=")
    declared = {each.flag: each for each in settings.DECLARED.values()}
    declared[settings.PROFILE.flag] = settings.PROFILE
    each = declared.get(flag)
    if each is None or not each.has_flag:
        each = declared.get(closest(flag.lower(), declared, likeness=0.7) or "")
        if each is None:
            fix = "the program's own options go after it; see oversub run --help"
        elif each.has_flag:
            fix = f"did you mean {each.flag}?"
        else:
            fix = f"set {each.variable}, or {each.name} in a profile"
        raise SettingError(f"there is no option {quoted(flag)}; {fix}")
    if isinstance(each.type, Switch):
        if equals:
            raise SettingError(f"{flag} takes no value")
        return 1
    if equals:
        return 1
    if len(words) < 2 or words[1].startswith("--") or words[1] in ("-c", "-m"):
        raise SettingError(f"{flag} needs a value: {each.type.accepts()}")
    return 2


def main(as_module: bool = False) -> None:
    words = sys.argv[1:]
    try:
        if words[:1] == ["run"]:
            ours, pythons = _separate(words[1:])
            # In `python -u -m oversub run x.py`, the -u is meant for x.py.
            outer = PythonCommand.parse(sys.orig_argv[1:]).options if as_module else []
            words = ["run", *ours, "--", *outer, *pythons]
        app(words, prog_name="oversub")
    except OversubError as error:
        sys.exit(bootstrap.report(error))
