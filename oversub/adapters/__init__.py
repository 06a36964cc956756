"""Fits each framework's memory pools to the pager, as soon as the program imports it."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oversub.adapters.releases import require_supported, unless_unsupported
from oversub.governor import Governor
from oversub.settings import Settings

_UNTILED = "Its operations are not tiled, so each must fit in GPU and host memory"
_COARSE = f"{_UNTILED}, with whatever shares its arrays' allocations"


def install(settings: Settings, governor: Governor) -> None:
    def adapt_cupy() -> None:
        cupy = sys.modules["cupy"]
        with unless_unsupported(cupy, _COARSE):
            require_supported(cupy)
            from oversub.adapters import cupy_pinned, cupy_pool

            cupy_pool.install()
            governor.on_pressure(cupy_pinned.install().empty)
            _install_tiling(cupy)

    def adapt_torch() -> None:
        from oversub.adapters import torch_pool

        torch = sys.modules["torch"]
        with unless_unsupported(torch, _COARSE):
            if torch_pool.install(settings):
                governor.on_pressure(torch_pool.empty_pinned_cache)
                _install_tiling(torch)

    def offloaders() -> Any:
        return importlib.import_module("oversub.adapters.offloaders")

    after_import("cupy", adapt_cupy)
    after_import("torch", adapt_torch)
    after_import("accelerate.hooks", lambda: offloaders().watch_accelerate())
    after_import("dask_cuda.device_host_file", lambda: offloaders().watch_dask_cuda())
    if settings.ipc == "paged":
        after_import("bitsandbytes.optim.optimizer", _adapt_bitsandbytes)


def _adapt_bitsandbytes() -> None:
    from oversub.adapters import paged_optimizers

    paged_optimizers.install()


def _install_tiling(framework: ModuleType) -> None:
    with unless_unsupported(framework, _UNTILED):
        require_supported(framework)
        importlib.import_module(f"oversub.tiling.{framework.__name__}").install()


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        _WATCHER.add(name, action)


class _Watcher:
    """Finds a module as the other finders would, and runs actions once it has been executed.

    One serves all modules, because every import in the program asks each finder.
    """

    def __init__(self) -> None:
        self._actions: dict[str, list[Callable[[], None]]] = {}

    def add(self, name: str, action: Callable[[], None]) -> None:
        self._actions.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            finish = functools.partial(self._finish, name)
            spec.loader = _Loader(spec.loader, finish)  # type: ignore[assignment]
        return spec

    def _finish(self, name: str) -> None:
        actions = self._actions.pop(name, [])
        if not self._actions and self in sys.meta_path:
            sys.meta_path.remove(self)
        for action in actions:
            action()


_WATCHER = _Watcher()


class _Loader:
    def __init__(self, loader: Any, then: Callable[[], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._then()
