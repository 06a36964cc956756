"""Keeps oversub's imports and the program's apart.

oversub's modules get the standard library and their dependencies from where those are installed,
whatever the program has on sys.path or in sys.modules. What they load is then taken out of
sys.modules, so that it shadows nothing. If the program's own import leads to the same file, it gets
the module that is loaded already: none is executed twice, and its classes and state stay single.
"""

# This runs before there is any protection, so it imports only what Python starts with.

import _thread
import builtins
import os
import sys
from _frozen_importlib import (  # type: ignore[attr-defined]
    BuiltinImporter,
    FrozenImporter,
    ModuleSpec,
    _ImportLockContext,
    _module_locks,
)
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from types import ModuleType
    from typing import Any

# Those that are loaded in the program's process.
_DEPENDENCIES = frozenset({"cuda", "yaml"})
_PRIVATE = sys.stdlib_module_names | _DEPENDENCIES
_STANDARD_PATH = (
    os.path.dirname(os.__file__),
    *(entry for entry in sys.path if str(entry).endswith("lib-dynload")),
)

# By top-level name, each package's entries for sys.modules.
_hidden: "dict[str, dict[str, ModuleType]]" = {}


class _Thread(_thread._local):
    scope: "Scope | None" = None
    revealing: frozenset[str] = frozenset()


_this_thread = _Thread()


class Scope:
    """Inside it, this thread's imports are oversub's, whichever code makes them.

    An import statement in oversub needs none. It is for a call of a library that imports lazily.
    """

    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self._displaced: dict[str, dict[str, ModuleType]] = {}

    def __enter__(self) -> None:
        if _this_thread.scope:
            return
        _this_thread.scope = self
        self._displaced = _take_out(
            {name for name in _PRIVATE.intersection(sys.modules) if _is_the_programs(name)}
        )
        earlier, self.loaded = self.loaded, set()
        for name in earlier:
            __import__(name)

    def __exit__(self, *_: object) -> None:
        if _this_thread.scope is not self:
            return
        _this_thread.scope = None
        with _ImportLockContext():  # Which Python holds while it asks a finder.
            self.loaded.intersection_update(sys.modules)
            _hidden.update(_take_out(self.loaded))
            for modules in self._displaced.values():
                sys.modules.update(modules)


def install() -> None:
    if not any(isinstance(each, _Finder) for each in sys.meta_path):  # oversub may be reloaded.
        sys.meta_path.insert(0, _Finder())


def _import(
    name: str, globals: "Any" = None, locals: "Any" = None, fromlist: "Any" = (), level: int = 0
) -> "ModuleType":
    """`__import__`, for oversub's modules."""
    package = name.partition(".")[0]
    if level or package == "oversub":
        return __import__(name, globals, locals, fromlist, level)
    # A list means C code that we have called, which looks for the result in sys.modules.
    if package in _PRIVATE and not isinstance(fromlist, list):
        with Scope():
            return __import__(name, globals, locals, fromlist)
    scope = _this_thread.scope
    if scope is None or package in _PRIVATE:
        return __import__(name, globals, locals, fromlist)
    scope.__exit__()  # A framework is the program's, and so is all that it imports.
    try:
        return __import__(name, globals, locals, fromlist)
    finally:
        scope.__enter__()


_BUILTINS = {**vars(builtins), "__import__": _import}


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> ModuleSpec | None:
        if name not in _module_locks:  # No import, only a question such as importlib.util's.
            return None
        if name.startswith("oversub."):
            return executed_by(find_after(self, name, path), _execute_privately)
        if name not in _PRIVATE:
            return None
        scope = _this_thread.scope
        if scope:
            scope.loaded.add(name)
        if name in _hidden and (spec := self._find_hidden(name)):
            return spec
        if not scope:
            return None
        spec = _find_installed(name)
        if spec is None and name not in _DEPENDENCIES:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec

    def _find_hidden(self, name: str) -> ModuleSpec | None:
        imports: frozenset[str] = frozenset()
        if name not in _this_thread.revealing:
            imports = _hidden_imports(name)
            if not _this_thread.scope and not all(map(self._would_do, {name, *imports})):
                return None
        return ModuleSpec(name, _Revealer(imports))  # type: ignore[arg-type]

    def _would_do(self, name: str) -> bool:
        """Whether the program's import would give it the package that we have loaded."""
        if (ours := _hidden.get(name)) is None:
            return True  # Another thread has just had it.
        if name in sys.modules:
            return sys.modules[name] is ours[name]
        spec = find_after(self, name)
        return spec is not None and spec.origin == _origin(ours[name])


