"""What `oversub.stats()` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from oversub._native import gpu, host
from oversub._native.attribution import devices
from oversub.config.sizes import format_size

if TYPE_CHECKING:
    from oversub.runtime.attribution.breakdown import Breakdown, Holder

_HOLDERS_SHOWN = 8
_Value = TypeVar("_Value")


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
class DiskTraffic:
    """Bytes of host arrays since the start."""

    read: int = 0
    written: int = 0

    def __bool__(self) -> bool:
        return bool(self.read or self.written)

    def describe(self) -> str:
        return f"host arrays read {format_size(self.read)} and wrote {format_size(self.written)}"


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
    devices: dict[int, Tier] = field(default_factory=dict, hash=False)
    """By CUDA's number, each GPU whose memory is paged. `device` is their total."""
    host_arrays: DiskTraffic = DiskTraffic()

    @property
    def breakdown(self) -> tuple[Breakdown, ...]:
        """Of each GPU on which the process has a context, then of the host. Read on first use."""
        from oversub.runtime.attribution import breakdown

        return self._once("_breakdown", breakdown.read_breakdown)

    @property
    def holders(self) -> tuple[Holder, ...]:
        """The lines that hold the most, largest first. Read on first use."""
        from oversub.runtime.attribution import breakdown

        return self._once("_holders", breakdown.read_holders)

    def _once(self, name: str, read: Callable[[], _Value]) -> _Value:
        """Not `cached_property`: before Python 3.12 it has a lock, which a fork may find taken."""
        value: _Value = vars(self)[name] if name in vars(self) else read()
        vars(self)[name] = value
        return value

    def __str__(self) -> str:
        sections = [_describe_tiers(self), *map(str, self.breakdown)]
        if self.holders:
            lines = map(_describe_holder, self.holders[:_HOLDERS_SHOWN])
            sections.append("\n".join(["The largest holders:", *lines]))
        return "\n\n".join(filter(None, sections))

    def _repr_html_(self) -> str:
        from oversub.runtime import statistics_html

        return statistics_html.as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def read() -> Stats:
    host.observe(ask_others=False)  # Asking can take 20 ms, and their last readings are recent.
    pager, ledger = gpu.stats(), host.usage()
    moved = pager.moved
    return Stats(
        device=Tier(pager.device_used, pager.device_peak, pager.device_limit),
        host=Tier(ledger.host.used, ledger.host.peak, ledger.host.limit),
        spill=Tier(ledger.spill.used, ledger.spill.peak, ledger.spill.limit),
        allocated=pager.allocated,
        moved=Moved(moved.to_device, moved.to_host, moved.to_spill, moved.from_spill),
        stalled_seconds=pager.stalled_seconds + ledger.stalled_seconds,
        devices={number: Tier(*figures) for number, *figures in devices()},
        host_arrays=DiskTraffic(ledger.read, ledger.written),
    )


def _describe_tiers(now: Stats) -> str:
    gpus = {f"GPU {number}": tier for number, tier in now.devices.items()}
    tiers = {
        **(gpus if len(gpus) > 1 else {"GPU": now.device}),
        "host": now.host,
        "spill file": now.spill,
    }
    lines = [
        f"{name:>12}  {format_size(tier.used)} of {format_size(tier.limit)}, "
        f"peak {format_size(tier.peak)}"
        for name, tier in tiers.items()
        if tier.limit
    ]
    paging = []
    if any(vars(now.moved).values()):
        to_device, to_host, to_spill, from_spill = map(format_size, vars(now.moved).values())
        paging.append(
            f"{to_device} to the GPU, {to_host} to the host, "
            f"{to_spill} to the file and {from_spill} back"
        )
    if now.host_arrays:
        paging.append(now.host_arrays.describe())
    if now.moved.to_host or now.host_arrays or now.stalled_seconds:
        paging.append(f"stalled {now.stalled_seconds:.2f} s")
        lines.append(f"{'moved':>12}  {'; '.join(paging)}")
    return "\n".join(["Budgets:", *lines]) if lines else ""


def _describe_holder(holder: Holder) -> str:
    gpu = f" on GPU {holder.device}" if holder.device else ""
    return f"{format_size(holder.size):>12}  {holder.what} ({holder.count}){gpu}, at {holder.where}"
