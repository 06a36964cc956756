"""Runs in a process of tests/support/puppets.py, and does what comes through its pipe."""

import ast
import contextlib
import faulthandler
import json
import mmap
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback

import numpy as np

import oversub
from oversub._native import host

MIB = 1 << 20
faulthandler.register(signal.SIGUSR2)


def array(mib, value=1):
    return np.full(mib * MIB // 8, value, dtype=np.int64)


def is_all(x, value):
    return bool(x.min() == x.max() == value)


def objects(mib):
    """Memory that can be refused, but cannot move."""
    return [[bytes(900) for _ in range(1100)] for _ in range(mib)]


def escape(mib):
    """Memory that can neither move nor be refused."""
    memory = mmap.mmap(-1, mib * MIB, flags=mmap.MAP_PRIVATE)
    np.frombuffer(memory, np.uint8).fill(1)
    return memory


def usage():
    host.observe()
    return host.usage()


def make_child(how, pipes):
    if how == "exec":
        children.append(subprocess.Popen([sys.executable, __file__, pipes]))
    elif os.fork() == 0:
        try:
            serve(pipes)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def evaluate(source):
    """Returns the value of the last statement, if that is an expression."""
    module = ast.parse(textwrap.dedent(source))
    last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(module, "<test>", "exec"), names)
    return eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<test>", "eval"), names)


def serve(pipes):
    with open(f"{pipes}.in") as requests, open(f"{pipes}.out", "w", buffering=1) as replies:
        for request in requests:
            try:
                reply = {"value": evaluate(json.loads(request))}
            except Exception:
                reply = {"error": traceback.format_exc()}
            replies.write(json.dumps(reply, default=repr) + "\n")


children = []
names = dict(globals(), contextlib=contextlib, oversub=oversub, signal=signal, time=time)

if __name__ == "__main__":
    serve(sys.argv[1])
