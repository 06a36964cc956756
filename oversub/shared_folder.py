"""The private folder through which one user's processes find each other."""

import os
import stat
from pathlib import Path

from oversub.errors import OversubError
from oversub.wording import quoted

VARIABLE = "OVERSUB_SHARED_DIR"
# Not $TMPDIR or $XDG_RUNTIME_DIR, which differ between one user's launches.
_PLACES = ("/dev/shm", "/tmp")


def user_folder() -> Path:
    """Made if need be, in shared memory where there is any. Only this user can enter it.

    Raises OversubError if there is no place for it, or if what is there is not such a folder.
    """
    chosen = os.environ.get(VARIABLE)
    problems = []
    for place in (os.path.abspath(chosen),) if chosen else _PLACES:
        folder = Path(place, f"oversub-{os.geteuid()}")
        try:
            if not os.path.lexists(folder):
                folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
        except OSError as error:
            problems.append(f"{quoted(folder)} ({error.strerror})")
            continue
        if problem := _why_not_private(found):
            raise OversubError(
                f"{quoted(folder)} {problem}; remove it, or set {VARIABLE} to another place"
            )
        return folder
    raise OversubError(
        f"cannot create {' or '.join(problems)}; set {VARIABLE} to a writable local folder"
    )


def _why_not_private(found: os.stat_result) -> str | None:
    if stat.S_ISLNK(found.st_mode):
        return "is a symbolic link"
    if not stat.S_ISDIR(found.st_mode):
        return "is not a folder"
    if found.st_uid != os.geteuid():
        return "belongs to another user"
    return "is open to other users" if found.st_mode & 0o077 else None
