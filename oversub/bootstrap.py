"""Starts oversub before the program runs: in the interpreter that `oversub run` became, or in a
child that inherits it. Python gets here through `_boot/sitecustomize.py`.
"""

import os
import sys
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


def report(error: OversubError) -> int:
    """Print the error's one line, and return the exit status for it."""
    if sys.stderr:
        print(f"oversub: {printable(error)}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, SettingError) else 1
