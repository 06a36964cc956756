"""The checks of the driver and of each GPU. Each runs in a process of its own."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cuda

from oversub.config.settings import Settings
from oversub.config.sizes import MIB, Budget, format_size
from oversub.errors import OversubError
from oversub.tools.doctor.findings import Finding, format_speed, from_error, ok, problem, warning

_COPY_SIZE = 64 * MIB
_TRIAL_SIZE = 8 * MIB
_LONGEST_TEXT = 256
_HOST_ARRAYS_ONLY = "host arrays are still paged"
_NEEDS_GPU = "for GPU work, install NVIDIA's driver; in a container, pass --gpus all"
_STUB = "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH"
_MISMATCH = "the driver's library and kernel module differ: reboot after an upgrade"
_BEFORE_CUDA_12 = "it is older than CUDA 12: install driver 535 or newer"
BROKEN_DRIVER = "see whether nvidia-smi works; if not, reboot or reinstall the NVIDIA driver"


class _DriverError(Exception):
    def __init__(self, call: str, status: cuda.CUresult) -> None:
        super().__init__(f"{call} failed with {status.name}")
        self.status = status


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    """Its result, if it has one."""
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise _DriverError(function.__name__, status)
    return results[0] if results else None


def driver(_: Settings) -> Iterator[Finding]:
    try:
        version, release = _call(cuda.cuDriverGetVersion), _release()
        supports = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
        text = f"{release}, which {supports}" if release else supports
        yield ok("driver", text, cuda_version=version, release=release)
        _call(cuda.cuInit, 0)
        count = _call(cuda.cuDeviceGetCount)
        yield ok("GPUs", f"{count}{_visibility()}", count=count)
    except RuntimeError as error:
        yield _unusable_driver(error)
    except _DriverError as error:
        if error.status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
            cure = "check CUDA_VISIBLE_DEVICES" if _visibility() else _NEEDS_GPU
            yield warning("GPUs", f"none{_visibility()}; {_HOST_ARRAYS_ONLY}", cure, count=0)
        else:
            differ = error.status == cuda.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
            yield problem("GPUs", str(error), _MISMATCH if differ else BROKEN_DRIVER)


def _unusable_driver(error: RuntimeError) -> Finding:
    """cuda.bindings tells neither why a library does not load, nor why it offers no calls."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as cause:
        if str(cause).startswith("libcuda.so.1: cannot open"):
            return warning("driver", f"none is installed; {_HOST_ARRAYS_ONLY}", _NEEDS_GPU)
        return problem("driver", f"it does not load: {cause}", BROKEN_DRIVER)
    if library.cuInit(0) == cuda.CUresult.CUDA_ERROR_STUB_LIBRARY:
        return problem("driver", "libcuda.so.1 is only a stub", _STUB)
    cure = BROKEN_DRIVER if hasattr(library, "cuGetProcAddress_v2") else _BEFORE_CUDA_12
    return problem("driver", f"its calls cannot be looked up: {error}", cure)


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


def _handle_of(ordinal: int) -> cuda.CUdevice:
    _call(cuda.cuInit, 0)
    return _call(cuda.cuDeviceGet, ordinal)


def _open_context(handle: cuda.CUdevice) -> None:
    _call(cuda.cuCtxSetCurrent, _call(cuda.cuDevicePrimaryCtxRetain, handle))


def _attribute(handle: cuda.CUdevice, name: str) -> int:
    attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call(cuda.cuDeviceGetAttribute, attribute, handle))


def _text(function: Callable[..., Any], handle: cuda.CUdevice) -> str:
    padded: bytes = _call(function, _LONGEST_TEXT, handle)
    return padded.partition(b"\0")[0].decode(errors="replace")


def device(_: Settings, ordinal: int, uses_managed: bool) -> Iterator[Finding]:
    try:
        handle = _handle_of(ordinal)
        yield _model(handle)
        yield _features(handle, uses_managed)
        _open_context(handle)
        yield _bus(handle)
    except _DriverError as error:
        yield problem("device", str(error), "see with nvidia-smi whether it is full, or reserved")


def _model(handle: cuda.CUdevice) -> Finding:
    name, memory = _text(cuda.cuDeviceGetName, handle), _call(cuda.cuDeviceTotalMem, handle)
    major = _attribute(handle, "COMPUTE_CAPABILITY_MAJOR")
    capability = f"{major}.{_attribute(handle, 'COMPUTE_CAPABILITY_MINOR')}"
    text = f"{name}, {format_size(memory)}, compute capability {capability}"
    return ok("device", text, name=name, memory=memory, compute_capability=capability)


