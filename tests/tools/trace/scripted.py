"""Writes traces from the specification in docs/traces.md, with none of the product's code.

Its clock is a number, so a test can script hours exactly.
"""

import struct
import zlib
from collections import defaultdict

MIB = 1 << 20
GIB = 1 << 30
SLOT = 1 << 18
GPU, POOL, PINNED, HOST = range(4)
TO_DEVICE, TO_HOST, TO_SPILL, FROM_SPILL, NO_ROUTE = *range(4), 0xFFFF
_TIERS = ["host", "host_limit", "host_peak", "host_chunks", "host_others", "swap"]
_TIERS += ["spill", "spill_limit", "spill_peak", "spill_others", "allocated"]
_TIERS += ["to_device", "to_host", "to_spill", "from_spill", "stalled"]
_TIERS += ["arrays_read", "arrays_written", "arrays_stalled", "budget_to_hold_all"]
SIGNALLED, EXITED, KILLED = range(3)


def frame(content, records):
    rest = struct.pack("<II", content, len(records)) + records
    return struct.pack("<I", zlib.crc32(rest)) + rest


def _ns(seconds):
    return round(seconds * 1e9)


def _bytes(text):
    return text if isinstance(text, bytes) else text.encode()


class Script:
    """`extra` is added to each payload of fixed size, as a later release might."""

    def __init__(self, pid=100, run=7, start=0.0, command="python\0train.py", extra=b""):
        self.pid, self.run, self.start, self.extra = pid, run, start, extra
        self.seconds = 0.0
        self.tiers = dict.fromkeys(_TIERS, 0) | {"host": 100 * MIB, "host_limit": 4 * GIB}
        self.gpus = {}
        self.log = bytearray()
        self._events = bytearray()
        self._ids = 0
        self._holders = defaultdict(lambda: [0] * 8)
        self._peaks, self._lows, self._highs = {}, {}, {}
        self.note(1, b"command\0" + _bytes(command))

    def record(self, kind, payload):
        return struct.pack("<IQ", kind | len(payload) << 8, round(self.seconds * 1e9)) + payload

    def note(self, kind, payload):
        self.log += frame(1, self.record(kind, payload))

    def _new(self, kind, payload):
        self._ids += 1
        self.note(kind, struct.pack("<I", self._ids) + payload)
        return self._ids

    def site(self, line, file="train.py", function="step", caller=0):
        file, function = self._new(2, _bytes(file)), self._new(2, _bytes(function))
        return self._new(3, struct.pack("<4I", file, line, function, caller) + self.extra)

    def message(self, text, level=0, site=0):
        self.note(4, struct.pack("<II", level, site) + _bytes(text))

    def fate(self, pid, what, number):
        self.note(13, struct.pack("<3I", pid, what, number) + self.extra)

    def breakdown(self, device, *parts):
        """A part is its label, size, basis and detail."""
        payload = struct.pack("<i", device)
        for label, size, basis, detail in parts:
            label, detail = _bytes(label), _bytes(detail)
            payload += struct.pack("<qBHH", size, basis, len(label), len(detail)) + label + detail
        self.note(5, payload)

    def event(self, seconds, kind, payload):
        self.seconds = seconds
        self._events += self.record(kind, payload)
        if len(self._events) > SLOT:
            self._flush_events()

    def _flush_events(self):
        if self._events:
            self.log += frame(2, bytes(self._events))
        self._events.clear()

    def move(self, start, end, route, transfer=None, remapping=0, pinning=0, copied=True, gpu=0):
        """Without `transfer`, the record is as the first releases wrote it."""
        payload = struct.pack("<3QiHH", _ns(end - start), 4096, MIB, gpu, route, copied)
        if transfer:
            times = transfer[0] - start, transfer[1] - start, remapping, pinning
            payload += struct.pack("<4Q", *map(_ns, times))
        self.event(end, 66, payload)

    def stall(self, start, end, *causes):
        payload = struct.pack(f"<QQq{len(causes)}Q", _ns(end - start), MIB, 0, *map(_ns, causes))
        self.event(end, 67, payload)

    def record_calls(self):
        self.note(1, b"calls.version\0" + b"1")
        self.hold(self.site(1), MIB)

    def launch(self, seconds, function=1, takes=None, on_host=0):
        """`takes` makes it a timed one. A timer adds 4 microseconds."""
        self._ids += 1
        self.event(seconds, 128, struct.pack("<4QIi", self._ids, function, 256, 1, 0, 0))
        if takes is None:
            return self.event(seconds, 129, struct.pack("<Q", self._ids))
        self.event(seconds, 130, struct.pack("<4Q", self._ids, self._ids, 1000, on_host))
        self.event(seconds, 131, struct.pack("<2Q", self._ids, _ns(takes) + 4000))

    def wait(self, start, end):
        self.event(end, 133, struct.pack("<2Q", 0, _ns(end - start)))

    def hold(self, site, size, memory=GPU, pooled=False):
        """From now on, the site holds one block of this size, or none."""
        holder = self._holders[site, memory, pooled, 0 if memory <= POOL else -1]
        grew = size > holder[0]
        holder[:2] = size, int(size > 0)
        holder[4:7] = max(holder[4], size), holder[5] + size * grew, holder[6] + grew
        self._lows[memory] = min(self._lows.get(memory, 0), self._total(memory))
        self._highs[memory] = max(self._highs.get(memory, 0), self._total(memory))
        if self._total(memory) > self._peaks.get(memory, (0, 0))[0]:
            self._peaks[memory] = self._total(memory), round(self.seconds * 1e9)
            for owner, each in self._holders.items():
                if owner[1] == memory:
                    each[2:4] = each[:2]

    def _total(self, memory):
        return sum(each[0] for owner, each in self._holders.items() if owner[1] == memory)

    def _reading(self):
        for tier in ("host", "spill"):
            self.tiers[f"{tier}_peak"] = max(self.tiers[f"{tier}_peak"], self.tiers[tier])
        payloads = [(6, struct.pack(f"<{len(self.tiers)}Q", *self.tiers.values()))]
        for device, (used, limit) in self.gpus.items():
            payloads.append((7, struct.pack("<q3Q", device, used, limit, used)))
        for memory, peak in self._peaks.items():
            bounds = self._lows[memory], self._highs[memory]
            payloads.append((8, struct.pack("<5Q", memory, *bounds, *peak)))
            self._lows[memory] = self._highs[memory] = self._total(memory)
        return b"".join(self.record(kind, payload + self.extra) for kind, payload in payloads)

    def sample(self, after=0.01, **tiers):
        self.seconds += after
        self.tiers |= tiers
        held = (struct.pack("<IB?hQ", *owner, each[0]) for owner, each in self._holders.items())
        self.log += frame(1, self._reading() + self.record(9, b"".join(held)))

    def write(self, path, ended=True, version=1):
        self._flush_events()
        clock = 1_800_000_000 * 10**9 + round(self.start * 1e9)
        fields = b"\x89OVTRACE", version, SLOT, self.run, clock, 0, 256 * MIB, self.pid, 1
        header = struct.pack("<8sIIQQQQII4x", *fields)
        header += struct.pack("<I", zlib.crc32(header))
        state = self._reading()
        for owner, each in self._holders.items():
            state += self.record(10, struct.pack("<IB?h8Q", *owner, *each) + self.extra)
        size = len(header) + 2 * SLOT + len(self.log)
        state += self.record(11, struct.pack("<8QII", 1, size, *[0] * 6, ended, 0) + self.extra)
        path.write_bytes(header + frame(3, state).ljust(2 * SLOT, b"\0") + self.log)
        return path


