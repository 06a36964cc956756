"""Runs an action as soon as the program has imported a module."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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
