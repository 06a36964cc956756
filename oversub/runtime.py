"""Starts oversub in this process: the governor, the GPU's pager and the frameworks' adapters."""

import atexit
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from oversub import _native, adapters, memory_kind, spill_dir, statistics
from oversub._native import gpu
from oversub.errors import SettingError
from oversub.governor import Governor
from oversub.settings import Settings, doubtful_variables, resolve
from oversub.sizes import Budget

_CUPTI_WHEELS = {
    13000: "nvidia/cu13/lib/libcupti.so.13",
    12000: "nvidia/cuda_cupti/lib/libcupti.so.12",
}
# What the pager has been built on by the time that the program could change it.
_FIXED_AT_START = ("spill_dir", "placement", "chunk_size")


class _Running:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._cuda_version = gpu.driver_version()
        self._kind = memory_kind.choose(settings, self._cuda_version)
        self._spill_dir = spill_dir.choose(settings.spill_dir)
        self._governor = Governor(settings, self._spill_dir)
        self._governor.start()
        self._cupti = _find_cupti(self._cuda_version) if self._cuda_version else ""
        self._configure()
        for warning in doubtful_variables():
            _native.notice(warning)
        if self._kind.loss:
            _native.notice(self._kind.loss)
        if self._cuda_version:
            adapters.install(settings, self._governor)
        atexit.register(_print_summary, os.getpid())

    def update(self, settings: Settings) -> None:
        for name in _FIXED_AT_START:
            if getattr(settings, name) != getattr(self.settings, name):
                raise SettingError(f"{name} cannot change once oversub has started")
        kind = memory_kind.choose(settings, self._cuda_version)
        if kind.managed != self._kind.managed:
            raise SettingError("memory cannot change once oversub has started")
        self._governor.update(settings)
        if settings.host_budget != self.settings.host_budget:
            gpu.trust_host_limit()
        self.settings, self._kind = settings, kind
        self._configure()

    def _configure(self) -> None:
        settings = self.settings
        _native.set_quiet(settings.quiet)
        if not self._cuda_version:
            return
        if self._kind.managed:
            gpu.use_managed(self._kind.overflows, asked_for=settings.memory == "managed")
        gpu.start(
            device_budget=_amount(settings.device_budget),
            device_headroom=_amount(settings.device_headroom),
            spill_dir=os.fsencode(self._spill_dir or ""),
            chunk_size=settings.chunk_size,
            moves=settings.placement == "adaptive",
            prefetch=settings.prefetch,
            torture=settings.torture,
            stall_timeout=settings.stall_timeout,
            cupti_path=os.fsencode(self._cupti),
        )


_lock = threading.RLock()
_running: _Running | None = None
_keywords: dict[str, object] = {}


def start(settings: Settings) -> None:
    """Start, or put other settings in force. Raises OversubError, and then changes nothing."""
    global _running
    with _lock:
        if _running:
            _running.update(settings)
        else:
            _running = _Running(settings)


def start_with(keywords: Mapping[str, object]) -> None:
    """Like `start`, with keywords that add to those of earlier calls."""
    with _lock:
        merged = _keywords | {name: value for name, value in keywords.items() if value is not None}
        start(resolve(**{**keywords, **merged}))
        _keywords.update(merged)


def _amount(budget: Budget | None) -> gpu.Amount | None:
    return gpu.Amount(budget.size or 0, budget.fraction or 0) if budget else None


def _find_cupti(cuda_version: int) -> str | Path:
    """Empty if there is none, which the pager reports if the program comes to use the GPU."""
    if path := os.environ.get("OVERSUB_CUPTI_LIBRARY"):
        return path
    # The usual places first, since the general search takes 0.1 s to import.
    for oldest_cuda, name in _CUPTI_WHEELS.items():
        for folder in sys.path if cuda_version >= oldest_cuda else ():
            if os.path.exists(path := os.path.join(folder, name)):
                return os.path.abspath(path)
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return load_nvidia_dynamic_lib("cupti").abs_path or ""
    except (OSError, RuntimeError):
        return ""


def _print_summary(pid: int) -> None:
    # No imports here: one that runs exec() makes Python forget that Ctrl-C is ending it.
    if os.getpid() == pid and (line := statistics.summary()):
        _native.notice(line)
