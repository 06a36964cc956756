"""Starts oversub before the program runs: in the interpreter that `oversub run` became, or in a
child that inherits it. Python gets here through `_boot/sitecustomize.py`.
"""

import os
import sys
from importlib.machinery import PathFinder
from typing import Any

from oversub import settings
from oversub.errors import OversubError, SettingError
from oversub.wording import printable


def start(launch: Any) -> None:
    """`launch` is what `oversub run` handed over, or None in a child, for which errors pass."""
    from oversub import inheritance, runtime

    if launch is None:
        runtime.start_with({})
        return
    try:
        inheritance.receive()
        settings.adopt(settings.Launch.from_json(launch))
        runtime.start(settings.resolve())
    except OversubError as error:
        os._exit(report(error))


def yield_module_names(names: set[str]) -> None:
    """A signal.py beside the script must win, as it would had we not imported Python's first."""
    if getattr(sys.flags, "safe_path", False):
        return
    try:
        folder = _program_folder()
    except OSError:  # The current folder is gone.
        return
    for name in names - {"oversub"}:
        ours = getattr(sys.modules.get(name), "__spec__", None)
        if "." in name or ours is None or not ours.has_location:
            continue
        theirs = PathFinder.find_spec(name, [folder])
        if theirs and theirs.origin not in (None, ours.origin):
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]


def _program_folder() -> str:
    """What Python is about to put at the front of sys.path."""
    if sys.argv[0] in ("", "-", "-c", "-m"):
        return os.getcwd()
    path = os.path.realpath(sys.argv[0])
    return path if os.path.isdir(path) else os.path.dirname(path)


def report(error: OversubError) -> int:
    """Print the error's one line, and return the exit status for it."""
    if sys.stderr:
        print(f"oversub: {printable(error)}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, SettingError) else 1
