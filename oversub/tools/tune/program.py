"""What a traced program did on one GPU, in terms that hold under any budget."""

import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from oversub.config.sizes import MIB
from oversub.tools.trace import Trace, TraceError, format, model
from oversub.tools.trace.paging import Move, move_of, stall_of
from oversub.tools.tune import records
from oversub.tools.tune.heap import Block, Heap, Operand

# Reading more would take longer than the replays.
MOST_EVENTS = 1_500_000

_GPU, _POOL = model.MEMORIES.index("gpu"), model.MEMORIES.index("pool")
_ELEMENTWISE = int(records.Flag.PLAIN | records.Flag.SINGLE_PASS)
# The pager is not told of a pool's arrays up to this size.
_LARGEST_UNREPORTED = MIB


class Kernel(NamedTuple):
    function: int
    threads: int
    flags: int


@dataclass(slots=True)
class Launch:
    time: int
    kernel: Kernel
    operands: tuple[Operand, ...]
    stream: int
    timing: "Timing | None" = None


@dataclass(slots=True)
class Timing:
    in_driver: int
    operands_on_host: int
    elapsed: int | None = None


class Place(NamedTuple):
    name: int
    offset: int


HOST = Place(-1, 0)


class Copy(NamedTuple):
    time: int
    target: Place
    source: Place | None
    """None for a memset."""
    size: int
    stream: int
    duration: int
    waits: bool


class Wait(NamedTuple):
    time: int
    stream: int
    duration: int


class Stall(NamedTuple):
    time: int
    duration: int


class Change(NamedTuple):
    """A step of the script that allocates, frees, or passes on a pool's news."""

    letter: str
    numbers: tuple[int, ...]


Call = Launch | Copy | Wait | Stall | Change


@dataclass
class Program:
    """Times are in nanoseconds from the trace's start, and are those at which calls returned."""

    trace: Trace
    device: int
    calls: list[Call] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    """Those that copied data."""
    remaps: list[tuple[int, int]] = field(default_factory=list)
    """From when until when the driver was mapping or pinning memory, in no order."""
    slabs: set[int] = field(default_factory=set)
    """The allocations that hold small arrays, whose pools tell the pager nothing."""
    peak: int = 0
    """The most paged memory that was allocated, the pools' caches included."""
    end: int = 0
    cut_by: str = ""
    """Why `end` is before the end of the run, if it is."""

    @property
    def was_paged(self) -> bool:
        return bool(self.moves) or any(
            isinstance(call, Launch) and call.timing and call.timing.operands_on_host
            for call in self.calls
        )

    @property
    def call_times(self) -> list[int]:
        return [call.time for call in self.calls if isinstance(call, Launch | Copy | Wait)]

    @property
    def own_host_memory(self) -> list[tuple[int, int]]:
        """Over time, without the GPU data that was kept there."""
        return [
            (sample.time, max(sample.tiers.host - sample.tiers.host_chunks, 0))
            for sample in self.trace.samples
            if sample.time <= self.end
        ]


def gpu_use(trace: Trace) -> Counter[int]:
    """For each GPU, about the most that was allocated on it."""
    use: Counter[int] = Counter()
    for owner, holder in trace.holders.items():
        if owner.memory in (_GPU, _POOL) and not owner.pooled and holder.most:
            use[owner.device] += holder.most
    return use


def read_program(
    trace: Trace, device: int, most_events: int | None = None, follows_writes: bool = True
) -> Program:
    """Without `follows_writes`, a launch that repeats keeps its first operands, which is quick."""
    version = trace.facts.get(records.VERSION_FACT)
    if version is None:
        raise TraceError(trace.path, "has no record of GPU calls, so there is nothing to replay")
    if version != str(records.VERSION):
        raise TraceError(
            trace.path,
            f"records its calls in version {version}, and this oversub replays version "
            f"{records.VERSION}; upgrade oversub",
        )
    try:
        return _Reader(Program(trace, device), follows_writes).read(most_events or MOST_EVENTS)
    except (struct.error, KeyError, IndexError):
        raise TraceError(trace.path, "is damaged: a record of a GPU call is malformed") from None