def find_after(finder: "Any", name: str, path: "Sequence[str] | None" = None) -> ModuleSpec | None:
    """What the finders that follow `finder` would find."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    specs = (each.find_spec(name, path, None) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


def executed_by(spec: ModuleSpec | None, execute: "Callable[[Any], None]") -> ModuleSpec | None:
    """`spec`, changed so that `execute` is given the module, and has to call its loader."""
    if spec and spec.loader:
        spec.loader = _InterceptedLoader(spec.loader, execute)  # type: ignore[assignment]
    return spec


class _InterceptedLoader:
    def __init__(self, loader: "Any", execute: "Callable[[Any], None]") -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._execute(module)


def _execute_privately(module: "Any") -> None:
    module.__builtins__ = _BUILTINS
    with Scope():
        module.__loader__.exec_module(module)


class _Revealer:
    """Loads a hidden package by putting it back, along with those that it has imported."""

    def __init__(self, imports: frozenset[str]) -> None:
        self._imports = imports

    def create_module(self, spec: ModuleSpec) -> "ModuleType":
        sys.modules.update(_hidden.pop(spec.name))
        module = sys.modules[spec.name]
        self._spec = module.__spec__
        return module

    def exec_module(self, module: "ModuleType") -> None:
        module.__spec__ = self._spec  # Python has just replaced it.
        before = _this_thread.revealing
        _this_thread.revealing |= self._imports
        try:
            for name in self._imports:
                __import__(name)  # For its lock, since other threads may be importing it.
        finally:
            _this_thread.revealing = before


def _find_installed(name: str) -> ModuleSpec | None:
    if name in _DEPENDENCIES:
        installed = [entry for entry in sys.path if str(entry).endswith("-packages")]
        return PathFinder.find_spec(name, installed) or PathFinder.find_spec(name)
    return (
        BuiltinImporter.find_spec(name)
        or FrozenImporter.find_spec(name)
        or PathFinder.find_spec(name, _STANDARD_PATH)
    )


def _is_the_programs(name: str) -> bool:
    """Whether sys.modules has something else under a name that oversub may import."""
    origin = _origin(sys.modules.get(name))
    if name in _DEPENDENCIES:
        installed = _find_installed(name)
        return installed is not None and installed.origin != origin
    return not (origin or "").startswith(("built-in", "frozen", *_STANDARD_PATH))


def _origin(module: object) -> str | None:
    try:
        # Not getattr, which would wake a module that is loaded lazily.
        origin: str | None = object.__getattribute__(module, "__spec__").origin
    except AttributeError:
        return None
    return origin


def _take_out(packages: set[str]) -> "dict[str, dict[str, ModuleType]]":
    taken: dict[str, dict[str, ModuleType]] = {}
    for name in list(sys.modules) if packages else ():
        if (package := name.partition(".")[0]) in packages:
            taken.setdefault(package, {})[name] = sys.modules.pop(name)
    return taken


def _hidden_imports(package: str) -> frozenset[str]:
    """Direct or not, judging by the modules' globals."""
    found, waiting = {package}, [package]
    while waiting:
        for module in _hidden.get(waiting.pop(), {}).values():
            imported = set(_packages_used_by(module)).intersection(_hidden) - found
            found |= imported
            waiting += imported
    return frozenset(found - {package})


def _packages_used_by(module: "ModuleType") -> "Iterator[str]":
    for value in list(vars(module).values()):
        if isinstance(value, type(sys)):
            yield value.__name__.partition(".")[0]
        elif callable(value):
            yield str(getattr(value, "__module__", "")).partition(".")[0]
