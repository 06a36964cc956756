"""Finds the file through which several processes share one budget, and agrees on its sizes."""

import contextlib
import dataclasses
import os
from pathlib import Path

from oversub._native import host as native
from oversub.config.settings import DECLARED, Settings
from oversub.config.sizes import Budget
from oversub.config.wording import quoted
from oversub.errors import OversubError
from oversub.runtime.shared_folder import VARIABLE as FOLDER_VARIABLE
from oversub.runtime.shared_folder import user_folder

VARIABLE = "_OVERSUB_BUDGET"
# In the order of the native BudgetKind.
SIZES = ("host_budget", "spill_budget", "device_budget")

_NAMED, _SUFFIX = "named-", ".budget"
_MEMORY_FILE = "oversub-budget"


class SharedBudget:
    """An open budget, which this process may or may not have joined. With "" for a path it is this
    process's alone, and `limitation` says why."""

    def __init__(self, path: str | Path, *, afresh: bool, limitation: str | None = None) -> None:
        self.path = os.fspath(path)
        self.limitation = limitation
        self._file = native.BudgetFile(os.fsencode(path), afresh)

    def sizes(self) -> dict[str, Budget | None]:
        return {name: _from_native(self._file.size(kind)) for kind, name in enumerate(SIZES)}

    def in_force(self, settings: Settings) -> Settings:
        """`settings`, with the budget's sizes for its own."""
        return with_sizes(settings, self.sizes())

    def resize(self, sizes: dict[str, Budget | None]) -> None:
        for name, size in sizes.items():
            self._file.set_size(SIZES.index(name), _to_native(size), True)

    def fixed_elsewhere(self) -> int:
        """What the other members hold and cannot move."""
        return self._file.fixed()

    def join(self, settings: Settings, *, inherited: bool) -> None:
        """The first to ask for a size sets it."""
        if not self._file.join(inherited):
            raise OversubError(f"{self._title} is full: 1024 processes share it already")
        os.environ[VARIABLE] = self.path
        for kind, name in enumerate(SIZES):
            self._file.set_size(kind, _to_native(getattr(settings, name)), False)
        for name, size in self.sizes().items():
            asked = getattr(settings, name)
            if not inherited and asked is not None and not _is_same(asked, size):
                native.alert(
                    f"{DECLARED[name].flag} {asked} has no effect: {self._title} has {size} "
                    "already, for all of its processes together"
                )

    def close(self) -> None:
        """For a budget that was not joined after all."""
        self._file.close()

    @property
    def _title(self) -> str:
        name = name_of(self.path)
        return f"the budget {quoted(name)}" if name else "the inherited budget"


def open_budget(name: str | None, inherited_path: str | None) -> SharedBudget:
    """The named one, or else the inherited one, or else a new one."""
    if name is not None:
        return _open_named(name)
    if inherited_path and (inherited := _open_inherited(inherited_path)):
        return inherited
    with contextlib.suppress(OversubError, native.BudgetFileError):
        return _open_in_folder(f"tree-{os.getpid()}-{os.urandom(4).hex()}{_SUFFIX}")
    try:
        return _open_in_memory()
    except OSError as error:
        problem = f"cannot be created ({error.strerror})"
    except native.BudgetFileError as error:
        problem = str(error)
    limitation = (
        f"the budget's shared memory {problem}, so a child process gets budgets of its own, "
        "and only its RAM counts in this one's"
    )
    return SharedBudget("", afresh=True, limitation=limitation)


def leave_automatic_to_parent(launch: Settings) -> None:
    """A launch that gives a size, inside a tree that has none, gets a budget of its own. Its size
    would otherwise bind its parent, and every later launch, for good."""
    path = os.environ[VARIABLE]
    if not path or launch.budget_name or all(getattr(launch, name) is None for name in SIZES):
        return
    if inherited := _open_inherited(path):
        if all(size is None for size in inherited.sizes().values()):
            del os.environ[VARIABLE]
        inherited.close()


def name_of(path: str) -> str | None:
    """None for the budget of one process tree."""
    file = os.path.basename(path)
    return file[len(_NAMED) : -len(_SUFFIX)] if file.startswith(_NAMED) else None


def with_sizes(settings: Settings, sizes: dict[str, Budget | None]) -> Settings:
    host, spill, device = (sizes[name] for name in SIZES)
    return dataclasses.replace(settings, host_budget=host, spill_budget=spill, device_budget=device)


def _open_named(name: str) -> SharedBudget:
    file = f"{_NAMED}{name}{_SUFFIX}"
    try:
        return _open_in_folder(file)
    except native.BudgetFileError as error:
        raise OversubError(
            f"cannot join the budget {quoted(name)}: {quoted(user_folder() / file)} {error}; "
            f"choose another name, or another place with {FOLDER_VARIABLE}"
        ) from None


def _open_inherited(path: str) -> SharedBudget | None:
    with contextlib.suppress(OSError, native.BudgetFileError):
        if path.endswith(_SUFFIX) or os.readlink(path).startswith(f"/memfd:{_MEMORY_FILE}"):
            return SharedBudget(path, afresh=False)
    # Its members have gone, or are on another machine. Our siblings make the same file.
    with contextlib.suppress(OversubError, native.BudgetFileError):
        if path.endswith(_SUFFIX):
            return _open_in_folder(os.path.basename(path))
    return None


def _open_in_folder(file: str) -> SharedBudget:
    folder = user_folder()
    # What killed processes have left.
    with contextlib.suppress(OSError):
        for other in os.listdir(folder):
            if other.endswith((_SUFFIX, ".gpu")):
                native.remove_if_abandoned(os.fsencode(folder / other))
    return SharedBudget(folder / file, afresh=True)


def _open_in_memory() -> SharedBudget:
    """Children reach it for as long as we live."""
    descriptor = os.memfd_create(_MEMORY_FILE)
    try:
        os.fchmod(descriptor, 0o600)
        return SharedBudget(f"/proc/{os.getpid()}/fd/{descriptor}", afresh=True)
    except BaseException:
        os.close(descriptor)
        raise


def _to_native(budget: Budget | None) -> int | float | None:
    if budget is None:
        return None
    return budget.size if budget.fraction is None else float(budget.fraction)


def _from_native(size: int | float | None) -> Budget | None:
    if size is None:
        return None
    return Budget(fraction=size) if isinstance(size, float) else Budget(size=size)


def _is_same(asked: Budget, size: Budget | None) -> bool:
    """The file keeps twelve digits of a fraction."""
    return size is not None and abs(asked.of(10**9) - size.of(10**9)) <= 1
