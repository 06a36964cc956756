"""Runs a program that is not Python's as a child, while this process keeps the budgets for it.

To whoever started `oversub run`, this process stands for the program: it passes signals on, stops
when the program stops, and ends as the program ends. The two share a process group and a terminal.
"""

import contextlib
import ctypes
import errno
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from oversub._native import ending
from oversub.config.settings import Settings
from oversub.config.wording import quoted
from oversub.errors import OversubError, SettingError
from oversub.launch import inheritance, lifecycle, reexec
from oversub.launch.python_command import OtherCommand

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_AWAITED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80


def run(command: OtherCommand, in_force: Settings) -> NoReturn:
    if not in_force.inherit:
        raise SettingError(
            f"{quoted(command.words[0])} is not a Python program, so it can only inherit oversub; "
            "unset OVERSUB_INHERIT, or inherit in the profile"
        )
    if inheritance.profiler_is_injected():
        raise OversubError(
            "a profiler has set CUDA_INJECTION64_PATH, which oversub needs for a program that is "
            "not Python's; run one of the two at a time"
        )
    # Before there are threads, so that none of them takes a signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    descriptors = _inheritable_descriptors()
    inheritance.begin_launch(in_force)
    lifecycle.start(in_force, supervising=True)
    program = _start(command, mask)
    _release(descriptors)
    # The watchdog ends a program with SIGTERM only where that is handled.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = _relay_signals(program)
    # A program without oversub cannot set the status by itself.
    _end_like(ending.OUT_OF_MEMORY if ending.just_ended_descendant() == program.pid else status)


def _start(command: OtherCommand, mask: set[int | signal.Signals]) -> "subprocess.Popen[bytes]":
    supervisor, prctl = os.getpid(), ctypes.CDLL(None).prctl
    # Were it ignored here, the program's exit status would be lost.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # What cannot be passed on.
        if os.getppid() != supervisor:
            os._exit(1)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        return subprocess.Popen(
            command.words,
            executable=command.path,
            env=reexec.original_environment(),
            close_fds=False,
            preexec_fn=prepare,
        )
    except OSError as error:
        missing = error.errno == errno.ENOENT
        cause = "its interpreter is missing" if missing else error.strerror
        print(f"oversub: cannot start {quoted(command.path)}: {cause}", file=sys.stderr)
        sys.exit(127 if missing else 126)


def _inheritable_descriptors() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.get_inheritable(descriptor) and descriptor != 2:
                found.append(descriptor)
    return found


def _release(descriptors: list[int]) -> None:
    """When the program closes a pipe, the other end must see it closed."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _relay_signals(program: "subprocess.Popen[bytes]") -> int:
    """Returns the program's exit status, or its signal negated."""
    with contextlib.closing(_GroupSignalProbe()) as probe:
        while True:
            received = signal.sigwaitinfo(_AWAITED)
            if received.si_signo != signal.SIGCHLD:
                if not (probe.saw(received) and os.getpgid(program.pid) == os.getpgrp()):
                    with contextlib.suppress(PermissionError):
                        os.kill(program.pid, received.si_signo)
                continue
            pid, status = os.waitpid(program.pid, os.WNOHANG | os.WUNTRACED)
            if pid and not os.WIFSTOPPED(status):
                program.returncode = os.waitstatus_to_exitcode(status)
                return program.returncode
            # Not SIGSTOP: whoever sent that to the program will continue only the program.
            if pid and os.WSTOPSIG(status) in _STOPS:
                _take_default_action(os.WSTOPSIG(status))


class _GroupSignalProbe:
    """Tells a signal for the whole process group, which the program has had already, from one for
    this process alone. Linux does not, so an idle member of the group keeps its signals pending."""

    def __init__(self) -> None:
        self._process = self._start_process()

    def saw(self, received: signal.struct_siginfo) -> bool:
        if self._process is None:
            return received.si_code == _SI_KERNEL
        status = Path(f"/proc/{self._process.pid}/status").read_bytes()
        pending = re.search(rb"ShdPnd:\s*(\w+)", status)
        if not pending or not int(pending[1], 16) >> (received.si_signo - 1) & 1:
            return False
        fresh = self._start_process()
        self.close()
        self._process = fresh
        return True

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    @staticmethod
    def _start_process() -> "subprocess.Popen[bytes] | None":
        """It inherits our blocked signals, and ends when its input does."""
        nowhere = subprocess.DEVNULL
        try:
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, env={}
            )
        except OSError:
            return None


def _take_default_action(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _end_like(status: int) -> NoReturn:
    # If either is true, our exit handler replaces the status.
    if status < 0 and not (ending.was_asked() or ending.just_ended_descendant()):
        lifecycle.finish()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the program's.
        _take_default_action(-status)
    sys.exit(status)
