"""Fits each framework's memory pools to the pager, as soon as the program imports it."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from oversub.config.settings import Settings
from oversub.frameworks import arenas
from oversub.frameworks.import_hooks import after_import
from oversub.frameworks.releases import require_supported, unless_unsupported
from oversub.runtime.governor import Governor

_UNTILED = "Its operations are not tiled, so each must fit in GPU and host memory"
_COARSE = f"{_UNTILED}, with whatever shares its arrays' allocations"
_FOR_HOST = {
    "joblib._memmapping_reducer": "joblib_copies",
    "multiprocessing.pool": "multiprocessing_pool",
}


def install(settings: Settings, governor: Governor) -> None:
    def adapt_cupy() -> None:
        cupy = sys.modules["cupy"]
        with unless_unsupported(cupy, _COARSE):
            require_supported(cupy)
            from oversub.frameworks.cupy import pinned, pool

            pool.install()
            governor.on_pressure(pinned.install().empty)
            _install_tiling(cupy)

    def adapt_torch() -> None:
        from oversub.frameworks.torch import pool

        torch = sys.modules["torch"]
        with unless_unsupported(torch, _COARSE):
            if pool.install(settings):
                governor.on_pressure(pool.empty_pinned_cache)
                _install_tiling(torch)
                _group_optimizer_steps(torch)

    def offloaders() -> Any:
        return importlib.import_module("oversub.frameworks.offloaders")

    after_import("cupy", adapt_cupy)
    after_import("torch", adapt_torch)
    after_import("accelerate.hooks", lambda: offloaders().watch_accelerate())
    after_import("dask_cuda.device_host_file", lambda: offloaders().watch_dask_cuda())
    if settings.ipc == "paged":
        after_import("bitsandbytes.optim.optimizer", _adapt_bitsandbytes)
        arenas.install()


def install_for_host() -> None:
    """Those that need no GPU."""
    for theirs, ours in _FOR_HOST.items():
        after_import(theirs, functools.partial(_install_adapter, f"oversub.frameworks.{ours}"))


def _install_adapter(name: str) -> None:
    importlib.import_module(name).install()


def observe() -> None:
    """In place of `install`, for a process that only watches."""
    from oversub.frameworks import pool_observers

    after_import("cupy", pool_observers.observe_cupy)
    after_import("torch", pool_observers.observe_torch)


def _adapt_bitsandbytes() -> None:
    from oversub.frameworks import paged_optimizers

    paged_optimizers.install()


def _group_optimizer_steps(torch: ModuleType) -> None:
    with unless_unsupported(torch, "Its optimizers page faster with fused=True"):
        from oversub.frameworks.torch import optimizers

        optimizers.install()


def _install_tiling(framework: ModuleType) -> None:
    with unless_unsupported(framework, _UNTILED):
        require_supported(framework)
        importlib.import_module(f"oversub.frameworks.{framework.__name__}.tiling").install()
