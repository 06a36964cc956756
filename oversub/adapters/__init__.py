"""Fits each framework's memory pools to the pager, as soon as the program imports it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oversub import _native
from oversub.governor import Governor
from oversub.settings import Settings


def install(settings: Settings, governor: Governor) -> None:
    def adapt_cupy() -> None:
        from oversub.adapters import cupy_pinned, cupy_pool

        cupy_pool.install()
        governor.on_pressure(cupy_pinned.install().free_all_blocks)
        _install_tiling("cupy")

    def adapt_torch() -> None:
        from oversub.adapters import torch_pool

        if torch_pool.install(settings):
            governor.on_pressure(torch_pool.empty_pinned_cache)
            _install_tiling("torch")

    after_import("cupy", adapt_cupy)
    after_import("torch", adapt_torch)


def _install_tiling(framework: str) -> None:
    """Tiling reaches into the framework, and a release that differs must still be able to page."""
    try:
        importlib.import_module(f"oversub.tiling.{framework}").install()
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        _native.notice(
            f"operations cannot be tiled in this release of {framework} ({error}), "
            "so each must fit in GPU and host memory"
        )


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """Finds a module as the other finders would, and runs an action once it has been executed."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self) -> None:
        sys.meta_path.remove(self)
        self._action()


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
