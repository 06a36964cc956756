"""The summary at exit. The process that started the others says it, once for all of them."""

from dataclasses import replace

from oversub import statistics
from oversub._native import family, gpu


def summary() -> str | None:
    """None if nothing has spilled, or if it is for another process to say."""
    family.report()
    if not family.is_head():
        # One that outlives the rest speaks for itself.
        alone = not family.head_is_alive() and gpu.stats().spilled
        return statistics.summary() if alone else None
    tally, own = family.tally(), statistics.read()
    if not tally.spilled and not tally.spill_peak:
        return None
    together = replace(
        own,
        device=statistics.Tier(0, tally.device_peak, tally.device_limit),
        spill=replace(own.spill, peak=tally.spill_peak),
        stalled_seconds=max(own.stalled_seconds, tally.stalled_seconds),
    )
    line = statistics.describe_peaks(together)
    if tally.gpu_users > 1:
        line += f" (GPU and stall: the most of any of {tally.gpu_users} processes)"
    return line


def breakdown() -> str | None:
    return None
