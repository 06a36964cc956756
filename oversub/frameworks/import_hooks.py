"""Runs an action as soon as the program has imported a module."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oversub.private_imports import executed_by, find_after


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        _WATCHER.add(name, action)


class _Watcher:
    """Finds a module as the other finders would, and runs actions once it has been executed.

    One serves all modules, because every import in the program asks each finder.
    """

    def __init__(self) -> None:
        self._actions: dict[str, list[Callable[[], object]]] = {}

    def add(self, name: str, action: Callable[[], object]) -> None:
        self._actions.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        return executed_by(find_after(self, name, path), functools.partial(self._execute, name))

    def _execute(self, name: str, module: Any) -> None:
        module.__loader__.exec_module(module)
        actions = self._actions.pop(name, [])
        if not self._actions and self in sys.meta_path:
            sys.meta_path.remove(self)
        for action in actions:
            action()


_WATCHER = _Watcher()
