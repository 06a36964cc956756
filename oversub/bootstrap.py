"""Starts oversub inside the interpreter that `oversub run` became, before the program runs.

Python gets here through `_boot/sitecustomize.py`, which the launcher puts on PYTHONPATH.
"""

import json
import os
import sys
from importlib.machinery import PathFinder

from oversub import settings
from oversub.errors import OversubError, SettingError
from oversub.wording import printable

HANDOVER = "_OVERSUB_LAUNCH"


def take_handover() -> settings.Launch | None:
    """Put the environment back as the user had it, so that child processes are plain Python."""
    if HANDOVER not in os.environ:
        return None
    originals, launch = json.loads(os.environ.pop(HANDOVER))
    for name, value in originals.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return settings.Launch.from_json(launch)


def start(launch: settings.Launch) -> None:
    from oversub import runtime

    settings.adopt(launch)
    try:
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
