"""How fast the machine in a replay is, and where each figure comes from."""

import dataclasses
import statistics
from dataclasses import dataclass, field

from oversub.sizes import MIB
from oversub.tune import records
from oversub.tune.program import Launch, Move, Program

_GB = 1e9
# Of each direction's speed, what is left while the other is busy too.
_BOTH_WAYS = 0.86
_LEAST_MOVES = 32
_LEAST_STREAMED = 32 * MIB


@dataclass(frozen=True)
class Speeds:
    """Rates are in bytes a second, and times in seconds. The defaults were measured on an H200 with
    PCIe 5 in a virtual machine."""

    bus: float = 55 * _GB
    disk_read: float = 2.8 * _GB
    disk_write: float = 2.8 * _GB
    gpu_memory: float = 4000 * _GB
    """At which a kernel goes through data that is on the GPU."""
    kernel_read: float = 0.75
    """The share of the bus's speed at which a kernel reads host memory."""
    kernel_write: float = 0.95
    pinning: float = 2.5 * _GB
    """For the first use of each host frame."""
    host_mapping: float = 67 * _GB
    """Mapping host memory costs more, in proportion to its size."""
    cpu_mapping: float = 6.7 * _GB
    """To map a host frame for the disk, and again to unmap it."""
    map: float = 50e-6
    map_while_loading: float = 300e-6
    """While data crosses the bus to the GPU."""
    map_while_storing: float = 1000e-6
    unmap: float = 50e-6
    wake_up: float = 30e-6
    """From when a thread is woken until it runs."""
    transfer_start: float = 10e-6
    launch_delay: float = 4e-6
    """What a launch takes longer while the driver remaps."""
    origins: dict[str, str] = field(default_factory=dict, compare=False)
    """For each rate that is no default: "trace" or "option"."""

    def numbers(self) -> dict[str, float]:
        numbers = dataclasses.asdict(self)
        del numbers["origins"]
        return numbers | {"bus_both_ways": self.bus * _BOTH_WAYS}


def choose_speeds(program: Program, bus: float | None, disk: float | None) -> Speeds:
    """Options come first, then what the trace shows, then the defaults."""
    traced = {
        "bus": _bus_speed(program.moves),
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


def _bus_speed(moves: list[Move]) -> float | None:
    """The pace of the best stretches: in others, the bus waited for the driver or the program."""
    inbound = [move for move in moves if move.route == "to_device"]
    outbound = [move for move in moves if move.route == "to_host"]
    stretch = _LEAST_MOVES // 2
    rates = []
    for first in range(0, len(inbound) - stretch, stretch // 4):
        span = inbound[first + stretch].end - inbound[first].end
        size = sum(move.size for move in inbound[first + 1 : first + stretch + 1])
        rates.append(size * 1e9 / max(span, 1))
    if len(inbound) < _LEAST_MOVES:
        return None
    best = statistics.quantiles(rates, n=20, method="inclusive")[-1]
    return best / _BOTH_WAYS if len(outbound) > 0.9 * len(inbound) else best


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
    rates = []
    for call in program.calls:
        if not isinstance(call, Launch) or not call.kernel.flags & records.Flag.SINGLE_PASS:
            continue
        if call.timing and call.timing.elapsed and not call.timing.operands_on_host:
            size = sum(each.size * (each.is_read + each.is_written) for each in call.operands)
            if size >= _LEAST_STREAMED:
                rates.append(size * 1e9 / call.timing.elapsed)
    return statistics.median(rates) if rates else None
