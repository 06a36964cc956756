"""Drives the native recorder in a test's child process."""

import ctypes
import itertools
import os
from pathlib import Path

from support import libraries, simulator

from oversub import _native
from oversub.config import resolution
from oversub.runtime import tracing
from oversub.tools.trace.model import LEVELS, MEMORIES


def build(folder):
    core = Path(_native.__file__).with_name("liboversub.so")
    source = Path(__file__).parent / "native/recording.cpp"
    return libraries.build(source, folder / "librecording.so", f"-I{simulator.ROOT}/native", core)


class Recording:
    def __init__(self, library, path="job.trace", limit="256M"):
        self._library = ctypes.CDLL(library)
        self._addresses = itertools.count(1 << 20, 1 << 20)
        tracing.start(resolution.resolve(trace=os.path.abspath(path), trace_limit=limit))

    def call(self, name, *arguments):
        wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        return getattr(self._library, name)(*wide)

    def site(self, line, file=b"train.py", function=b"step", caller=0):
        return self.call("site", file, line, function, caller)

    def allocate(self, size, site, memory="gpu", pooled=False):
        block = next(self._addresses), size, site, MEMORIES.index(memory), pooled
        self.call("block", True, *block)
        return block

    def free(self, block):
        self.call("block", False, *block)

    def message(self, text, level="notice", site=0):
        self.call("message", LEVELS.index(level), text, site)
