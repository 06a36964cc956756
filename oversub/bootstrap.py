"""Starts oversub inside the interpreter that `oversub run` became, before the program runs.

Python gets here through `_boot/sitecustomize.py`, which the launcher puts on PYTHONPATH.
"""

import json
import os
import sys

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


def report(error: OversubError) -> int:
    """Print the error's one line, and return the exit status for it."""
    if sys.stderr:
        print(f"oversub: {printable(error)}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, SettingError) else 1