def _features(handle: cuda.CUdevice, uses_managed: bool) -> Finding:
    has = {
        "virtual_memory_management": _attribute(handle, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") > 0,
        "managed_memory": _attribute(handle, "MANAGED_MEMORY") > 0,
        "concurrent_managed_access": _attribute(handle, "CONCURRENT_MANAGED_ACCESS") > 0,
    }
    words = ("virtual memory management", "managed memory", "migration on faults")
    text = ", ".join(w if it else f"no {w}" for w, it in zip(words, has.values(), strict=True))
    if uses_managed and not has["concurrent_managed_access"]:
        text += ": managed memory cannot exceed this GPU's"
        return problem("features", text, "use paged memory (--memory paged)", **has)
    return ok("features", text, **has)


def _bus(handle: cuda.CUdevice) -> Finding:
    pinned = _call(cuda.cuMemHostAlloc, _COPY_SIZE, 0)
    on_gpu = _call(cuda.cuMemAlloc, _COPY_SIZE)
    stream = _call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def speed(copy: Callable[..., Any], *ends: object) -> int:
        start = time.perf_counter()
        _call(copy, *ends, _COPY_SIZE, stream)
        _call(cuda.cuStreamSynchronize, stream)
        return int(_COPY_SIZE / (time.perf_counter() - start))

    # An idle link is slowed down to save power, and takes a few copies to come up.
    values = {
        "to_device": max(speed(cuda.cuMemcpyHtoDAsync, on_gpu, pinned) for _ in range(8)),
        "to_host": max(speed(cuda.cuMemcpyDtoHAsync, pinned, on_gpu) for _ in range(8)),
    }
    to_device, to_host = map(format_speed, values.values())
    text = f"{to_device} to the GPU, {to_host} to the host"
    with contextlib.suppress(Exception), _nvml() as nvml:
        card = nvml.nvmlDeviceGetHandleByPciBusId(_text(cuda.cuDeviceGetPCIBusId, handle))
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
        hide=settings.hide,
        quiet=True,
    )
    try:
        lifecycle.start(trial)
        _open_context(_handle_of(ordinal))
        if reason := doctor.hook_problem():
            yield problem("hook", f"{reason}, so no data would move", _cure_for_hook(reason))
            return
        yield ok("hook", "CUPTI shows the driver's calls, and they can be answered")
        yield _parameters(doctor.uses_parameter_info())
        yield from _paging(is_needed=settings.memory != "managed")
    except (_DriverError, OversubError, MemoryError) as error:
        yield from_error("self-check", error, "see with nvidia-smi whether the GPU is full")


def _parameters(from_driver: bool) -> Finding:
    if from_driver:
        return ok("kernels", "the driver tells their parameters", source="driver")
    text = (
        "their parameters are read from the code as it loads, "
        "so oversub must start before the program first uses the GPU"
    )
    return ok("kernels", text, source="cubin")


def _cure_for_hook(reason: str) -> str:
    if "profiler" in reason:
        return "run without the profiler, and unset CUDA_INJECTION64_PATH"
    if "answer" in reason:
        return "use another driver or CUPTI release, or managed memory (--profile managed)"
    return "pip install 'oversub[cuda12]' or 'oversub[cuda13]', whichever the driver supports"


def _paging(*, is_needed: bool) -> Iterator[Finding]:
    from oversub._native import doctor

    report = problem if is_needed else warning
    try:
        host = doctor.try_gpu()
    except RuntimeError as error:
        yield report("paging", str(error), "use a newer GPU or driver, outside WSL2 and vGPU")
        return
    if host.empty:
        text = (
            f"ordinary pinned memory, since it cannot be mapped for kernels ({host.problem}). "
            "So one kernel's operands must fit on the GPU, and once the data does not, every "
            "CuPy and PyTorch operation takes tens of microseconds more, to be tiled if need be"
        )
        yield warning("host tier", text, host.cure, mapped=False)
    else:
        yield ok("host tier", "mapped, so kernels can use data in RAM over the bus", mapped=True)
    yield from _round_trip()
    if host.problem and host.room is not None:
        nodes = ", ".join(map(str, host.unreachable_nodes))
        text = (
            f"GPU data cannot go to node {nodes} ({host.problem}), "
            f"so what exceeds {format_size(host.room)} goes to disk"
        )
        cure = "allow the process that memory (see its cpuset), or install driver 580 or newer"
        yield warning("NUMA", text, cure, unreachable=host.unreachable_nodes, room=host.room)


def _round_trip() -> Iterator[Finding]:
    from oversub._native import gpu
    from oversub.runtime import statistics

    written, read = os.urandom(_TRIAL_SIZE), bytearray(_TRIAL_SIZE)
    array = _call(cuda.cuMemAlloc, _TRIAL_SIZE)
    _call(cuda.cuMemcpyHtoD, array, written, _TRIAL_SIZE)
    gpu.evict(int(array), _TRIAL_SIZE)
    _call(cuda.cuMemcpyDtoH, read, array, _TRIAL_SIZE)
    stats = statistics.read()
    size = format_size(_TRIAL_SIZE)
    if read != written:
        cure = "do not page on this machine (--profile static), and report this output"
        yield problem("paging", f"{size} changed on its way off the GPU", cure)
    elif stats.moved.to_host < _TRIAL_SIZE:
        cure = "free some GPU and host memory, and try again"
        yield problem("paging", f"{size} could not be moved from the GPU to the host", cure)
    else:
        yield ok("paging", f"{size} moved off the GPU intact, at the same address")
        yield ok("device budget", format_size(stats.device.limit), limit=stats.device.limit)
