"""Explains the memory: who holds what, how it adds up, and why it ran out."""

import atexit
import functools
import os
from pathlib import Path

from oversub._native import insight as native
from oversub.config.settings import Settings


def start(settings: Settings) -> None:
    """Call it before the hook starts."""
    _start()
    native.set_host_patience(settings.stall_timeout / 12)


@functools.cache
def _start() -> None:
    standard_library = os.path.dirname(os.__file__)
    this_package = str(Path(__file__).parents[2])
    native.start([os.fsencode(folder + os.sep) for folder in (standard_library, this_package)])
    atexit.register(native.stop_reading_stacks)
