"""Starts oversub in a worker, and turns Dask's own management of memory off."""

import ctypes
import math
from typing import Any, NamedTuple

import zict
from distributed import Status, Worker, WorkerPlugin

import oversub
from oversub.config.resolution import resolve
from oversub.config.settings import Settings
from oversub.errors import OversubError, SettingError
from oversub.runtime import spill_dir


class PluginConfig(NamedTuple):
    settings: dict[str, object]
    default_name: str

    def resolve(self) -> Settings:
        """With this process's own flags, variables and profile, which may name a budget too."""
        given = resolve(**self.settings)
        if given.observe:
            raise SettingError("observe applies no budget, so Dask must go on managing memory")
        return given

    def budget_name(self) -> str:
        return self.resolve().budget_name or self.default_name


def examine(config: PluginConfig, dask_worker: Worker) -> bool:
    """Whether the worker must restart first. Raises OversubError if it cannot comply."""
    spill_dir.choose(config.resolve().spill_dir)
    _spilling_buffers(dask_worker.data)
    if _malloc_is_preloaded():
        return False
    if not dask_worker.nanny:
        raise OversubError(
            "it has no nanny to restart it; start its process with `oversub run`, "
            "as in `oversub run -- dask worker --no-nanny ...`"
        )
    if dask_worker.state.tasks or dask_worker.active_keys:
        raise OversubError(
            "it holds data or tasks, which a restart under oversub would lose; register the plugin "
            "before any work or after client.restart(), or start the workers with `oversub run`"
        )
    return True


def start_oversub(config: PluginConfig) -> None:
    if not _malloc_is_preloaded():
        raise OversubError(
            "it was started without oversub's malloc, so its NumPy data could not go to disk; "
            "start it with `oversub run -- dask worker ...`"
        )
    oversub.start(**config.settings | {"budget_name": config.budget_name()})


class WorkerPart(WorkerPlugin):  # type: ignore[misc]
    """It has no teardown: oversub cannot leave a process, so Dask's spilling stays off in it."""

    def __init__(self, config: PluginConfig) -> None:
        self._config = config

    def setup(self, worker: Worker) -> None:
        try:
            start_oversub(self._config)
            _disable_dask_memory_management(worker)
        except Exception as error:
            # Dask would only log this, and let a worker that has just joined run with no budget.
            if not worker.state.tasks:
                reason = f"oversub: the worker {worker.address} is closing: {error}"
                worker.log_event("warn", reason)
                worker.loop.add_callback(worker.close, reason=reason)
            raise


def _disable_dask_memory_management(worker: Worker) -> None:
    # What Dask has spilled already comes back when it is next used.
    for buffer in _spilling_buffers(worker.data):
        buffer.n = math.inf
    manager = worker.memory_manager
    could_pause = manager.memory_pause_fraction is not False
    manager.memory_target_fraction = False
    manager.memory_spill_fraction = False
    manager.memory_pause_fraction = False
    if could_pause and worker.status == Status.paused:
        worker.status = Status.running


def _spilling_buffers(data: object) -> list[zict.Buffer[Any, Any]]:
    """Dask's SpillBuffer is one, and Dask-CUDA's DeviceHostFile has up to two."""
    tiers = [getattr(data, name, None) for name in ("device_buffer", "host_buffer")]
    if isinstance(data, zict.Buffer):
        return [data]
    if all(isinstance(tier, zict.Buffer | dict) for tier in tiers):
        return [tier for tier in tiers if isinstance(tier, zict.Buffer)]
    if hasattr(data, "evict"):
        raise OversubError(
            f"it keeps its data in a {type(data).__name__}, whose spilling oversub cannot turn "
            "off; start it without that"
        )
    return []


def _malloc_is_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "oversub_shim_v2")
