"""Runs many cases in one child process, because importing a framework costs more than a case.

A module in cases/ is a batch, and each of its `case_*` functions is a case. A batch runs once, for
all pytest-xdist workers. When a case takes the process down, the rest go on in a new one.
"""

import ast
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases")
TIME_LIMIT = 150


@dataclass(frozen=True)
class Batch:
    module: str
    flags: tuple[str, ...] | None = None  # for `oversub run`; None runs plain Python
    variables: tuple[tuple[str, str], ...] = ()
    share: int = 0
    shares: int = 1

    @property
    def name(self):
        return f"{self.module}-{'plain' if self.flags is None else 'oversub'}-{self.share}"

    def in_shares(self, count):
        """So that several processes can run its cases at once."""
        return [replace(self, share=share, shares=count) for share in range(count)]

    def cases(self):
        return self.all_cases()[self.share :: self.shares]

    def all_cases(self):
        """Read from the source, since the module itself imports only where there is a GPU."""
        tree = ast.parse((CASES / f"{self.module}.py").read_text())
        names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        return [name.removeprefix("case_") for name in names if name.startswith("case_")]


def parameters(*batches):
    """A test's parameter for each case that these batches, all of one module, share."""
    module = batches[0].module
    return [pytest.param((case, batches), id=f"{module}-{case}") for case in batches[0].cases()]


def environment(variables=()):
    inherited = {name: v for name, v in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return {**inherited, **dict(variables)}


class Outcomes:
    """What the wanted cases gave, kept in a folder that the workers share."""

    def __init__(self, folder, wanted):
        self._folder = folder
        self._wanted = wanted

    def get(self, batch, case):
        # While another worker runs this batch, start on the others instead of waiting.
        for candidate in (batch, *self._wanted):
            if self._path(batch, "json").exists():
                break
            self._ensure(candidate, fcntl.LOCK_NB)
        self._ensure(batch)
        return json.loads(self._path(batch, "json").read_text())[case]

    def _path(self, batch, suffix):
        return self._folder / f"{batch.name}.{suffix}"

    def _ensure(self, batch, lock_flags=0):
        done = self._path(batch, "json")
        if done.exists():
            return
        with self._path(batch, "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | lock_flags)
            except BlockingIOError:
                return
            if not done.exists():
                draft = self._path(batch, "draft")
                draft.write_text(json.dumps(self._run(batch)))
                draft.rename(done)

    def _run(self, batch):
        outcomes = {}
        deadline = time.monotonic() + TIME_LIMIT
        while left := [case for case in self._wanted[batch] if case not in outcomes]:
            if time.monotonic() > deadline:
                return outcomes | {case: {"error": "not run: out of time"} for case in left}
            journal, ending = self._run_process(batch, left, deadline)
            if not journal:
                return outcomes | {case: {"error": f"never started: {ending}"} for case in left}
            # A case that began and has no later entry is the one that ended the process.
            outcomes |= {case: outcome or {"error": ending} for case, outcome in journal}
        return outcomes

    def _run_process(self, batch, cases, deadline):
        journal, log = self._path(batch, "journal"), self._path(batch, "log")
        journal.write_text("")
        launcher = [] if batch.flags is None else ["-m", "oversub", "run", *batch.flags]
        runner = [str(CASES / "runner.py"), str(journal), batch.module, *cases]
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *launcher, *runner],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment(batch.variables),
                start_new_session=True,
            )
        try:
            ending = f"exit status {process.wait(deadline - time.monotonic())}"
        except subprocess.TimeoutExpired:
            ending = "the batch ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        entries = [json.loads(line) for line in journal.read_text().splitlines()]
        ending = f"{ending}\n{log.read_text(errors='replace')[-3000:]}"
        if process.returncode and entries and (last := entries[-1][1]) and "error" not in last:
            last["error"] = f"the case passed, but the process then failed with {ending}"
        return entries, ending
