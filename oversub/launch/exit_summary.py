"""The summary at exit. The first process of a launch group prints one for the whole group."""

from dataclasses import replace

from oversub._native import attribution, gpu, host, launch_group
from oversub.config.settings import Settings
from oversub.config.sizes import format_size
from oversub.runtime import statistics


def text(settings: Settings) -> str | None:
    if settings.observe:
        return attribution.closing_report()
    return _summary(budget_is_named=settings.budget_name is not None)


def _summary(budget_is_named: bool) -> str | None:
    """None if nothing has spilled, or if another process prints the summary."""
    launch_group.report()
    if not launch_group.is_head():
        # One that outlives the first prints its own.
        spilled = gpu.stats().spilled or host.usage().spill.own_peak
        is_due = spilled and not launch_group.head_is_alive()
        return _describe_peaks(statistics.read()) if is_due else None
    group, own = launch_group.tally(), statistics.read()
    # A child that was killed has not reported. A named budget's peak may be another launch's.
    if not group.spilled and (budget_is_named or not own.spill.peak):
        return None
    together = replace(
        own,
        device=statistics.Tier(0, group.device_peak, group.device_limit),
        stalled_seconds=max(own.stalled_seconds, group.stalled_seconds),
        host_arrays=statistics.DiskTraffic(group.arrays_read, group.arrays_written),
    )
    line = _describe_peaks(together)
    if group.gpu_users > 1:
        line += f" (GPU and stall: the most of any of {group.gpu_users} processes)"
    return line


def _describe_peaks(now: statistics.Stats) -> str:
    tiers = {"GPU": now.device, "host": now.host, "spill file": now.spill}
    peaks = ", ".join(
        f"{name} {_peak_of(tier)}" for name, tier in tiers.items() if tier.limit or tier.peak
    )
    traffic = f"{now.host_arrays.describe()}; " if now.host_arrays else ""
    return f"peak use: {peaks}; {traffic}stalled {now.stalled_seconds:.2f} s"


def _peak_of(tier: statistics.Tier) -> str:
    peak, limit = format_size(tier.peak), format_size(tier.limit)
    if tier.peak > tier.limit and peak != limit:
        return f"{peak} (the limit is now {limit})"
    return f"{peak} of {limit}"
