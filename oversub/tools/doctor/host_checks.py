"""The checks of RAM, limits and shared memory. Each runs in a process of its own."""

import os
import resource
import shutil
from collections.abc import Iterator

from oversub.config.settings import Settings
from oversub.config.sizes import MIB, format_size
from oversub.errors import OversubError
from oversub.runtime import limits
from oversub.runtime.machine import Machine
from oversub.runtime.shared_folder import user_folder
from oversub.tools.doctor.findings import Finding, from_error, ok, problem, warning

_SHARED_MEMORY = "/dev/shm"
# Docker's default of 64 MiB is too little for NCCL and for PyTorch's data loaders.
_LEAST_SHARED_MEMORY = 256 * MIB
_SIZE_LIMITS = {
    "-v": (resource.RLIMIT_AS, "caps all tiers together, and CUDA reserves far more than it uses"),
    "-d": (resource.RLIMIT_DATA, "counts memory that is reserved and never used"),
    "-f": (resource.RLIMIT_FSIZE, "caps each spill file"),
}
# oversub has some 25 threads, and the frameworks' libraries have a few for each core.
_COUNT_LIMITS = {
    "-n": (resource.RLIMIT_NOFILE, "open files", 512),
    "-u": (resource.RLIMIT_NPROC, "threads", 256),
}


def memory(settings: Settings) -> Iterator[Finding]:
    from oversub._native import host
    from oversub.runtime.governor import Governor

    reading = Machine().read()
    for supply in reading.supplies:
        text = f"{supply.name}: {format_size(supply.available)} of {format_size(supply.total)}"
        yield ok("supply", text, name=supply.name, available=supply.available, total=supply.total)
    if not reading.supplies:
        yield warning(
            "supply", "/proc/meminfo cannot be read", "mount /proc, or give --host-budget"
        )

    try:
        Governor(settings, None).update(settings)
    except OversubError as error:
        yield from_error("host budget", error, "raise --host-budget")
        return
    decided = limits.host_limits(settings, reading, limits.Held(host.observe().anonymous))
    text = f"{format_size(decided.limit)}, from {decided.cause}"
    values = {"limit": decided.limit, "cause": decided.cause}
    asked = settings.host_budget and settings.host_budget.size
    if asked and asked > decided.limit:
        text += f", though {format_size(asked)} was asked for"
        yield warning("host budget", text, "free some memory, or ask for less", **values)
    else:
        yield ok("host budget", text, **values)


def system(_: Settings) -> Iterator[Finding]:
    yield from list(_tight_ulimits()) or [ok("ulimit", "none is in the way")]
    yield _shared_memory()
    try:
        folder = user_folder()
    except OversubError as error:
        yield from_error("shared folder", error, "set OVERSUB_SHARED_DIR to another place")
        return
    if shutil.disk_usage(folder).free < MIB:
        cure = "make room there, or set OVERSUB_SHARED_DIR to another place"
        yield problem("shared folder", f"{folder} is full", cure, path=str(folder))
    else:
        yield ok("shared folder", str(folder), path=str(folder))


def _tight_ulimits() -> Iterator[Finding]:
    for flag, (kind, effect) in _SIZE_LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            text = f"{format_size(limit)}, which {effect}"
            yield warning(f"ulimit {flag}", text, f"ulimit {flag} unlimited", limit=limit)
    for flag, (kind, things, least) in _COUNT_LIMITS.items():
        if 0 <= (limit := resource.getrlimit(kind)[0]) < least:
            cure = f"ulimit {flag} {8 * least}"
            yield warning(f"ulimit {flag}", f"only {limit} {things}", cure, limit=limit)


def _shared_memory() -> Finding:
    cure = "for NCCL and data loaders, enlarge it: docker run --shm-size 8g"
    if not os.path.isdir(_SHARED_MEMORY):
        return warning(_SHARED_MEMORY, "there is none", cure)
    total, _, free = shutil.disk_usage(_SHARED_MEMORY)
    text = f"{format_size(free)} free of {format_size(total)}"
    if free < _LEAST_SHARED_MEMORY:
        return warning(_SHARED_MEMORY, text, cure, free=free, total=total)
    return ok(_SHARED_MEMORY, text, free=free, total=total)
