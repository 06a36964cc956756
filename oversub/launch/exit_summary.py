"""What is said at exit. The process that started the others sums up for all of them."""

from dataclasses import replace

from oversub._native import family, gpu, host, insight
from oversub.config.settings import Settings
from oversub.runtime import statistics


def last_words(settings: Settings) -> str | None:
    if settings.observe:
        return insight.closing_report()
    return _summary(budget_is_named=settings.budget_name is not None)


def _summary(budget_is_named: bool) -> str | None:
    """None if nothing has spilled, or if it is for another process to say."""
    family.report()
    if not family.is_head():
        # One that outlives the rest speaks for itself.
        spilled = gpu.stats().spilled or host.usage().spill.own_peak
        return statistics.summary() if spilled and not family.head_is_alive() else None
    tally, own = family.tally(), statistics.read()
    # A child that was killed has not reported. A named budget's peak may be another launch's.
    if not tally.spilled and (budget_is_named or not own.spill.peak):
        return None
    together = replace(
        own,
        device=statistics.Tier(0, tally.device_peak, tally.device_limit),
        stalled_seconds=max(own.stalled_seconds, tally.stalled_seconds),
    )
    line = statistics.describe_peaks(together)
    if tally.gpu_users > 1:
        line += f" (GPU and stall: the most of any of {tally.gpu_users} processes)"
    return line
