"""Passes oversub and its settings to child processes, through the environment.

A child in this Python gets to `_boot/sitecustomize.py`. Any other that starts CUDA has the driver
load liboversub.so (native/entry/runtime/injection.cpp). The rest take no notice.
"""

import json
import os
import site
import sys

from oversub._native import __file__ as _EXTENSION
from oversub.config import resolution, settings
from oversub.errors import OversubError
from oversub.launch import reexec
from oversub.runtime import host_arrays

_LAUNCH_GROUP = "_OVERSUB_LAUNCH_GROUP"
_PREFIX = "_OVERSUB_"
_SETTINGS = "_OVERSUB_SETTINGS"
_NATIVE = "_OVERSUB_NATIVE"
_INJECTION = "CUDA_INJECTION64_PATH"
_LIBRARY = os.path.join(os.path.dirname(os.path.abspath(_EXTENSION)), "liboversub.so")
_VERSION = 1


def receive() -> bool:
    """Put the parent's settings behind this process's own. False if there is no such parent."""
    if _SETTINGS not in os.environ:
        return False
    switch = settings.DECLARED["inherit"]
    if not switch.read(os.environ.get(switch.variable, "").strip() or "on", switch.variable).value:
        unexport()
        return False
    try:
        payload = json.loads(os.environ[_SETTINGS])
        if payload["version"] != _VERSION:
            raise ValueError
    except (ValueError, LookupError, TypeError):
        raise OversubError(
            f"{_SETTINGS} is damaged, or from another version of oversub; "
            "set OVERSUB_INHERIT=0 to start afresh"
        ) from None
    resolution.inherit(resolution.Preset.from_json(payload))
    return True


def export(in_force: settings.Settings, launch_group: str, native: str | None) -> None:
    """Have later children start with these settings. `native` is for those without our Python,
    and None if there is no driver."""
    payload = resolution.Preset.for_children(in_force).to_json() | {"version": _VERSION}
    os.environ[_SETTINGS] = json.dumps(payload)
    os.environ[_LAUNCH_GROUP] = launch_group
    os.environ[reexec.BOOT] = reexec.BOOT_FOLDER
    os.environ["_OVERSUB_PYTHON"] = f"{sys.hexversion}:{sys.prefix}"
    if sys.flags.ignore_environment:
        os.environ[reexec.ISOLATED] = "1"
    if not in_force.observe:
        os.environ[reexec.PRELOAD] = host_arrays.launch_environment({})["LD_PRELOAD"]
    needs_path = not path_file_is_read(user_site=bool(site.ENABLE_USER_SITE))
    if needs_path and os.pathsep not in reexec.BOOT_FOLDER:
        os.environ["PYTHONPATH"] = os.pathsep.join([reexec.BOOT_FOLDER, *_users_python_path()])
    if native is not None and not profiler_is_injected():
        os.environ[_NATIVE] = native
        os.environ[_INJECTION] = _LIBRARY


def unexport() -> None:
    """Have later children run without oversub."""
    for name in [name for name in os.environ if name.startswith(_PREFIX)]:
        del os.environ[name]
    if reexec.BOOT_FOLDER in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if theirs := _users_python_path():
            os.environ["PYTHONPATH"] = os.pathsep.join(theirs)
        else:
            del os.environ["PYTHONPATH"]


def begin_launch(in_force: settings.Settings) -> None:
    """For `oversub run`. Inside another launch, it has a summary of its own, and joins that one's
    trace unless it is given another."""
    os.environ.pop(_LAUNCH_GROUP, None)
    if f"{_PREFIX}BUDGET" in os.environ:
        from oversub.runtime import budget

        budget.leave_automatic_to_parent(in_force)
    if in_force.trace and in_force.trace != resolution.of_parent().trace:
        from oversub.runtime import tracing

        tracing.begin_run(in_force)


def profiler_is_injected() -> bool:
    return os.path.basename(os.environ.get(_INJECTION, "")) not in ("", "liboversub.so")


def _users_python_path() -> list[str]:
    entries = path.split(os.pathsep) if (path := os.environ.get("PYTHONPATH")) else []
    return [entry for entry in entries if entry != reexec.BOOT_FOLDER]


def path_file_is_read(*, user_site: bool) -> bool:
    """pip puts oversub.pth beside the package, where Python reads it unless --target was given."""
    folder = os.path.dirname(os.path.dirname(reexec.BOOT_FOLDER))
    read = [*site.getsitepackages(), *([site.USER_SITE] if user_site else [])]
    return folder in read and os.path.exists(os.path.join(folder, "oversub.pth"))
