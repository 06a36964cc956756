"""Memory use as the machine sees it. Nothing else may run meanwhile."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import platform
import re
import subprocess
import threading
import time
from importlib import metadata
from pathlib import Path
from typing import Any

PERIOD = 0.025
PAGE_DESCRIPTOR_SIZE = 64
LESS_THAN_A_CONTEXT = 64 * 2**20
PACKAGES = "cupy-cuda12x cupy-cuda13x torch transformers peft accelerate diffusers dask-cuda jax"


@functools.cache
def _nvml() -> tuple[Any, Any]:
    import pynvml

    pynvml.nvmlInit()
    return pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)


def gpu_name() -> str | None:
    import pynvml

    try:
        nvml, gpu = _nvml()
    except pynvml.NVMLError:
        return None
    return f"{nvml.nvmlDeviceGetName(gpu)}, driver {nvml.nvmlSystemGetDriverVersion()}"


def machine() -> str:
    """The rest of the hardware, and the software that matters."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}",
        f"Linux {platform.release().partition('-')[0]}",
        f"Python {platform.python_version()}",
    ]
    for package in PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return ", ".join(parts)


def commit() -> str:
    """The checkout's, or nothing in a copy that git does not know."""
    command = "git describe --always --dirty"
    done = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True)
    return done.stdout.decode().strip()


def device_use() -> int:
    nvml, gpu = _nvml()
    return nvml.nvmlDeviceGetMemoryInfo(gpu).used


def meminfo() -> dict[str, int]:
    fields = re.findall(r"(\S+):\s+(\d+) kB", Path("/proc/meminfo").read_text())
    return {name: int(kib) * 1024 for name, kib in fields}


def host_use() -> int:
    """RAM in use, up to a constant. RSS would miss the driver's pinned pages.

    It rises as MemAvailable falls, with two corrections. A virtual machine may be given more RAM
    while it runs, and spends a descriptor on each new page. And free pages on the per-CPU lists,
    which can be gigabytes, are missing from MemAvailable.
    """
    memory = meminfo()
    descriptors = memory["MemTotal"] // mmap.PAGESIZE * PAGE_DESCRIPTOR_SIZE
    zones = Path("/proc/zoneinfo")
    per_cpu = re.findall(r"count:\s+(\d+)", zones.read_text()) if zones.exists() else []
    listed_free = sum(map(int, per_cpu)) * mmap.PAGESIZE
    return memory["MemTotal"] - memory["MemAvailable"] - descriptors - listed_free


class Peaks:
    """The most that GPU memory and RAM in use rise while the `with` block runs.

    The rise is from when this was made. With `cache`, the page cache counts as RAM in use.
    """

    def __init__(self, period: float = PERIOD, cache: bool = False) -> None:
        self._host_use = (lambda: host_use() + meminfo()["Cached"]) if cache else host_use
        self.device = 0
        self.host = 0
        self._period = period
        self._before = device_use(), self._host_use()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._error: Exception | None = None

    def __enter__(self) -> Peaks:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._error:
            raise self._error

    def await_release(self, seconds: float = 3) -> None:
        """A killed program's children may hold GPU memory a little longer than it does."""
        deadline = time.monotonic() + seconds
        while device_use() > self._before[0] + LESS_THAN_A_CONTEXT and time.monotonic() < deadline:
            time.sleep(self._period)

    def _sample(self) -> None:
        try:
            while not self._done.wait(self._period):
                self.device = max(self.device, device_use() - self._before[0])
                self.host = max(self.host, self._host_use() - self._before[1])
        except Exception as error:  # a watch that stopped must not pass for a low peak
            self._error = error
