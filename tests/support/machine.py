"""The RAM in use on the whole machine, where the driver's pinned pages show too."""

import mmap
import re
from pathlib import Path

PAGE_DESCRIPTOR_SIZE = 64


def meminfo():
    fields = re.findall(r"(\S+):\s+(\d+) kB", Path("/proc/meminfo").read_text())
    return {name: int(kib) * 1024 for name, kib in fields}


def ram_in_use():
    """Up to a constant. It rises as MemAvailable falls, with two corrections.

    A virtual machine may be given more RAM while it runs, and spends a descriptor on each new
    page. And free pages on the per-CPU lists, which can be gigabytes, are not in MemAvailable.
    """
    memory = meminfo()
    descriptors = memory["MemTotal"] // mmap.PAGESIZE * PAGE_DESCRIPTOR_SIZE
    per_cpu = re.findall(r"count:\s+(\d+)", Path("/proc/zoneinfo").read_text())
    listed_free = sum(map(int, per_cpu)) * mmap.PAGESIZE
    return memory["MemTotal"] - memory["MemAvailable"] - descriptors - listed_free
