"""Measures the bus and the disk, in a process of its own so that the harness holds no context."""

from __future__ import annotations

import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

COPY_SIZE = 256 * 2**20
FILE_SIZE = 2**30
BLOCK_SIZE = 32 * 2**20


@dataclass(frozen=True)
class Links:
    """Bytes a second. `both_ways` is each direction's speed while the other runs too."""

    to_device: float
    to_host: float
    both_ways: float
    disk_write: float
    disk_read: float


def measure(spill_dir: Path) -> Links:
    done = subprocess.run(
        [sys.executable, __file__, str(spill_dir)], capture_output=True, text=True, timeout=90
    )
    if done.returncode:
        raise RuntimeError(f"the links could not be measured:\n{done.stderr}")
    return Links(**json.loads(done.stdout))


def _bus_speeds() -> dict[str, float]:
    import cupy as cp

    pinned = [cp.cuda.alloc_pinned_memory(COPY_SIZE) for _ in range(2)]
    device = [cp.cuda.alloc(COPY_SIZE) for _ in range(2)]
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(2)]

    def upload() -> None:
        device[0].copy_from_host_async(pinned[0].ptr, COPY_SIZE, streams[0])

    def download() -> None:
        device[1].copy_to_host_async(pinned[1].ptr, COPY_SIZE, streams[1])

    def speed(*copies: Callable[[], None]) -> float:
        repeats = 4
        start = time.perf_counter()
        for copy in copies * repeats:
            copy()
        for stream in streams:
            stream.synchronize()
        return repeats * COPY_SIZE / (time.perf_counter() - start)

    kinds = {"to_device": [upload], "to_host": [download], "both_ways": [upload, download]}
    return {name: max(speed(*copies) for _ in range(4)) for name, copies in kinds.items()}


def _disk_speeds(spill_dir: str) -> dict[str, float]:
    """The better of one request at a time and four, since disks differ in which they prefer."""
    with tempfile.TemporaryFile(dir=spill_dir) as file:
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, FILE_SIZE)
    noise = os.urandom(BLOCK_SIZE)  # some disks skip zeros
    buffers = [mmap.mmap(-1, BLOCK_SIZE, flags=mmap.MAP_PRIVATE) for _ in range(4)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(noise)

    def speed(transfer: Callable[[int, list[mmap.mmap], int], int], lanes: int) -> float:
        def lane(index: int) -> int:
            offsets = range(index * BLOCK_SIZE, FILE_SIZE, lanes * BLOCK_SIZE)
            return sum(transfer(descriptor, [buffers[index]], offset) for offset in offsets)

        start = time.perf_counter()
        with ThreadPoolExecutor(lanes) as pool:
            moved = sum(pool.map(lane, range(lanes)))
        return moved / (time.perf_counter() - start)

    kinds = {"disk_write": os.pwritev, "disk_read": os.preadv}
    return {name: max(speed(transfer, 1), speed(transfer, 4)) for name, transfer in kinds.items()}


if __name__ == "__main__":
    print(json.dumps(_bus_speeds() | _disk_speeds(sys.argv[1])))
