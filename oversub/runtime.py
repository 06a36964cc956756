"""Starts oversub in this process."""

from oversub import spill_dir
from oversub.governor import Governor
from oversub.settings import Settings


def start(settings: Settings) -> None:
    Governor(settings, spill_dir.choose(settings.spill_dir)).start()
