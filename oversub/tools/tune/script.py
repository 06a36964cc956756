"""Turns a program into the steps that native/entry/replay plays.

Each line is a letter, the nanoseconds that the program spends by itself first, and some numbers.
Memory is named by its allocation's number, or by -1 if it is the program's own host memory.

    a NAME SIZE COUNTED              allocate; if counted, it has r and d for all its arrays
    f NAME IN_ORDER                  free
    r NAME OFFSET SIZE               a pool hands out an array
    d NAME OFFSET SIZE               and takes it back
    l TIME PLAIN SINGLE_PASS THREADS (NAME OFFSET SIZE READ WRITTEN)...   launch
    c NAME OFFSET NAME OFFSET SIZE   copy to the first place from the second
    s NAME OFFSET SIZE               memset
    w COUNT                          wait for the first so many launches, copies and memsets
    h SIZE                           the program's own host memory is now this much
    m                                print how far the replay has come
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator

from oversub.config.sizes import MIB
from oversub.tools.tune import records
from oversub.tools.tune.delays import delays_by_paging
from oversub.tools.tune.gpu_queue import GpuQueue, copy_time
from oversub.tools.tune.heap import Operand
from oversub.tools.tune.kernels import KernelCosts
from oversub.tools.tune.optimizers import in_groups
from oversub.tools.tune.program import (
    Call,
    Change,
    Copy,
    Kernel,
    Launch,
    Program,
    Stall,
    Wait,
)
from oversub.tools.tune.speeds import Speeds

# In nanoseconds, for a call that found the GPU idle.
_QUICKEST_WAIT = 10_000
# In bytes a nanosecond, for copies that go through the driver's buffer.
_SLOWEST_PAGEABLE_COPY = 4
_HOST_MEMORY_STEP = 16 * MIB
_TRAITS = (records.Flag.PLAIN, records.Flag.SINGLE_PASS)


def script_of(program: Program, speeds: Speeds, marks: Iterable[int]) -> Iterator[str]:
    """`marks` are the times in the trace at which the replay should report, in order."""
    return _Writer(program, speeds, marks).lines()


class _Writer:
    """Follows the traced run's own GPU, to tell the program's time from the time that it waited."""

    def __init__(self, program: Program, speeds: Speeds, marks: Iterable[int]) -> None:
        self._program = program
        self._speeds = speeds
        self._was_paged = program.was_paged
        self._costs = KernelCosts(program, speeds)
        self._delays = delays_by_paging(program, speeds)
        self._launches: dict[tuple[Kernel, tuple[Operand, ...]], tuple[int, str]] = {}
        marked = ((time, "m", "") for time in marks)
        self._timed = deque(heapq.merge(marked, _host_memory_steps(program)))
        self._time = 0
        self._stalled = 0
        self._owed = 0
        self._queue = GpuQueue()

    def lines(self) -> Iterator[str]:
        calls = self._program.calls
        if not self._was_paged:
            calls = list(in_groups(calls))
        for index, call in enumerate(calls):
            if isinstance(call, Launch):
                time, numbers = self._launch(call)
                yield from self._step(call.time, self._delays.get(index, 0), "l", numbers)
                self._queue.add(call.stream, call.time, time)
            elif isinstance(call, Change):
                yield from self._change(call, calls[index - 1 : index + 2])
            elif isinstance(call, Stall):
                self._stalled += call.duration
            elif isinstance(call, Copy):
                yield from self._copy(call)
            else:
                yield from self._wait(call)
        yield from self._step(self._program.end, 0, "w", f" {self._queue.count}")
        yield from ("m 0\n" for _, letter, _ in self._timed if letter == "m")

    def _step(self, time: int, waited: int, letter: str, numbers: str) -> Iterator[str]:
        """A call that returned at `time`, after waiting that long for the GPU or the pager."""
        own = max(time - self._time - max(waited, self._stalled), 0) + self._owed
        while self._timed and self._timed[0][0] < time:
            due, early_letter, early_numbers = self._timed.popleft()
            before = min(max(due - self._time, 0), own)
            yield f"{early_letter} {before}{early_numbers}\n"
            own, self._time = own - before, self._time + before
        yield f"{letter} {own}{numbers}\n"
        self._time, self._stalled, self._owed = time, 0, 0

    def _change(self, change: Change, neighbours: list[Call]) -> Iterator[str]:
        letter, numbers = change
        is_slab = numbers[0] in self._program.slabs
        if letter == "a":
            numbers += (not is_slab,)
        elif letter == "f":
            numbers += (not any(isinstance(each, Wait) for each in neighbours),)
        elif is_slab:
            return
        yield f"{letter} 0{_spelled(numbers)}\n"

    def _launch(self, launch: Launch) -> tuple[int, str]:
        kernel, operands = key = launch.kernel, launch.operands
        if key not in self._launches:
            time = self._costs.time(kernel, operands)
            numbers = [time, *(bool(kernel.flags & flag) for flag in _TRAITS), kernel.threads]
            for operand, traffic in zip(operands, self._costs.traffic(*key), strict=True):
                numbers += [operand.name, operand.offset, operand.size, *traffic]
            self._launches[key] = time, _spelled(numbers)
        return self._launches[key]

    def _copy(self, copy: Copy) -> Iterator[str]:
        stalled = self._stalled
        letter, places = ("c", copy.target + copy.source) if copy.source else ("s", copy.target)
        waited = copy.duration if copy.waits else 0
        yield from self._step(copy.time, waited, letter, _spelled([*places, copy.size]))
        self._queue.add(copy.stream, copy.time - waited, copy_time(copy, self._speeds))
        if copy.waits:
            yield f"w 0 {self._queue.count}\n"
            most = _QUICKEST_WAIT + copy.size // _SLOWEST_PAGEABLE_COPY
            self._end_wait(copy.time, copy.duration - stalled, self._queue.idle_at, most)

    def _wait(self, wait: Wait) -> Iterator[str]:
        work, done_at = self._queue.awaited(wait.stream)
        yield from self._step(wait.time, wait.duration, "w", f" {work}")
        self._end_wait(wait.time, wait.duration, done_at, _QUICKEST_WAIT)

    def _end_wait(self, time: int, duration: int, work_done_at: int, most_if_paged: int) -> None:
        """What the known work does not explain of a wait is kept, unless paging may explain it."""
        self._owed = max(min(time - work_done_at, duration), 0)
        if self._was_paged:
            self._owed = min(self._owed, most_if_paged)
        self._queue.end_wait(time, work_done_at)


def _host_memory_steps(program: Program) -> Iterator[tuple[int, str, str]]:
    latest = 0
    for time, size in program.own_host_memory:
        if abs(size - latest) >= _HOST_MEMORY_STEP:
            latest = size
            yield time, "h", f" {size}"


def _spelled(numbers: Iterable[int]) -> str:
    return "".join(f" {number:d}" for number in numbers)