class _Reader:
    def __init__(self, program: Program, follows_writes: bool) -> None:
        self._program = program
        self._follows_writes = follows_writes
        self._first_operands: dict[int, tuple[Operand, ...]] = {}
        self._calls = program.calls
        self._heap = Heap()
        self._shapes: dict[int, tuple[Kernel, int, tuple[int, ...]] | None] = {}
        self._timings: dict[int, Timing] = {}
        self._operand_lists: dict[tuple[Operand, ...], tuple[Operand, ...]] = {}
        self._handlers: dict[int, Callable[[int, bytes], object]] = {
            format.Kind.ALLOCATED: self._allocated,
            format.Kind.FREED: self._freed,
            format.Kind.MOVED: self._moved,
            format.Kind.STALLED: self._stalled,
            records.Kind.SHAPE: self._shape,
            records.Kind.LAUNCH: self._launch,
            records.Kind.TIMED_LAUNCH: self._timed_launch,
            records.Kind.TIMING: self._timing,
            records.Kind.COPY: self._copy,
            records.Kind.WAIT: self._wait,
        }

    def read(self, most_events: int) -> Program:
        program, trace = self._program, self._program.trace
        for count, (kind, time, payload) in enumerate(trace.events()):
            program.end = time
            if kind == records.Kind.END:
                program.cut_by = "its calls filled their third of trace_limit"
                break
            if count == most_events:
                program.cut_by = f"at most {most_events:,} events are replayed"
                break
            if handler := self._handlers.get(kind):
                handler(time, payload)
        else:
            if trace.dropped_events:
                program.cut_by = "the trace reached trace_limit"
            elif trace.missing_bytes or trace.write_error:
                program.cut_by = "the end of the trace is missing"
            else:
                program.end = max(program.end, trace.duration_ns)
        program.peak = self._heap.peak
        return program

    def _block(self, payload: bytes) -> tuple[bool, int, int] | None:
        _, memory, pooled, device, address, size = format.BLOCK.unpack_from(payload)
        is_ours = memory in (_GPU, _POOL) and device == self._program.device
        return (pooled, address, size) if is_ours else None

    def _allocated(self, time: int, payload: bytes) -> None:
        if not (block := self._block(payload)):
            return
        pooled, address, size = block
        if not pooled:
            if (name := self._heap.allocate(address, size).name) >= 0:
                self._calls.append(Change("a", (name, size)))
        else:
            self._tell_pager("r", self._heap.hand_out(address, size))

    def _freed(self, time: int, payload: bytes) -> None:
        if not (block := self._block(payload)):
            return
        pooled, address, _ = block
        if not pooled:
            if (freed := self._heap.free(address)) and freed.name >= 0:
                self._calls.append(Change("f", (freed.name,)))
        else:
            self._tell_pager("d", self._heap.take_back(address))

    def _tell_pager(self, letter: str, array: Block | None) -> None:
        if not array or array.name < 0:
            return
        if array.size <= _LARGEST_UNREPORTED:
            self._program.slabs.add(array.name)
        else:
            self._calls.append(Change(letter, (array.name, array.offset, array.size)))

    def _moved(self, time: int, payload: bytes) -> None:
        if (move := move_of(time, payload)).device != self._program.device:
            return
        if move.copied:
            self._program.moves.append(move)
        self._program.remaps += [
            (start, end) for what, start, end in move.phases() if what != move.route
        ]

    def _stalled(self, time: int, payload: bytes) -> None:
        if (stall := stall_of(time, payload)).device == self._program.device:
            self._calls.append(Stall(time, stall.end - stall.start))

    def _shape(self, time: int, payload: bytes) -> None:
        number, function, threads, stream, flags, device = records.SHAPE.unpack_from(payload)
        count = (len(payload) - records.SHAPE.size) // 8
        words = struct.unpack_from(f"<{count}Q", payload, records.SHAPE.size)
        shape = Kernel(function, threads, flags), stream, words
        self._shapes[number] = shape if device == self._program.device else None

    def _launch(self, time: int, payload: bytes) -> Launch | None:
        (number,) = records.LAUNCH.unpack_from(payload)
        if not (shape := self._shapes[number]):
            return None
        kernel, stream, words = shape
        if (operands := self._first_operands.get(number)) is None:
            operands = self._heap.launch(words, bool(kernel.flags & _ELEMENTWISE))
            operands = self._operand_lists.setdefault(operands, operands)
            if not self._follows_writes:
                self._first_operands[number] = operands
        self._calls.append(launch := Launch(time, kernel, operands, stream))
        return launch

    def _timed_launch(self, time: int, payload: bytes) -> None:
        _, timer, in_driver, on_host = records.TIMED_LAUNCH.unpack_from(payload)
        if launch := self._launch(time, payload):
            launch.timing = self._timings[timer] = Timing(in_driver, on_host)

    def _timing(self, time: int, payload: bytes) -> None:
        timer, elapsed = records.TIMING.unpack_from(payload)
        if timing := self._timings.pop(timer, None):
            timing.elapsed = elapsed

    def _place(self, address: int) -> Place:
        allocation = self._heap.allocation_at(address)
        if not allocation or allocation.name < 0:
            return HOST
        return Place(allocation.name, address - allocation.address)

    def _copy(self, time: int, payload: bytes) -> None:
        target, source, size, stream, duration, waits, device = records.COPY.unpack_from(payload)
        if device != self._program.device:
            return
        self._heap.note_written(target)
        origin = self._place(source) if source else None
        self._calls.append(
            Copy(time, self._place(target), origin, size, stream, duration, bool(waits))
        )

    def _wait(self, time: int, payload: bytes) -> None:
        self._calls.append(Wait(time, *records.WAIT.unpack_from(payload)))
