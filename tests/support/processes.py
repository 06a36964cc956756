"""Runs test code in child processes, since a process chooses its driver once, as it loads it."""

import contextlib
import dataclasses
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support import managed, simulator

TIMEOUT = 60
CHILD_FIXTURES = ("cuda", "bare_cuda")
_TESTS = simulator.ROOT / "tests"


@dataclasses.dataclass
class Outcome:
    returncode: int
    stdout: str
    stderr: str
    value: object = None  # What the function returned.


def environment(driver, extra=None):
    """For a child on "sim" or "real". None in `extra` removes a variable."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("OVERSUB_")}
    inherited = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [*inherited, _TESTS]))
    variables["OVERSUB_MEMORY"] = "paged"
    variables["OVERSUB_HIDE"] = os.environ.get("OVERSUB_HIDE")
    if driver == "sim":
        variables |= simulator.environment()
    variables |= extra or {}
    if driver != "sim":
        _guard_against_managed_memory(variables)
    return {name: str(value) for name, value in variables.items() if value is not None}


def _guard_against_managed_memory(variables):
    if managed.allowed_on_hardware():
        variables[managed.CONSENT] = "1"
    elif (
        "managed" in os.environ.get("PYTEST_CURRENT_TEST", "")
        or variables.get("OVERSUB_MEMORY") != "paged"
        or variables.get(managed.CONSENT)
    ):
        pytest.fail(f"managed memory on a real GPU needs {managed.CONSENT}=1")


class Process:
    """A child in its own process group, whose output goes to files, so that it never blocks."""

    def __init__(self, command, **options):
        with contextlib.ExitStack() as stack:
            self._output = [stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2)]
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=self._output[0],
                stderr=self._output[1],
                start_new_session=True,
                **options,
            )
            self._files = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
        self._files.close()

    def output(self):
        for file in self._output:
            file.seek(0)
        return [file.read().decode(errors="replace") for file in self._output]

    def fail(self, reason):
        stdout, stderr = self.output()
        pytest.fail(f"{reason}\n--- stdout\n{stdout}--- stderr\n{stderr}", pytrace=False)

    def finish(self, timeout, check=True):
        try:
            status = self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.fail(f"the child did not exit within {timeout} s")
        if check and status:
            self.fail(f"the child's exit status was {status}")
        return Outcome(status, *self.output())


class Interpreter(Process):
    """A Python process that calls top-level functions of test files."""

    def __init__(self, **options):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, _TESTS / "support/child.py", theirs.fileno()]
            super().__init__(command, pass_fds=[theirs.fileno()], **options)
        self._files.enter_context(self._pipe)

    def call(self, function, arguments=(), keywords=None, timeout=TIMEOUT, may_exit=False):
        if function.__qualname__ != function.__name__:
            raise ValueError(f"{function.__qualname__} is not at the top level of its file")
        fixtures = [p for p in inspect.signature(function).parameters if p in CHILD_FIXTURES]
        path = inspect.getfile(inspect.unwrap(function))
        self._pipe.send((path, function.__name__, arguments, keywords or {}, fixtures))
        if not self._pipe.poll(timeout):
            self.popen.send_signal(signal.SIGUSR2)  # Prints the stack of each thread.
            time.sleep(0.5)
            self.fail(f"{function.__name__} did not return within {timeout} s")
        try:
            failure, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            if may_exit:
                return None
            self.fail(f"the child ended with status {self.popen.wait(timeout)}")
        if failure:
            self.fail(failure)
        return value

    def finish(self, timeout, check=True):
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        return super().finish(timeout, check)


def run(target, *arguments, driver, cwd, env=None, timeout=TIMEOUT, check=True, keywords=None):
    """Runs a function, a Python file, Python text or a command (a list) in a fresh process.

    A function's arguments and result are pickled, and its parameter `cuda` or `bare_cuda` is
    supplied; an exception in it fails the test. With `check`, so does an exit status other than 0.
    """
    options = {"env": environment(driver, env), "cwd": cwd}
    if callable(target):
        with Interpreter(**options) as child:
            value = child.call(target, arguments, keywords, timeout, may_exit=not check)
            return dataclasses.replace(child.finish(timeout, check), value=value)
    if isinstance(target, Path):
        target = [sys.executable, target]
    elif isinstance(target, str):
        target = [sys.executable, "-c", target]
    with Process([*target, *arguments], **options) as child:
        return child.finish(timeout, check)
