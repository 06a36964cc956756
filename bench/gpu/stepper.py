"""Runs a program one print at a time: `stepper.py (plain | oversub) program.py [arguments]`.

Each print becomes a line of JSON with the time since the last one, and the program then waits for
a line on stdin. That lets the harness take turns between two programs.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import io
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path


def pool_size() -> int:
    """GPU memory that the frameworks hold. The rest of a plain run's use is its context."""
    size = 0
    if torch := sys.modules.get("torch"):
        size += torch.cuda.memory_reserved()
    if cupy := sys.modules.get("cupy"):
        size += cupy.get_default_memory_pool().total_bytes()
    if jax := sys.modules.get("jax"):
        size += jax.devices()[0].memory_stats().get("pool_bytes", 0)
    return size


class Stepper(io.TextIOBase):
    def __init__(self, under_oversub: bool) -> None:
        self._under_oversub = under_oversub
        self._harness = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # what C libraries print is not for the harness
        self._text = ""
        self._start = time.perf_counter()

    def write(self, text: str) -> int:
        self._text += text
        if text.endswith("\n"):
            seconds = time.perf_counter() - self._start
            self.report(text=self._text.rstrip(), seconds=seconds)
            self._text = ""
            self._start = time.perf_counter()
        return len(text)

    def report(self, **message: object) -> None:
        if self._under_oversub:
            import oversub

            message["stats"] = dataclasses.asdict(oversub.stats())
        self._harness.write(json.dumps(message) + "\n")
        if core := sys.stdin.readline().strip():
            os.sched_setaffinity(0, {int(core)})  # this thread only


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    mode, *sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(__file__).parents[1] / "programs")  # peers import what they rival
    sys.stdout = stepper = Stepper(under_oversub=mode == "oversub")
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        sys.stdout = sys.__stdout__
    stepper.report(pool_size=pool_size())


if __name__ == "__main__":
    main()