def stepping_job(**process):
    """After a second's start-up, ten steps of 100 ms that each load, compute and write back."""
    job = Script(**process)
    job.record_calls()
    for step in range(10):
        at = 1 + step / 10
        job.move(at, at + 0.05, TO_DEVICE, (at + 0.005, at + 0.045), remapping=0.01)
        job.stall(at, at + 0.05, 0.04, 0, 0, 0.008, 0)
        job.launch(at + 0.05, takes=None if step % 3 else 0.03)
        job.wait(at + 0.05, at + 0.08)
        job.move(at + 0.075, at + 0.1, TO_HOST, (at + 0.08, at + 0.1), pinning=0.005)
    job.sample(0.5)
    return job


def paging_job(name="train.py", **process):
    """Ten seconds in which one line leaks, through all tiers, until memory runs out."""
    job = Script(**process)
    main = job.site(40, name, "<module>")
    weights, batch = job.site(12, name, "load", main), job.site(27, name, name, main)
    history = job.site(31, name, "step", main)
    for step in range(1, 501):
        job.hold(weights, 3 * GIB, pooled=True)
        job.hold(batch, 128 * MIB * (step // 5 % 4), pooled=True)
        job.hold(history, step * 4 * MIB, pooled=True)
        job.hold(weights, 3 * GIB + 400 * MIB + step * 4 * MIB, POOL)
        job.hold(main, 64 * MIB, PINNED)
        job.gpus[0] = min(step * 100 * MIB, 2 * GIB), 2 * GIB
        chunks = min(step * 8 * MIB, 2 * GIB)
        late = max(step - 300, 0)
        job.sample(
            0.02,
            host=GIB + chunks,
            host_chunks=chunks,
            swap=late * MIB // 8,
            spill=late * 8 * MIB,
            spill_limit=4 * GIB,
            to_device=step * 200 * MIB,
            to_host=step * 100 * MIB,
            to_spill=late * 16 * MIB,
            from_spill=late * 8 * MIB,
            stalled=step * 5_000_000,
        )
    job.breakdown(
        0,
        ("GPU 0", 3 * GIB, 3, "nvidia-smi"),
        ("live arrays", 2 * GIB, 0, ""),
        ("kernels' stack", 600 * MIB, 1, name),
        ("remainder", 424 * MIB, 2, ""),
    )
    job.message(name, level=2, site=history)
    return job


def thrashing_job(job=None, waits=0.8):
    """Ten seconds with no GPU, in which 1 GiB of host arrays is read again and again."""
    job = job or Script()
    job.hold(job.site(7), GIB, HOST)
    for step in range(1, 1001):
        waited = _ns(step * waits / 100)
        traffic = {"arrays_read": step * 20 * MIB, "arrays_written": step * MIB}
        job.sample(spill=GIB, spill_limit=4 * GIB, stalled=waited, arrays_stalled=waited, **traffic)
    return job
