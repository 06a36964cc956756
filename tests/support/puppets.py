"""Several processes under one test's control: launches, and their children."""

import contextlib
import itertools
import json
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from support import processes

MIB = 1 << 20
# Not in this folder, whose cuda.py would hide NVIDIA's package from it.
_PUPPET = Path(__file__).with_name("programs") / "puppet.py"


def wait_until(condition, describe=lambda: ""):
    deadline = time.monotonic() + processes.TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.02)


class Puppet:
    """Call it with Python text, to run that in its process and get the last expression's value."""

    def __init__(self, stage, pipes, launch):
        self._stage, self._pipes, self.launch = stage, pipes, launch
        self.pid = None

    def __call__(self, source):
        self.begin(source)
        return self.result()

    def connect(self):
        self.pid = self("os.getpid()")
        return self

    def begin(self, source):
        self._pipes[0].write(json.dumps(source).encode() + b"\n")

    def result(self):
        deadline, line = time.monotonic() + processes.TIMEOUT, b""
        while not line.endswith(b"\n"):
            has_ended = self.has_ended()
            if select.select([self._pipes[1]], [], [], 0.1)[0]:
                line += self._pipes[1].read(MIB)
            elif has_ended or time.monotonic() > deadline:
                self.launch.fail(f"process {self.pid} {'ended' if has_ended else 'hangs'}")
        reply = json.loads(line)
        if "error" in reply:
            self.launch.fail(reply["error"])
        return reply["value"]

    def wait_until(self, condition):
        wait_until(lambda: self(condition), lambda: f"{condition}\n{self.describe()}")

    def describe(self):
        members = self("[(m.pid, m.host // MIB, m.spill // MIB) for m in host.members()]")
        return f"{self('oversub.stats()')}\n{members}\n{self.stderr()}"

    def child(self, how):
        """`how` is "fork" or "exec"."""
        path, pipes = self._stage.make_pipes()
        self(f"make_child({how!r}, {path!r})")
        return Puppet(self._stage, pipes, self.launch).connect()

    def stderr(self):
        """Of its whole launch."""
        return self.launch.output()[1]

    def has_ended(self):
        try:
            process = psutil.Process(self.pid or self.launch.popen.pid)
            # Its memory and files last until its last thread has gone.
            return process.status() == "zombie" and process.num_threads() == 1
        except psutil.NoSuchProcess:
            return True

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        wait_until(self.has_ended)

    def exit(self):
        self.begin("sys.exit()")
        wait_until(self.has_ended)


class Stage(contextlib.ExitStack):
    """Its launches have a shared folder of their own, and end with it, children and all."""

    def __init__(self, folder, driver):
        super().__init__()
        self.folder = folder
        self.shared = folder / f"oversub-{os.geteuid()}"
        self.variables = {"OVERSUB_SHARED_DIR": folder, "OPENBLAS_NUM_THREADS": 1}
        self._driver = driver
        self._numbers = itertools.count()

    def make_pipes(self):
        path, pipes = str(self.folder / f"pipe{next(self._numbers)}"), []
        for end in ("in", "out"):
            os.mkfifo(f"{path}.{end}")
            pipes.append(self.enter_context(open(f"{path}.{end}", "r+b", buffering=0)))  # noqa: SIM115
        return path, pipes

    def begin_launch(self, *flags, plain=False, env=None):
        path, pipes = self.make_pipes()
        launcher = [] if plain else ["-m", "oversub", "run", *flags]
        environment = processes.environment(self._driver, self.variables | (env or {}))
        command = [sys.executable, *launcher, _PUPPET, path]
        launch = self.enter_context(processes.Process(command, env=environment, cwd=self.folder))
        # Nothing has reaped the group's leader yet, unless the test did so to see its status.
        self.callback(_end_group, launch.popen)
        return Puppet(self, pipes, launch)

    def launch(self, *flags, **options):
        return self.begin_launch(*flags, **options).connect()

    def refusal(self, *flags, **options):
        """What a launch says that does not start."""
        outcome = self.begin_launch(*flags, **options).launch.finish(processes.TIMEOUT, check=False)
        assert outcome.returncode in (1, 2) and "Traceback" not in outcome.stderr
        return outcome.stderr


def _end_group(leader):
    if leader.returncode is None:
        os.killpg(leader.pid, signal.SIGKILL)


def together(puppets, source):
    """Runs one step in all of them at once, and prints what came of it."""
    with watched(puppets, source.strip().splitlines()[0]):
        for puppet in puppets:
            puppet.begin(source)
        results = [puppet.result() for puppet in puppets]
        print(results, *(puppet.describe() for puppet in puppets), sep="\n")
    return results


@contextlib.contextmanager
def watched(puppets, step, patience=15):
    """Prints how long a step takes, and where each thread is if it takes too long."""
    print(f"== {step}", flush=True)
    start, alarm = time.monotonic(), threading.Timer(patience, _show_threads, [puppets])
    alarm.start()
    try:
        yield
    finally:
        alarm.cancel()
        alarm.join()
        print(f"== took {time.monotonic() - start:.1f} s", flush=True)


def _show_threads(puppets):
    for puppet in puppets:
        with contextlib.suppress(OSError):
            for task in Path(f"/proc/{puppet.pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    name, place = ((task / each).read_text().strip() for each in ("comm", "wchan"))
                    status = (task / "status").read_text().splitlines()
                    # A paused thread has all signals blocked.
                    facts = [line for line in status if line.startswith(("State", "SigBlk"))]
                    print(puppet.pid, task.name, name, place, *facts)
            puppet.send_signal(signal.SIGUSR2)
    time.sleep(0.5)
    print(*(puppet.stderr() for puppet in puppets), sep="\n", flush=True)


def resident_mib(*puppets):
    """What the kernel says that they hold together, with the pages of spill files that they map."""
    total = 0
    for puppet in puppets:
        counts = False
        for line in Path(f"/proc/{puppet.pid}/smaps").read_text().splitlines():
            words = line.split()
            if not words[0].endswith(":"):
                counts = len(words) == 5 or words[5] == "[heap]" or words[-1] == "(deleted)"
            elif words[0] == "Pss:" and counts:
                total += int(words[1])
    return total / 1024


@pytest.fixture
def stage(tmp_path, driver):
    with Stage(tmp_path, driver) as made:
        yield made
