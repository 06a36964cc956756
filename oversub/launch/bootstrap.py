"""Starts oversub before the program runs: in the interpreter that `oversub run` executed, or in a
child that inherits it. Python gets here through `_boot/sitecustomize.py`.
"""

import os
import sys
from typing import Any

from oversub.config import resolution
from oversub.config.wording import printable
from oversub.errors import OversubError, SettingError


def start(launch: Any) -> None:
    """`launch` is the settings of `oversub run`, or None in a child, for which errors pass."""
    from oversub.launch import inheritance, lifecycle

    if launch is None:
        lifecycle.start_with({})
        return
    try:
        inheritance.receive()
        resolution.adopt(resolution.Preset.from_json(launch))
        lifecycle.start(resolution.resolve())
    except OversubError as error:
        os._exit(report(error))


def report(error: OversubError) -> int:
    """Print the error's one line, and return the exit status for it."""
    if sys.stderr:
        print(f"oversub: {printable(error)}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, SettingError) else 1
