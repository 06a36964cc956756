"""Explains the memory: who holds what, how it adds up, and why it ran out."""

import os
from pathlib import Path

from oversub._native import attribution as native
from oversub.config.settings import Settings


def start(settings: Settings) -> None:
    """Call it before the hook starts."""
    standard_library = os.path.dirname(os.__file__)
    this_package = str(Path(__file__).parents[2])
    native.start([os.fsencode(folder + os.sep) for folder in (standard_library, this_package)])
    native.set_host_patience(settings.stall_timeout / 12)


def stop() -> None:
    """Call it before Python takes its frames apart."""
    native.stop_reading_stacks()
