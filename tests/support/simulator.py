"""Builds the simulated driver, and says how a process selects it."""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def cmake(*arguments):
    """Runs cmake, which like ninja may be in a virtual environment that is not activated."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    if "-S" in arguments and shutil.which("ninja", path=path):
        arguments = (*arguments, "-G", "Ninja")
    result = subprocess.run(
        ["cmake", *map(str, arguments)],
        env={**os.environ, "PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if result.returncode:
        # Every later test would only compile again, and fail alike.
        pytest.exit(f"cmake failed:\n{result.stdout}", returncode=1)


@functools.cache
def build(sanitize="", target="all", project="sim", extra=()):
    """The folder that tests/`project` is built in, up to date. Concurrent runs take turns."""
    folder = ROOT / "build" / "-".join(filter(None, [Path(project).name, sanitize]))
    folder.mkdir(parents=True, exist_ok=True)
    settings = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DOVERSUB_SANITIZE={sanitize}",
        f"-DOVERSUB_WERROR={'ON' if os.environ.get('CI') else 'OFF'}",
        *extra,
    ]
    # A cache made elsewhere, or by another Python, names paths that may not exist here.
    stamp, wanted = folder / "configured", repr([str(ROOT), settings])
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            (folder / "CMakeCache.txt").unlink(missing_ok=True)
            cmake("-S", ROOT / "tests" / project, "-B", folder, *settings)
            stamp.write_text(wanted)
        cmake("--build", folder, "--target", target)
    return folder


def environment():
    """Selects the simulated driver; with SIM_SANITIZE=address or thread, a sanitized build."""
    sanitize = os.environ.get("SIM_SANITIZE", "")
    folder = build(sanitize)
    search = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(search),
        "OVERSUB_CUPTI_LIBRARY": str(folder / "libcupti.so.13"),
    }
    if sanitize:
        # Python is not instrumented, so the runtime is preloaded, and it must find __cxa_throw.
        runtime = {"address": "libasan.so", "thread": "libtsan.so"}[sanitize]
        variables["LD_PRELOAD"] = f"{_compiler_file(runtime)} {_compiler_file('libstdc++.so')}"
        variables["ASAN_OPTIONS"] = "detect_leaks=0:handle_segv=0"
        variables["TSAN_OPTIONS"] = "halt_on_error=1:handle_segv=0"
    return variables


@functools.cache
def _compiler_file(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
