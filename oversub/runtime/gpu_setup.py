"""Hands the settings to the native pager: this process's own, and a compiled child's."""

import contextlib
import os
import sys
from pathlib import Path

from oversub._native import gpu
from oversub.config.settings import Settings
from oversub.errors import OversubError
from oversub.runtime import memory_kind, shared_folder

_QUERY_VERSION = 1
_CUPTI_WHEELS = {
    13000: "nvidia/cu13/lib/libcupti.so.13",
    12000: "nvidia/cuda_cupti/lib/libcupti.so.12",
}


class GpuSetup:
    def __init__(self, settings: Settings) -> None:
        self._cuda_version = gpu.driver_version()
        self.has_driver = self._cuda_version > 0
        self.kind = self.kind_for(settings)
        self.spill_dir: Path | None = None
        self._cupti = os.fspath(find_cupti(self._cuda_version)) if self.has_driver else ""

    def kind_for(self, settings: Settings) -> memory_kind.Kind:
        if settings.observe:
            return memory_kind.Kind(managed=False)
        return memory_kind.choose(settings, self._cuda_version)

    def configure(self, settings: Settings) -> None:
        if query := self.as_query(settings):
            gpu.start(os.fsencode(query))

    def as_query(self, settings: Settings) -> str | None:
        """What native/entry/runtime/injection.cpp reads. None without a driver."""
        if not self.has_driver:
            return None
        values: dict[str, object] = {
            name: getattr(settings, name)
            for name in (
                *("observe", "quiet", "trace", "trace_limit", "chunk_size", "prefetch"),
                *("torture", "stall_timeout", "mem_get_info", "ipc", "memory", "placement", "hide"),
            )
        }
        for name in ("device_budget", "device_headroom"):
            if budget := getattr(settings, name):
                values |= {name: budget.size or 0, f"{name}_share": budget.fraction or 0}
        if settings.trace:
            values |= {f"setting.{name}": text for name, text in settings.as_text().items()}
        with contextlib.suppress(OSError, OversubError):
            values["status_folder"] = shared_folder.user_folder()
        values |= {
            "version": _QUERY_VERSION,
            "spill_dir": self.spill_dir,
            "cupti": self._cupti,
            "managed": self.kind.managed,
            "overflows": self.kind.overflows,
        }
        given = {name: v for name, v in values.items() if v is not None and v is not False}
        return "&".join(f"{name}={_escaped(value)}" for name, value in given.items())


def _escaped(value: object) -> str:
    return "1" if value is True else str(value).replace("%", "%25").replace("&", "%26")


def find_cupti(cuda_version: int) -> str | Path:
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
