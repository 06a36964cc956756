"""How fast the machine in a replay is, and where each figure comes from."""

import dataclasses
from dataclasses import dataclass, field

from oversub.config.sizes import MIB
from oversub.tools.trace.paging import Move
from oversub.tools.tune import records
from oversub.tools.tune.program import Launch, Program

_GB = 1e9
# Of each direction's speed, what is left while the other is busy too.
_BOTH_WAYS = 0.88
# What kernels reach of the speed of the GPU's memory.
_OF_PEAK = 0.85
_LEAST_MOVES = 16
_SMALLEST_TIMED = 16 * MIB
# In nanoseconds: what a move takes beside its copy, at best.
_LEAST_MOVE_TIME = 200_000


@dataclass(frozen=True)
class Speeds:
    """Rates are in bytes a second, and times in seconds. The defaults were measured on an H200 with
    PCIe 5 in a virtual machine."""

    bus: float = 55 * _GB
    disk_read: float = 2.8 * _GB
    disk_write: float = 2.8 * _GB
    gpu_memory: float = 4000 * _GB
    """At which a kernel goes through data that is on the GPU."""
    kernel_one_way: float = 0.92
    """The share of the bus's speed at which a kernel reads or writes host memory."""
    kernel_both_ways: float = 0.75
    pinning: float = 4 * _GB
    """For the first use of each host frame."""
    host_mapping: float = 67 * _GB
    """Mapping host memory costs more, in proportion to its size."""
    cpu_mapping: float = 6.7 * _GB
    """To map a host frame for the disk, and again to unmap it."""
    map: float = 30e-6
    map_under_load: float = 60e-6
    """While the bus carries data to the GPU."""
    unmap: float = 50e-6
    time_slice: float = 1e-3
    """How long mapping waits, at most, for copies to the host to pause."""
    driver_lock: float = 20e-6
    """For how much of a remap the program's calls are held up."""
    paging_call: float = 3e-6
    """What each call takes longer once data has left the GPU."""
    wake_up: float = 50e-6
    """From when a thread is woken until it runs."""
    transfer_start: float = 20e-6
    origins: dict[str, str] = field(default_factory=dict, compare=False)
    """For each rate that is no default: "trace" or "option"."""

    def numbers(self) -> dict[str, float]:
        numbers = dataclasses.asdict(self)
        del numbers["origins"]
        return numbers | {"bus_both_ways": self.bus * _BOTH_WAYS}


def choose_speeds(program: Program, bus: float | None, disk: float | None) -> Speeds:
    """Options come first, then what the trace shows, then the defaults."""
    traced = {
        "bus": _bus_speed(program),
        "disk_read": _disk_speed(program.moves, "from_spill"),
        "disk_write": _disk_speed(program.moves, "to_spill"),
        "gpu_memory": _gpu_memory_speed(program),
    }
    given = {"bus": bus, "disk_read": disk, "disk_write": disk}
    rates, origins = {}, {}
    for origin, source in (("trace", traced), ("option", given)):
        for name, rate in source.items():
            if rate:
                rates[name], origins[name] = rate, origin
    return Speeds(**rates, origins=origins)


def _bus_speed(program: Program) -> float | None:
    """From the best of each kind of transfer: the others shared the bus, or waited for a remap."""
    inbound = [move for move in program.moves if move.route == "to_device"]
    alone = [
        move.size * 1e9 / max(time - _LEAST_MOVE_TIME, time / 2, 1)
        for move in inbound
        if move.size >= _SMALLEST_TIMED and (time := move.end - move.start)
    ]
    in_stretches = [
        sum(move.size for move in inbound[first + 1 : first + _LEAST_MOVES + 1])
        * 1e9
        / max(inbound[first + _LEAST_MOVES].end - inbound[first].end, 1)
        for first in range(0, len(inbound) - _LEAST_MOVES, _LEAST_MOVES // 4)
    ]
    enough = len(alone) >= _LEAST_MOVES
    by_moves = [_quantile(rates, 0.95) for rates in (alone, in_stretches) if rates and enough]
    launches = (call for call in program.calls if isinstance(call, Launch))
    by_kernels = list(filter(None, map(_bus_speed_of_kernel, launches)))
    return max([*by_moves, *([_quantile(by_kernels, 0.7)] if by_kernels[3:] else [])], default=None)


def _bus_speed_of_kernel(launch: Launch) -> float | None:
    """If it made one pass over large arrays, and it is clear which were in host memory."""
    timing, kernel = launch.timing, launch.kernel
    if not (timing and timing.elapsed and kernel.flags & records.Flag.SINGLE_PASS):
        return None
    large = [each for each in launch.operands if each.size >= _SMALLEST_TIMED]
    on_host = min(timing.operands_on_host / max(sum(each.size for each in large), 1), 1)
    if not large or timing.operands_on_host < _SMALLEST_TIMED or (large[1:] and on_host < 1):
        return None
    read = sum(each.size for each in large if each.is_read)
    written = sum(each.size for each in large if each.is_written)
    both_ways = min(read, written) / max(read, written, 1)
    share = Speeds.kernel_one_way * (1 - both_ways) + Speeds.kernel_both_ways * both_ways
    return max(read, written) * on_host * 1e9 / timing.elapsed / share


def _quantile(values: list[float], share: float) -> float:
    return sorted(values)[int(len(values) * share)]


def _disk_speed(moves: list[Move], route: str) -> float | None:
    """Bytes over the time for which the disk served them. Moves that overlap share it evenly."""
    if sum(move.route == route for move in moves) < _LEAST_MOVES:
        return None
    edges = sorted(
        (time, change, move.route == route)
        for move in moves
        if move.route in ("to_spill", "from_spill")
        for time, change in ((move.start, 1), (move.end, -1))
    )
    busy, under_way, ours, previous = 0.0, 0, 0, 0
    for time, change, is_ours in edges:
        if ours > 0 and under_way > 0:
            busy += (time - previous) * ours / under_way
        under_way, ours, previous = under_way + change, ours + change * is_ours, time
    return sum(move.size for move in moves if move.route == route) * 1e9 / max(busy, 1)


def _gpu_memory_speed(program: Program) -> float | None:
    peak = program.trace.facts.get(f"gpu.{program.device}.memory_speed", "")
    return int(peak) * _OF_PEAK if peak.isdecimal() and len(peak) < 20 else None
