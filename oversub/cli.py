"""The entry point of the `oversub` command, and the words of `oversub run`.

typer has no part in starting a program: importing it takes as long as the rest of the launcher,
and a general parser would look past `-mpytest` into the program's own arguments.
"""

import sys

from oversub.config import settings
from oversub.config.setting_types import Switch
from oversub.config.wording import closest, quoted
from oversub.errors import OversubError, SettingError
from oversub.launch import bootstrap, launcher, python_command
from oversub.launch.python_command import PythonCommand


def main(as_module: bool = False) -> None:
    words = sys.argv[1:]
    try:
        if words[:1] == ["run"]:
            if separated := _separate(words[1:]):
                flags, for_python = separated
                # In `python -u -m oversub run x.py`, the -u is meant for x.py.
                outer = PythonCommand.parse(sys.orig_argv[1:]).options if as_module else []
                command = python_command.interpret(for_python, outer)
                launcher.run(command, flags)
            words = ["run", "--help"]

        from oversub.tools.commands import app

        app(words, prog_name="oversub")
    except OversubError as error:
        sys.exit(bootstrap.report(error))


def _separate(words: list[str]) -> tuple[dict[str, str], list[str]] | None:
    """Our flags' values by setting, and the words for Python. None if help is asked for."""
    flags = {}
    options: list[str] = []
    while words:
        if words[0] in ("-h", "--help"):
            return None
        if words[0].startswith("--") and words[0] not in ("--", python_command.LONG_OPTION):
            name, value, length = _read_flag(words)
            flags[name] = value
        elif length := python_command.option_length(words[0]):
            options += words[:length]
        else:
            break
        words = words[length:]
    return flags, options + words


def _read_flag(words: list[str]) -> tuple[str, str, int]:
    """The first flag's setting, its value, and the number of words that it takes."""
    flag, equals, value = words[0].partition("=")
    each = _declaration(flag)
    if equals:
        return each.name, value, 1
    if isinstance(each.type, Switch):
        return each.name, "true", 1
    if len(words) < 2 or words[1].startswith("--") or words[1] in ("-c", "-m"):
        raise SettingError(f"{flag} needs a value: {each.type.accepts()}")
    return each.name, words[1], 2


def _declaration(flag: str) -> settings.Declaration:
    declared = {each.flag: each for each in settings.OPTIONS.values()}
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
    return each
