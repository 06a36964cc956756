"""Explains the memory: who holds what, how it adds up, and why it ran out."""

from oversub.settings import Settings


def start(settings: Settings) -> None:
    """Call it before the hook starts. Later calls do nothing."""
