"""The private folder through which one user's processes find each other."""

import errno
import itertools
import os
import stat
from pathlib import Path

from oversub.config.wording import quoted
from oversub.errors import OversubError

VARIABLE = "OVERSUB_SHARED_DIR"
# Not $TMPDIR or $XDG_RUNTIME_DIR, which differ between one user's launches.
_PLACES = ("/dev/shm", "/tmp")


def user_folder() -> Path:
    """Made if need be, in shared memory where there is any. Only this user can enter it.

    Raises OversubError if there is no place for it, or if this user has put something else there.
    """
    chosen = os.environ.get(VARIABLE)
    problems = []
    for place in map(Path, (os.path.abspath(chosen),) if chosen else _PLACES):
        first = place / f"oversub-{os.geteuid()}"
        try:
            folder = _find(first) or _make(first)
            found = folder.lstat()
        except OSError as error:
            problems.append(f"{quoted(first)} ({error.strerror})")
            continue
        if problem := _why_not_private(found):
            raise OversubError(
                f"{quoted(folder)} {problem}; remove it, or set {VARIABLE} to another place"
            )
        return folder
    raise OversubError(
        f"cannot create {' or '.join(problems)}; set {VARIABLE} to a writable local folder"
    )


def _find(first: Path) -> Path | None:
    """A later name stays in use even if whoever took the first gives it up."""
    if _is_ours(first):
        return first
    return min(filter(_is_ours, first.parent.glob(f"{first.name}.[0-9]*")), default=None)


def _make(first: Path) -> Path:
    """Anyone can take a name, but not all of them. Processes that race arrive at the same one."""
    folder, numbers = first, itertools.count(1)
    while True:
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:
            if _is_ours(folder):
                return folder
            folder = first.with_name(f"{first.name}.{next(numbers)}")
            continue
        if _is_ours(folder):
            return folder
        folder.rmdir()
        raise PermissionError(errno.EPERM, "a new folder there belongs to another user")


def _is_ours(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except FileNotFoundError:
        return False


def _why_not_private(found: os.stat_result) -> str | None:
    if stat.S_ISLNK(found.st_mode):
        return "is a symbolic link"
    if not stat.S_ISDIR(found.st_mode):
        return "is not a folder"
    if found.st_uid != os.geteuid():
        return "belongs to another user"
    return "is open to other users" if found.st_mode & 0o077 else None
