"""Connects large mallocs to the native code that puts them in files when they do not fit."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from oversub._native import __file__ as _EXTENSION
from oversub._native import host

_LIBRARY = Path(_EXTENSION).absolute().with_name("liboversub_malloc.so")
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"


def launch_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to set for the interpreter's exec. Put them back after it, for its children."""
    others = environ.get("LD_PRELOAD", "")
    # A sanitizer must come first, and owns malloc.
    if any(f"lib{kind}san" in others for kind in "atl"):
        return {}
    if " " not in str(_LIBRARY):
        return {"LD_PRELOAD": _prepend(str(_LIBRARY), others)}
    # LD_PRELOAD splits at spaces, and the search path does not.
    return {
        "LD_PRELOAD": _prepend(_LIBRARY.name, others),
        "LD_LIBRARY_PATH": _prepend(str(_LIBRARY.parent), environ.get("LD_LIBRARY_PATH", "")),
    }


def attach(spill_dir: Path | None) -> bool:
    """Take charge of large mallocs from now on, with or without `launch_environment`."""
    if not host.hook_malloc(os.fsencode(spill_dir or "")):
        return False
    # Arrow has an allocator of its own, unless told to use malloc.
    if _ARROW_POOL not in os.environ:
        os.putenv(_ARROW_POOL, "system")
        if arrow := sys.modules.get("pyarrow"):
            arrow.set_memory_pool(arrow.system_memory_pool())
    return True


def _prepend(entry: str, entries: str) -> str:
    return f"{entry}:{entries}" if entries else entry
