"""Understands the command line of `python` well enough to hand it on."""

import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from oversub.config.wording import printable, quoted
from oversub.errors import SettingError

# One word can hold several options (-uB). The rest of the word after W, X, c or m is a value.
_SHORT_OPTIONS = re.compile(r"-(?P<switches>[^-WXcm]*)(?P<last>[WXcm]?)(?P<value>.*)", re.DOTALL)
LONG_OPTION = "--check-hash-based-pycs"
_INTERPRETER = re.compile(r"python[0-9.]*t?")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")


def option_length(word: str) -> int:
    """How many words make up the option that `word` begins; 0 if the program begins there."""
    if word == LONG_OPTION:
        return 2
    match = _SHORT_OPTIONS.fullmatch(word)
    if match is None or word in ("-", "--") or match["last"] in ("c", "m"):
        return 0
    return 2 if match["last"] and not match["value"] else 1


class PythonCommand(NamedTuple):
    options: list[str]
    """The interpreter's own, such as -u or -X dev."""
    program: list[str]
    """A script, `-m module`, `-c code` or `-`, with its arguments. Empty for a prompt."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> "PythonCommand":
        options: list[str] = []
        rest = list(words)
        while rest and (length := option_length(rest[0])):
            options += rest[:length]
            del rest[:length]
        match = _SHORT_OPTIONS.fullmatch(rest[0]) if rest else None
        if match and match["switches"]:
            options.append("-" + match["switches"])
            rest[0] = "-" + match["last"] + match["value"]
        return cls(options, rest)

    def has_switch(self, letter: str) -> bool:
        return self.options_without(letter) != self.options

    def options_without(self, letters: str) -> list[str]:
        kept, rest = [], self.options
        while rest:
            length = option_length(rest[0])
            word, *value = rest[:length]
            rest = rest[length:]
            if match := _SHORT_OPTIONS.fullmatch(word):
                switches = "".join(each for each in match["switches"] if each not in letters)
                word = "-" + switches + match["last"] + match["value"]
            if word != "-":
                kept += [word, *value]
        return kept


class OtherCommand(NamedTuple):
    """A compiled program, or a script in another language."""

    path: str
    words: list[str]


def interpret(words: Sequence[str], outer: Sequence[str] = ()) -> PythonCommand | OtherCommand:
    """The command that `words` mean, which may also begin with `python` or any other program.

    `outer` are options for Python that do no harm if the program is not Python's.
    """
    command = PythonCommand.parse([*outer, *words])
    after_dashes = command.program[:1] == ["--"]
    name, *arguments = command.program[after_dashes:] or ["-"]
    if name.startswith("-") or name.endswith(_PYTHON_SUFFIXES) or _is_application(name):
        return command
    if os.path.isfile(name) and not after_dashes and not _is_for_the_kernel(name):
        return command

    path = name if os.path.isfile(name) else _find_tool(name)
    if path is None:
        if after_dashes and not os.path.exists(name):
            raise SettingError(f"{quoted(name)} is neither a file nor a program on PATH")
        return command  # Python reports the missing file.
    interpreter, *script = _command_behind(path)
    if not _INTERPRETER.fullmatch(os.path.basename(interpreter)):
        if own := command.options[len(outer) :]:
            raise SettingError(
                f"{quoted(own[0])} is an option of Python's, and {quoted(name)} is not a Python "
                "program; its own options go after it"
            )
        return OtherCommand(os.path.abspath(path) if "/" not in path else path, [name, *arguments])
    if not _is_this_python(interpreter):
        raise SettingError(
            f"{quoted(name)} belongs to another Python than oversub's {quoted(sys.executable)}; "
            f"install oversub there and use {printable(interpreter)} -m oversub run"
        )
    return PythonCommand.parse([*command.options, *script, *arguments])


def _find_tool(name: str) -> str | None:
    """On PATH, or else in oversub's own environment, which need not be activated."""
    return _which(name) or _which(name, os.path.dirname(sys.executable))


def _which(name: str, path: str | None = None) -> str | None:
    import shutil  # Most launches need no search, and it loads three compression libraries.

    return shutil.which(name, path=path)


def _first_line(path: str) -> bytes:
    try:
        if os.path.isfile(path):  # Reading a pipe would take the program out of it.
            with open(path, "rb") as file:
                return file.readline(4096)
    except OSError:
        pass
    return b""


def _is_application(name: str) -> bool:
    return any(os.path.isfile(os.path.join(name, main)) for main in ("__main__.py", "__main__.pyc"))


def _is_for_the_kernel(path: str) -> bool:
    """Whether the file is so plainly not Python that it needs no `--` before it."""
    if _first_line(path).startswith(b"\x7fELF"):
        return True
    interpreter = os.path.basename(_command_behind(path)[0])
    return interpreter in _SHELLS and os.access(path, os.X_OK)


def _command_behind(path: str) -> list[str]:
    """The words that the kernel would run for `path`, by its #! line."""
    if _INTERPRETER.fullmatch(os.path.basename(path)):
        return [path]
    line = _first_line(path)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = words[2:] if words[1:2] == ["-S"] else words[1:]
    if words:
        words[0] = _which(words[0]) or words[0]
    return [*words, path]


def _is_this_python(path: str) -> bool:
    # Virtual environments share one executable, and differ in the folder of the link to it.
    def identity(executable: str) -> tuple[str, str]:
        return os.path.realpath(os.path.dirname(executable)), os.path.realpath(executable)

    return identity(path) == identity(sys.executable)
