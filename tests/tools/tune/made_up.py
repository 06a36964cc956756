"""Traces of programs that never ran, whose right predictions can be worked out by hand."""

import itertools
import struct
from pathlib import Path

from oversub.tools.trace import Trace, format, model
from oversub.tools.tune import records
from oversub.tools.tune.program import read_program
from oversub.tools.tune.replay import replayer_for
from oversub.tools.tune.speeds import Speeds

MiB, GiB = 2**20, 2**30
US, MS = 1000, 1_000_000
STREAMING = records.Flag.PLAIN | records.Flag.SINGLE_PASS
TIMER_COST = 4 * US


class MadeUp(Trace):
    """A run that fitted. Its methods are the program's calls, and move its clock."""

    def __init__(self, own_memory=0):
        super().__init__(Path("made-up"), None, {records.VERSION_FACT: "1"}, ended=True)
        tiers = model.Tiers(*[0] * len(model.Tiers._fields))._replace(host=own_memory)
        self.samples = [model.Sample(0, tiers)]
        self.marks = []
        self._events = []
        self._numbers = itertools.count(1)
        self._gpu_idle_at = 0

    def events(self, kinds=None):
        return iter(self._events)

    def add(self, kind, payload):
        self._events.append((kind, self.duration_ns, payload))

    def think(self, nanoseconds):
        self.duration_ns += nanoseconds

    def mark(self):
        self.think(US)
        self.marks.append(self.duration_ns)
        self.think(US)

    def _block(self, kind, address, size, pooled):
        self.add(kind, format.BLOCK.pack(0, 0, pooled, 0, address, size))

    def allocate(self, size):
        address = next(self._numbers) << 36
        self._block(format.Kind.ALLOCATED, address, size, False)
        return address

    def free(self, address, size):
        self._block(format.Kind.FREED, address, size, False)

    def filled(self, count, size):
        arrays = [self.allocate(size) for _ in range(count)]
        for array in arrays:
            self.launch(array, takes=size // 4000, kernel=99)
        return arrays

    def hand_out(self, address, size):
        self._block(format.Kind.ALLOCATED, address, size, True)

    def take_back(self, address, size):
        self._block(format.Kind.FREED, address, size, True)

    def result(self):
        """A new small array, as a reduction writes."""
        return self.allocate(512)

    def launch(self, *words, takes, flags=0, kernel=1, threads=2**28, timed=True, on_host=0):
        self.think(10 * US)
        self._gpu_idle_at = max(self._gpu_idle_at, self.duration_ns) + takes
        number = next(self._numbers)
        shape = records.SHAPE.pack(number, kernel, threads, 1, flags, 0)
        self.add(records.Kind.SHAPE, shape + struct.pack(f"<{len(words)}Q", *words))
        if not timed:
            return self.add(records.Kind.LAUNCH, records.LAUNCH.pack(number))
        self.add(records.Kind.TIMED_LAUNCH, records.TIMED_LAUNCH.pack(number, number, US, on_host))
        self.add(records.Kind.TIMING, records.TIMING.pack(number, takes + TIMER_COST))

    def stall(self, duration):
        self.think(duration)
        self.add(format.Kind.STALLED, format.STALL.pack(duration, 0, 0))

    def move(self, route, size, duration):
        route = model.ROUTES.index(route)
        self.add(format.Kind.MOVED, format.MOVE.pack(duration, 0, size, 0, route, True))

    def remap(self, duration):
        """A move that copies nothing, and has just ended."""
        move = format.MOVE.pack(duration, 0, MiB, 0, len(model.ROUTES), False)
        self.add(format.Kind.MOVED, move + format.MOVE_TIMES.pack(0, 0, duration, 0))

    def synchronize(self):
        self.think(waited := max(self._gpu_idle_at - self.duration_ns, 0))
        self.add(records.Kind.WAIT, records.WAIT.pack(records.ALL_STREAMS, waited))

    def loop(self, step, warmup=3, steps=4):
        """Marks the steps after warm-up."""
        self.steps = steps
        for index in range(warmup + steps):
            if index == warmup:
                self.mark()
            step()
            self.synchronize()
        self.mark()
        return self

    def program(self):
        return read_program(self, 0)

    def predict(self, *choices, **speeds):
        with replayer_for(self.program(), Speeds(**speeds), self.marks) as replayer:
            return replayer.predict(choices)

    def per_step(self, choice, **speeds):
        (prediction,) = self.predict(choice, **speeds)
        assert not prediction.refusal
        totals = prediction.between(*self.marks)
        return totals._make(each / self.steps for each in totals)


def reading(count=24, size=128 * MiB, takes=40 * US, flags=0, **options):
    trace = MadeUp(**options)
    arrays = trace.filled(count, size)

    def step():
        for array in arrays:
            trace.launch(array, trace.result(), takes=takes, flags=flags)

    return trace.loop(step)


def updating(count=24, size=128 * MiB, flags=0):
    trace = MadeUp()
    arrays = trace.filled(count, size)

    def step():
        for array in arrays:
            trace.launch(array, array, takes=80 * US, flags=flags)

    return trace.loop(step)
