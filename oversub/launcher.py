"""Replaces `oversub run` with the real interpreter, set to start oversub before the program.

The program then has Python's own arguments, tracebacks, signals and exit status, because it is
Python that runs it. The other half is `oversub.bootstrap`.
"""

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from oversub import bootstrap, host_arrays, settings
from oversub.errors import OversubError, SettingError
from oversub.python_command import PythonCommand

_BOOT_FOLDER = str(Path(__file__).absolute().with_name("_boot"))


def run(command: PythonCommand, launch: settings.Launch) -> NoReturn:
    if command.has_switch("S"):
        raise SettingError("Python's -S hides the packages that oversub needs; leave it out")
    if os.pathsep in _BOOT_FOLDER:
        raise OversubError(
            f"PYTHONPATH cannot hold {_BOOT_FOLDER}; install to a path with no colon"
        )
    settings.adopt(launch)
    environment = _original_environment()

    options = command.options
    originals = {"PYTHONPATH": environment.get("PYTHONPATH")}
    if command.has_switch("I") or command.has_switch("E"):
        options = _unisolated(command)
        hidden = [name for name in environment if name.startswith("PYTHON")]
        originals |= {name: environment.pop(name) for name in hidden}
    python_path = [_BOOT_FOLDER, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
    preload = host_arrays.launch_environment(environment)
    originals |= {name: environment.get(name) for name in preload}
    environment |= preload
    environment[bootstrap.HANDOVER] = json.dumps([originals, launch.to_json()])

    try:
        os.execve(sys.executable, [sys.executable, *options, *command.program], environment)
    except OSError as error:
        raise OversubError(f"cannot start {sys.executable}: {error.strerror}") from None


def _original_environment() -> dict[str, str]:
    """Ours, less the LC_CTYPE that Python sets in the C locale, where it also picks UTF-8 mode."""
    environment = dict(os.environ)
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return environment
    environment.pop("LC_CTYPE", None)
    for entry in entries:
        if entry.startswith(b"LC_CTYPE="):
            environment["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return environment


def _unisolated(command: PythonCommand) -> list[str]:
    """-I and -E would ignore our PYTHONPATH too, so their effect is had in other ways."""
    options = command.options_without("IE")
    if not command.has_switch("I"):
        return options
    if sys.version_info < (3, 11):
        raise SettingError("Python's -I needs Python 3.11 or later here; use -E -s")
    return [*options, "-s", "-P"]
