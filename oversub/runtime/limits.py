"""Decides the limits in force from readings and settings. Reads nothing and changes nothing."""

from dataclasses import dataclass

from oversub.config.settings import Settings
from oversub.config.sizes import GIB, LARGEST_SIZE, MIB
from oversub.runtime.machine import Reading, Supply

# The least that a program needs beyond what it cannot move.
WORKING_ROOM = 32 * MIB

_STALL_SHARE = 0.1
_SWAP_BYTES_PER_SECOND = 4 * MIB
_CONTENTION_RISE_SECONDS = 2.0
_CONTENTION_FALL_SECONDS = 20.0


@dataclass(frozen=True)
class Held:
    """What the budget's processes hold that the kernel cannot take back by itself."""

    anonymous: int
    swapped: int = 0
    pinned: int = 0
    # The part of `anonymous` that could move to a file.
    movable: int = 0
    # The part of `pinned` that cgroups do count: managed memory, and ordinary pinned memory.
    charged_to_cgroup: int = 0


@dataclass(frozen=True)
class HostLimits:
    """Past `limit` allocations are refused, past `signal_at` the grace period starts, and past
    `end_at` the OOM killer is too near to wait for its end."""

    limit: int
    signal_at: int
    end_at: int
    cause: str


def host_limits(
    settings: Settings,
    reading: Reading,
    held: Held,
    contention: float = 0,
) -> HostLimits:
    """The least of what was asked for and of what each supply has for us."""
    bounds = [_supply_limits(settings, supply, held, contention) for supply in reading.supplies]
    total = min((supply.total for supply in reading.supplies), default=LARGEST_SIZE)
    asked = total if settings.host_budget is None else settings.host_budget.of(total)
    signal_at = asked + max(asked // 20, 2 * WORKING_ROOM)
    bounds.append(HostLimits(asked, signal_at, LARGEST_SIZE, "--host-budget"))
    tightest = min(bounds, key=lambda bound: bound.limit)
    return HostLimits(
        limit=tightest.limit,
        signal_at=min(bound.signal_at for bound in bounds),
        end_at=min(bound.end_at for bound in bounds),
        cause=tightest.cause,
    )


def _supply_limits(settings: Settings, supply: Supply, held: Held, contention: float) -> HostLimits:
    if settings.host_headroom is None:
        headroom = min(max(supply.total // 16, 48 * MIB), supply.total // 4, 2 * GIB)
    else:
        headroom = settings.host_headroom.of(supply.total)
    in_ram = (
        held.anonymous
        - held.swapped
        + (held.pinned if supply.includes_pinned else held.charged_to_cgroup)
    )
    reach = min(in_ram + supply.available, supply.total)
    limit = max(reach - headroom, 0)

    # Contention and swap squeeze what can move, but are no reason to refuse or to stop.
    if supply.available < supply.total // 2:
        limit -= int(contention * limit / 4)
    unmovable = held.anonymous - held.movable
    limit = max(limit, min(unmovable + 2 * WORKING_ROOM, reach + held.swapped - headroom))
    reach += held.swapped
    return HostLimits(
        limit, max(reach - headroom // 3, 0), max(reach - headroom // 8, 0), supply.name
    )


def next_contention(contention: float, before: Reading, after: Reading, seconds: float) -> float:
    """From 0 to 1: rises while the machine stalls on memory or swaps out, and falls slowly after.

    Available memory counts cache that others are using; these two show when that is so.
    """
    stalling = _rise(before.stalled, after.stalled) > _STALL_SHARE * seconds
    swapping = _rise(before.swap_used, after.swap_used) > _SWAP_BYTES_PER_SECOND * seconds
    if stalling or swapping:
        return min(contention + seconds / _CONTENTION_RISE_SECONDS, 1)
    return max(contention - seconds / _CONTENTION_FALL_SECONDS, 0)


def _rise(before: float | None, after: float | None) -> float:
    return 0 if before is None or after is None else after - before


def spill_limit(settings: Settings, disk_free: int, reserved: int) -> int:
    """What was asked for, as far as the disk has it; unasked, a tenth is left to others."""
    reach = disk_free + reserved
    if settings.spill_budget is None:
        return reach * 9 // 10
    return min(settings.spill_budget.of(reach), reach)
