"""Replaces `oversub run` with the real interpreter, set to start oversub before the program.

The program then has Python's own arguments, tracebacks, signals and exit status, because it is
Python that runs it. The other half is `oversub.launch.bootstrap`. A program that is not Python's
goes to `oversub.launch.supervisor`.
"""

import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from oversub.config import resolution
from oversub.errors import OversubError, SettingError
from oversub.launch import inheritance, reexec
from oversub.launch.python_command import OtherCommand, PythonCommand
from oversub.runtime import host_arrays


def run(command: PythonCommand | OtherCommand, flags: Mapping[str, str]) -> NoReturn:
    inheritance.receive()
    launch = resolution.Preset.for_launch(flags)
    resolution.adopt(launch)
    in_force = resolution.resolve()
    if isinstance(command, OtherCommand):
        from oversub.launch import supervisor

        supervisor.run(command, in_force)
    if command.has_switch("S"):
        raise SettingError("Python's -S hides the packages that oversub needs; leave it out")
    options, changes = _way_to_boot(command)
    if not in_force.observe:
        changes |= host_arrays.launch_environment(os.environ)
    inheritance.begin_launch(in_force)
    words = [sys.executable, *options, *command.program]
    try:
        reexec.exec_python(words, changes, launch.to_json())
    except OSError as error:
        raise OversubError(f"cannot start {sys.executable}: {error.strerror}") from None


def _way_to_boot(command: PythonCommand) -> tuple[list[str], dict[str, str | None]]:
    """Python's options, and the variables, that put the boot folder on its path."""
    isolated = command.has_switch("I") or command.has_switch("E")
    keeps_its_packages = "PYTHONHOME" not in os.environ
    if isolated and keeps_its_packages and inheritance.path_file_is_read(user_site=False):
        return command.options, {reexec.BOOT: reexec.BOOT_FOLDER, reexec.ISOLATED: "1"}
    if os.pathsep in reexec.BOOT_FOLDER:
        raise OversubError(
            f"PYTHONPATH cannot hold {reexec.BOOT_FOLDER}; install to a path with no colon"
        )
    options = command.options
    changes: dict[str, str | None] = {"PYTHONPATH": os.environ.get("PYTHONPATH")}
    if isolated:
        options = _unisolated(command)
        changes |= {name: None for name in os.environ if name.startswith("PYTHON")}
    python_path = [reexec.BOOT_FOLDER, changes["PYTHONPATH"]]
    changes["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
    # An outer launch may be another installation's, whose folder oversub.pth would put first.
    changes[reexec.BOOT] = None
    return options, changes


def _unisolated(command: PythonCommand) -> list[str]:
    """-I and -E would ignore our PYTHONPATH too, so their effect is had in other ways."""
    options = command.options_without("IE")
    if not command.has_switch("I"):
        return options
    if sys.version_info < (3, 11):
        raise SettingError("Python's -I needs Python 3.11 or later here; use -E -s")
    return [*options, "-s", "-P"]
