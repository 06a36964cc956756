"""Puts joblib's copies of arrays for its workers in spill files, when RAM has no room for them.

joblib dumps each large argument to a file in /dev/shm, which its workers map. In place of such a
file we leave a link to a spill file that has no name. joblib counts its users and removes it as
usual, and no exit can leave the data behind.
"""

import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oversub._native import SharedCopy, host, notice
from oversub.runtime import spill_dir

# Beyond an array's bytes: its pickled description, and padding.
_HEADER_SIZE = 1 << 16


class _Folder:
    """One that joblib chose for a call's copies, and that is in RAM."""

    def __init__(self) -> None:
        self.on_disk: dict[str, SharedCopy] = {}
        self._in_ram = 0
        self._room = 0

    def has_room_for(self, size: int) -> bool:
        """A copy in RAM can never move, and workers make arrays of their own from it. So the
        copies may take a third of the room that there is without them."""
        usage = host.usage().host
        room = usage.limit - usage.used + self._in_ram
        # The newest may not have been measured yet, which would overstate it.
        self._room = min(self._room, room) if self._in_ram else room
        return self._in_ram + size <= self._room // 3

    def add_in_ram(self, size: int) -> None:
        self._in_ram += size


class _Copies:
    """Each method stands in for the function of joblib's that it takes first."""

    def __init__(self) -> None:
        self._folders: dict[str, _Folder] = {}

    def choose_folder(self, choose: Callable[..., Any], name: str, temp_folder: Any = None) -> Any:
        folder, _ = chosen = choose(name, temp_folder)
        is_users = temp_folder is not None or "JOBLIB_TEMP_FOLDER" in os.environ
        if not is_users and spill_dir.memory_kind(Path(folder)):
            self._folders.setdefault(folder, _Folder())
        return chosen

    def reduce(self, reduce: Callable[..., Any], reducer: Any, array: Any) -> Any:
        """Thousands of arguments cannot each have a descriptor, so the rest go through the pipe."""
        if SharedCopy.are_too_many() and _is_new(reducer, array):
            folder = self._folders.get(reducer._temp_folder)
            if folder and not folder.has_room_for(array.nbytes):
                return pickle.loads, (pickle.dumps(array, pickle.HIGHEST_PROTOCOL),)
        return reduce(reducer, array)

    def dump(self, dump: Callable[..., Any], array: Any, filename: str) -> Any:
        """Returns the files that joblib has yet to close to other users."""
        folder = self._folders.get(os.path.dirname(filename))
        if folder is None:
            return dump(array, filename)
        if not folder.has_room_for(array.nbytes):
            self._close_unlinked(but=folder)
            if copy := SharedCopy.create(array.nbytes + _HEADER_SIZE):
                # To truncate it would give up its reservation.
                with open(copy.path, "r+b") as file:
                    dump(array, file)
                os.symlink(copy.path, filename)
                folder.on_disk[filename] = copy
                return []
        folder.add_in_ram(array.nbytes)
        return dump(array, filename)

    def delete_folder(self, delete: Callable[..., Any], folder: str, **options: Any) -> None:
        try:
            delete(folder, **options)
            self._folders.pop(folder, None)
        finally:
            self._close_unlinked()

    def _close_unlinked(self, but: _Folder | None = None) -> None:
        """A folder stays while a worker keeps one of its arrays."""
        for folder in list(self._folders.values()):
            for filename in list(folder.on_disk) if folder is not but else []:
                if not os.path.lexists(filename):
                    folder.on_disk.pop(filename, None)


def _is_new(reducer: Any, array: Any) -> bool:
    """Whether no file holds it yet."""
    if sys.modules[type(reducer).__module__].has_shareable_memory(array):
        return False
    try:
        name = reducer._memmaped_arrays.get(array)
    except KeyError:
        return True
    return not os.path.exists(os.path.join(reducer._temp_folder, name))


def install() -> None:
    module, copies = sys.modules["joblib._memmapping_reducer"], _Copies()
    try:
        places: list[tuple[Any, str, Callable[..., Any]]] = [
            (module, "_get_temp_dir", copies.choose_folder),
            (module, "dump", copies.dump),
            (module, "delete_folder", copies.delete_folder),
            (module.ArrayMemmapForwardReducer, "__call__", copies.reduce),
        ]
        wrappers = [_wrap(getattr(owner, name), ours) for owner, name, ours in places]
    except AttributeError as error:
        notice(
            f"oversub cannot adapt to this joblib ({error}). "
            "If its copies do not fit in RAM, set JOBLIB_TEMP_FOLDER to a folder on a disk"
        )
        return
    for (owner, name, _), wrapper in zip(places, wrappers, strict=True):
        setattr(owner, name, wrapper)


def _wrap(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return ours(theirs, *arguments, **keywords)

    return wrapper
