"""What `oversub.stats()` returns, and the summary at exit."""

from dataclasses import dataclass
from typing import Any

from oversub._native import gpu, host
from oversub.sizes import format_size


@dataclass(frozen=True)
class Tier:
    """In bytes."""

    used: int
    peak: int
    limit: int


@dataclass(frozen=True)
class Moved:
    """Bytes of GPU data copied between tiers since the start."""

    to_device: int
    to_host: int
    to_spill: int
    from_spill: int


@dataclass(frozen=True)
class Stats:
    device: Tier
    """All zero until the first GPU allocation."""
    host: Tier
    spill: Tier
    allocated: int
    """Bytes of paged and managed memory that the program holds, its pools' caches included."""
    moved: Moved
    stalled_seconds: float
    """How long GPU calls have waited for their operands, and the program for the disk."""

    def _repr_html_(self) -> str:
        from oversub.notebook import table

        return table.as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from oversub.notebook import table

        printer.text(table.as_text(self))


def read() -> Stats:
    host.observe()
    pager, ledger = gpu.stats(), host.usage()
    moved = pager.moved
    return Stats(
        device=Tier(pager.device_used, pager.device_peak, pager.device_limit),
        host=Tier(ledger.host.used, ledger.host.peak, ledger.host.limit),
        spill=Tier(ledger.spill.used, ledger.spill.peak, ledger.spill.limit),
        allocated=pager.allocated,
        moved=Moved(moved.to_device, moved.to_host, moved.to_spill, moved.from_spill),
        stalled_seconds=pager.stalled_seconds + ledger.paused_seconds,
    )


def summary() -> str | None:
    """None if nothing has spilled."""
    now = read()
    if not gpu.stats().spilled and not now.spill.peak:
        return None
    return describe_peaks(now)


def describe_peaks(now: Stats) -> str:
    tiers = {"GPU": now.device, "host": now.host, "spill file": now.spill}
    peaks = ", ".join(
        f"{name} {_peak_of(tier)}" for name, tier in tiers.items() if tier.limit or tier.peak
    )
    return f"peak use: {peaks}; stalled {now.stalled_seconds:.2f} s"


def _peak_of(tier: Tier) -> str:
    peak, limit = format_size(tier.peak), format_size(tier.limit)
    if tier.peak > tier.limit and peak != limit:
        return f"{peak} (the limit is now {limit})"
    return f"{peak} of {limit}"
