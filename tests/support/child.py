"""The child's side of support.processes: calls functions of test files as the parent asks."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # Searching pytest's objects would take a fifth of a short test.
    del sys.path[0]  # This folder's cuda.py would hide NVIDIA's package.

import ast
import faulthandler
import functools
import signal
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path

from _pytest.assertion.rewrite import rewrite_asserts

from support.cuda import Cuda


@functools.cache
def load(path):
    source = path.read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, str(path))  # So that a failed assert shows its values.
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    exec(compile(tree, path, "exec"), module.__dict__)
    return module


@functools.cache
def started_cuda():
    return Cuda().start()


FIXTURES = {"cuda": started_cuda, "bare_cuda": Cuda}


def call(path, name, arguments, keywords, fixtures):
    try:
        function = getattr(load(Path(path)), name)
        return None, function(*arguments, **keywords, **{f: FIXTURES[f]() for f in fixtures})
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException:  # pytest.raises fails with one that is no Exception.
        return traceback.format_exc(), None


def serve(parent):
    gc.freeze()
    gc.enable()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    while request := parent.recv():
        reply = call(*request)
        sys.stdout.flush()
        parent.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv.pop())))
