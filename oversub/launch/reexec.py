"""Replaces this process with an interpreter that starts oversub, with oversub's malloc preloaded.

The variables that this takes are put back before the program runs. So only oversub's own Python
ever has the library preloaded, and never a tool that it could upset.
"""

# Every Python child pays for this module's imports twice, so it keeps to what is built in.

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any, NoReturn

BOOT_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_boot")
BOOT = "_OVERSUB_BOOT"
"""Set to BOOT_FOLDER if children are to inherit oversub."""
ISOLATED = "_OVERSUB_ISOLATED"
"""Set if they are to inherit it even with -E or -I, which multiprocessing passes on to them."""
_VARIABLE = "_OVERSUB_LAUNCH"
PRELOAD = "_OVERSUB_PRELOAD"
"""Set if children are to preload: to LD_PRELOAD, as it would be with no other library in it."""


def exec_python(words: Sequence[str], changes: Mapping[str, str | None], launch: Any) -> NoReturn:
    """`changes` to the environment last until `restore`, which returns `launch`. Raises OSError."""
    original = original_environment()
    payload = {
        "originals": {name: original.get(name) for name in changes},
        "launch": launch,
        "name": None if launch else _read("/proc/self/comm"),
    }
    changed = {**original, **changes, _VARIABLE: marshal.dumps(payload).hex()}
    environment = {name: text for name, text in changed.items() if text is not None}
    os.execve(sys.executable, list(words), environment)


def restart_child() -> None:
    """For a child that has inherited oversub, before it has run anything. If this returns, the
    child goes on with its host arrays in RAM."""
    if PRELOAD not in os.environ:
        return
    changes = {"LD_PRELOAD": os.environ[PRELOAD]}
    if "LD_PRELOAD" in os.environ or not os.path.isabs(os.environ[PRELOAD]):
        from oversub.runtime import host_arrays

        changes = host_arrays.launch_environment(os.environ)
    try:
        exec_python(sys.orig_argv, changes, None)
    except OSError:
        return


def restore() -> Any:
    """Put the environment back. Returns the settings of `oversub run`, or None in a child."""
    if _VARIABLE not in os.environ:
        return None
    payload = marshal.loads(bytes.fromhex(os.environ.pop(_VARIABLE)))
    for name, value in payload["originals"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if payload["name"]:
        _rename_process(payload["name"].removesuffix("\n"))
    return payload["launch"]


def original_environment() -> dict[str, str]:
    """Ours, less the LC_CTYPE that Python sets in the C locale, where it also picks UTF-8 mode."""
    environment = dict(os.environ)
    if (entries := _read("/proc/self/environ")) is not None:
        environment.pop("LC_CTYPE", None)
        for entry in entries.split("\0"):
            if entry.startswith("LC_CTYPE="):
                environment["LC_CTYPE"] = entry.partition("=")[2]
    return environment


def _read(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return None


def _rename_process(name: str) -> None:
    """ps and pkill know a script with a #! line by the script's name, not by Python's."""
    try:
        with open("/proc/self/comm", "wb") as file:
            file.write(os.fsencode(name))
    except OSError:
        pass
