"""The checks of the driver and of each GPU. Each runs in a process of its own."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from oversub.config.settings import Settings
from oversub.config.sizes import MIB, Budget, format_size
from oversub.errors import OversubError
from oversub.tools.doctor import cuda
from oversub.tools.doctor.cuda import Attribute, Driver, DriverError
from oversub.tools.doctor.findings import Finding, format_speed, from_error, ok, problem, warning

_COPY_SIZE = 64 * MIB
_TRIAL_SIZE = 8 * MIB
_NON_BLOCKING = 1
_HOST_ARRAYS_ONLY = "host arrays are still paged"
_NEEDS_GPU = "for GPU work, install NVIDIA's driver; in a container, pass --gpus all"
_CURES = {
    cuda.STUB_LIBRARY: "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH",
    cuda.DRIVER_MISMATCH: "the driver's library and kernel module differ: reboot after an upgrade",
}
BROKEN_DRIVER = "see whether nvidia-smi works; if not, reboot or reinstall the NVIDIA driver"


def driver(_: Settings) -> Iterator[Finding]:
    try:
        calls = Driver()
    except OSError as error:
        if str(error).startswith("libcuda.so.1: cannot open"):
            yield warning("driver", f"none is installed; {_HOST_ARRAYS_ONLY}", _NEEDS_GPU)
        else:
            yield problem("driver", f"it does not load: {error}", BROKEN_DRIVER)
        return
    try:
        version = calls.get(c_int, "cuDriverGetVersion").value
        release = _release()
        supports = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
        text = f"{release}, which {supports}" if release else supports
        yield ok("driver", text, cuda_version=version, release=release)
        calls.call("cuInit", 0)
        count = calls.get(c_int, "cuDeviceGetCount").value
        yield ok("GPUs", f"{count}{_visibility()}", count=count)
    except DriverError as error:
        if error.status == cuda.NO_DEVICE:
            cure = "check CUDA_VISIBLE_DEVICES" if _visibility() else _NEEDS_GPU
            yield warning("GPUs", f"none{_visibility()}; {_HOST_ARRAYS_ONLY}", cure, count=0)
        else:
            yield problem("GPUs", str(error), _CURES.get(error.status, BROKEN_DRIVER))


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})"


def _release() -> str | None:
    with contextlib.suppress(Exception), _nvml() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion())
    return None


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """It adds detail, and is missing from many containers."""
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def device(_: Settings, ordinal: int, uses_managed: bool) -> Iterator[Finding]:
    calls = Driver()
    try:
        handle = calls.device(ordinal)
        yield _model(calls, handle)
        yield _features(calls, handle, uses_managed)
        calls.open_context(ordinal)
        yield _bus(calls, handle)
    except DriverError as error:
        yield problem("device", str(error), "see with nvidia-smi whether it is full, or reserved")


def _model(calls: Driver, handle: c_int) -> Finding:
    name = calls.text("cuDeviceGetName", handle)
    memory = calls.get(c_size_t, "cuDeviceTotalMem_v2", handle).value
    major = calls.attribute(handle, Attribute.COMPUTE_CAPABILITY_MAJOR)
    capability = f"{major}.{calls.attribute(handle, Attribute.COMPUTE_CAPABILITY_MINOR)}"
    text = f"{name}, {format_size(memory)}, compute capability {capability}"
    return ok("device", text, name=name, memory=memory, compute_capability=capability)


def _features(calls: Driver, handle: c_int, uses_managed: bool) -> Finding:
    words = {
        Attribute.VIRTUAL_MEMORY_MANAGEMENT: "virtual memory management",
        Attribute.MANAGED_MEMORY: "managed memory",
        Attribute.CONCURRENT_MANAGED_ACCESS: "migration on faults",
    }
    has = {each: bool(calls.attribute(handle, each)) for each in words}
    text = ", ".join(word if has[each] else f"no {word}" for each, word in words.items())
    values = {each.name.lower(): present for each, present in has.items()}
    if uses_managed and not has[Attribute.CONCURRENT_MANAGED_ACCESS]:
        text += ": managed memory cannot exceed this GPU's"
        return problem("features", text, "use paged memory (--memory paged)", **values)
    return ok("features", text, **values)


def _bus(calls: Driver, handle: c_int) -> Finding:
    size = c_size_t(_COPY_SIZE)
    pinned = calls.get(c_void_p, "cuMemHostAlloc", size, 0)
    on_gpu = calls.allocate(_COPY_SIZE)
    stream = calls.get(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def speed(name: str, *ends: object) -> int:
        start = time.perf_counter()
        calls.call(name, *ends, size, stream)
        calls.call("cuStreamSynchronize", stream)
        return int(_COPY_SIZE / (time.perf_counter() - start))

    # An idle link is slowed down to save power, and takes a few copies to come up.
    values = {
        "to_device": max(speed("cuMemcpyHtoDAsync_v2", on_gpu, pinned) for _ in range(8)),
        "to_host": max(speed("cuMemcpyDtoHAsync_v2", pinned, on_gpu) for _ in range(8)),
    }
    to_device, to_host = map(format_speed, values.values())
    text = f"{to_device} to the GPU, {to_host} to the host"
    with contextlib.suppress(Exception), _nvml() as nvml:
        card = nvml.nvmlDeviceGetHandleByPciBusId(calls.text("cuDeviceGetPCIBusId", handle))
        lanes = nvml.nvmlDeviceGetCurrPcieLinkWidth(card)
        most = nvml.nvmlDeviceGetMaxPcieLinkWidth(card)
        text += f" (PCIe {nvml.nvmlDeviceGetCurrPcieLinkGeneration(card)} x{lanes})"
        if lanes < most:
            cure = f"paging goes at this speed: put the card in a slot with all {most} lanes"
            return warning("bus", text, cure, **values)
    return ok("bus", text, **values)


def self_check(settings: Settings, ordinal: int) -> Iterator[Finding]:
    """Starts oversub as a program would, but always with paged memory."""
    from oversub._native import doctor
    from oversub.launch import lifecycle

    trial = Settings(
        memory="paged",
        spill_budget=Budget(size=0),
        device_budget=settings.device_budget,
        device_headroom=settings.device_headroom,
        chunk_size=settings.chunk_size,
        quiet=True,
    )
    calls = Driver()
    try:
        lifecycle.start(trial)
        calls.open_context(ordinal)
        if reason := doctor.hook_problem():
            yield problem("hook", f"{reason}, so no data would move", _cure_for_hook(reason))
            return
        yield ok("hook", "CUPTI shows the driver's calls, and they can be answered")
        yield from _paging(calls, is_needed=settings.memory != "managed")
    except (DriverError, OversubError, MemoryError) as error:
        yield from_error("self-check", error, "see with nvidia-smi whether the GPU is full")


def _cure_for_hook(reason: str) -> str:
    if "profiler" in reason:
        return "run without the profiler, and unset CUDA_INJECTION64_PATH"
    if "answer" in reason:
        return "use another driver or CUPTI release, or managed memory (--profile managed)"
    return "pip install 'oversub[cuda12]' or 'oversub[cuda13]', whichever the driver supports"


def _paging(calls: Driver, *, is_needed: bool) -> Iterator[Finding]:
    from oversub._native import doctor

    report = problem if is_needed else warning
    try:
        host = doctor.try_gpu()
    except RuntimeError as error:
        yield report("paging", str(error), "use a newer GPU or driver, outside WSL2 and vGPU")
        return
    if host.empty:
        text = f"the driver gives no host memory to page through: {host.problem}"
        yield report("paging", text, host.cure)
        return
    yield from _round_trip(calls)
    if host.problem and host.room is not None:
        nodes = ", ".join(map(str, host.unreachable_nodes))
        text = (
            f"GPU data cannot go to node {nodes} ({host.problem}), "
            f"so what exceeds {format_size(host.room)} goes to disk"
        )
        cure = "allow the process that memory (see its cpuset), or install driver 580 or newer"
        yield warning("NUMA", text, cure, unreachable=host.unreachable_nodes, room=host.room)


def _round_trip(calls: Driver) -> Iterator[Finding]:
    from oversub._native import gpu
    from oversub.runtime import statistics

    written, read = os.urandom(_TRIAL_SIZE), ctypes.create_string_buffer(_TRIAL_SIZE)
    array = calls.allocate(_TRIAL_SIZE)
    calls.call("cuMemcpyHtoD_v2", array, written, c_size_t(_TRIAL_SIZE))
    gpu.evict(array.value, _TRIAL_SIZE)
    calls.call("cuMemcpyDtoH_v2", read, array, c_size_t(_TRIAL_SIZE))
    stats = statistics.read()
    size = format_size(_TRIAL_SIZE)
    if read.raw != written:
        cure = "do not page on this machine (--profile static), and report this output"
        yield problem("paging", f"{size} changed on its way off the GPU", cure)
    elif stats.moved.to_host < _TRIAL_SIZE:
        cure = "free some GPU and host memory, and try again"
        yield problem("paging", f"{size} could not be moved from the GPU to the host", cure)
    else:
        yield ok("paging", f"{size} moved off the GPU intact, at the same address")
        yield ok("device budget", format_size(stats.device.limit), limit=stats.device.limit)
