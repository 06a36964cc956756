"""`oversub run -- program` against the program alone: signals, the terminal and the exit."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from support.paging import wait_until

RUN = [sys.executable, "-m", "oversub", "run", "--"]

# `env` makes it a program that is not Python's. It names each signal that it gets.
LISTENER = [
    *("env", sys.executable, "-ISuc"),
    "import os, signal\n"
    "awaited = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGRTMIN]\n"
    "signal.pthread_sigmask(signal.SIG_BLOCK, awaited)\n"
    "print(os.getpid())\n"
    "while True: print(signal.sigwait(awaited).name)",
]


@contextlib.contextmanager
def started(command, **options):
    options = {"stdout": subprocess.PIPE, "text": True, "preexec_fn": os.setpgrp} | options
    with subprocess.Popen([*RUN, *command], **options) as supervisor:
        try:
            yield supervisor
        finally:
            supervisor.kill()


@contextlib.contextmanager
def listening(**options):
    """The supervisor, once it relays signals, and the program."""
    with started(LISTENER, **options) as supervisor:
        program = psutil.Process(int(supervisor.stdout.readline()))
        wait_until(lambda: len(psutil.Process(supervisor.pid).children()) == 2)
        yield supervisor, program


def outcome(command, **options):
    done = subprocess.run(command, input=b"typed\n", capture_output=True, **options)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ('read line; echo "$0 $1 $line"; echo said >&2; exit 7', 7),
        ("kill -TERM $$", -signal.SIGTERM),
        ("kill -KILL $$", -signal.SIGKILL),
        ("ulimit -c 0; kill -SEGV $$", -signal.SIGSEGV),
        ("exit 137", 137),
    ],
)
def test_it_ends_as_the_program_does(script, status):
    command = ["sh", "-c", script, "--quiet", ""]
    assert outcome([*RUN, *command]) == outcome(command)
    assert outcome(command)[0] == status


def test_the_program_starts_with_the_signals_and_files_that_it_was_given():
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    with open(os.devnull) as extra:
        options = {"preexec_fn": prepare, "pass_fds": [extra.fileno()]}
        for command in (["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]):
            assert outcome([*RUN, *command], **options) == outcome(command, **options)


def test_each_signal_arrives_once_whether_sent_to_the_supervisor_or_to_the_group():
    with listening() as (supervisor, _):
        for send in (os.kill, os.killpg, os.killpg, os.kill):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                send(supervisor.pid, number)
                assert supervisor.stdout.readline() == f"{number.name}\n"
                # Lower numbers are taken first, so a second copy would come before this.
                os.kill(supervisor.pid, signal.SIGRTMIN)
                assert supervisor.stdout.readline() == "SIGRTMIN\n"


def test_it_stops_and_goes_on_with_the_program():
    with listening() as (supervisor, program):
        for send in (os.killpg, os.kill):
            send(supervisor.pid, signal.SIGTSTP)
            assert os.WSTOPSIG(os.waitpid(supervisor.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
            assert program.status() == psutil.STATUS_STOPPED
            send(supervisor.pid, signal.SIGCONT)
            os.kill(supervisor.pid, signal.SIGRTMIN)
            assert supervisor.stdout.readline() == "SIGRTMIN\n"


def test_killing_the_supervisor_kills_the_program():
    with listening() as (supervisor, _):
        family = psutil.Process(supervisor.pid).children()
        supervisor.kill()
        assert supervisor.stdout.read() == ""

        def is_gone(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.status() == psutil.STATUS_ZOMBIE
            return True

        wait_until(lambda: all(map(is_gone, family)))


def test_a_pipe_closes_when_the_program_closes_it():
    with started(["sh", "-c", "exec >&-; read line"], stdin=subprocess.PIPE) as supervisor:
        assert supervisor.stdout.read() == "" and supervisor.poll() is None


def test_the_program_has_the_terminal():
    terminal, line = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(line), os.O_RDWR))
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    script = 'read line </dev/tty; echo "$line"; exec sleep 60'
    with started(["sh", "-c", script], stdin=line, preexec_fn=take_terminal) as supervisor:
        os.write(terminal, b"typed\n")
        assert supervisor.stdout.readline() == "typed\n"
        os.write(terminal, b"\x03")
        assert supervisor.wait() == -signal.SIGINT
    os.close(terminal)
    os.close(line)


@pytest.mark.parametrize(
    ("text", "mode", "status", "cause"),
    [
        ("#!/bin/sh\n", 0o644, 126, b"Permission denied"),
        ("#!/no/such/shell\n", 0o755, 127, b"its interpreter is missing"),
    ],
)
def test_a_program_that_cannot_start_gets_a_shells_status(tmp_path, text, mode, status, cause):
    (tmp_path / "job").write_text(text)
    (tmp_path / "job").chmod(mode)
    line = b"oversub: cannot start './job': " + cause + b"\n"
    assert outcome([*RUN, "./job"], cwd=tmp_path) == (status, b"", line)
