"""Runs `oversub top`: live on a terminal, and once anywhere else."""

import contextlib
import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from oversub.runtime.shared_folder import user_folder
from oversub.tools.top import jobs, pages, view

_REFRESH = 1.0
# Long enough for every process to report twice, which rates need.
_FIRST_SAMPLE = 0.6
_SCROLL = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b"\x1bOB": 1, b"\x1bOA": -1}


class _Sampler:
    def __init__(self) -> None:
        self._reports: list[pages.Report] = []
        self.sample()

    def sample(self) -> None:
        before, now = self._reports, time.monotonic()
        self._reports, self.problems = pages.read_all(user_folder())
        self.jobs = jobs.assess(before, self._reports, now)


def run(*, once: bool, as_json: bool) -> None:
    sampler = _Sampler()
    console = Console(highlight=False)
    on_terminal = sys.stdout.isatty()
    if on_terminal and not (once or as_json or console.is_dumb_terminal) and _is_foreground():
        with contextlib.suppress(KeyboardInterrupt):
            _watch(sampler, console)
        return
    if sampler.jobs:
        time.sleep(_FIRST_SAMPLE)
        sampler.sample()
    if as_json:
        print(json.dumps(jobs.as_json(sampler.jobs, sampler.problems), indent=2))
        return
    for line in view.lines(sampler.jobs, sampler.problems, console.width if on_terminal else None):
        line.rstrip()
        console.print(line, soft_wrap=True)


def _is_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except OSError:  # Not our controlling terminal, so it has no foreground for us.
        return True


def _watch(sampler: _Sampler, console: Console) -> None:
    while True:
        screen = Live(console=console, screen=True, auto_refresh=False)
        with _signals() as signals, _keys() as keys, screen:
            suspends = _refresh_until_told(sampler, screen, signals, keys)
        if not suspends:
            return
        # Only now that the terminal is as the shell left it.
        os.kill(os.getpid(), signal.SIGTSTP)


def _refresh_until_told(sampler: _Sampler, screen: Live, signals: int, keys: list[int]) -> bool:
    """True for Ctrl-Z, and False for the end."""
    scroll = 0
    due = time.monotonic() + _FIRST_SAMPLE
    while True:
        if time.monotonic() >= due:
            sampler.sample()
            due = time.monotonic() + _REFRESH
        scroll = _draw(screen, sampler, scroll)
        for fd in select.select([signals, *keys], [], [], max(due - time.monotonic(), 0))[0]:
            received = os.read(fd, 256)
            if fd == signals:
                if set(received) - {signal.SIGWINCH}:
                    return set(received) <= {signal.SIGWINCH, signal.SIGTSTP}
            elif not received or b"q" in received:
                return False
            else:
                scroll += sum(step * received.count(key) for key, step in _SCROLL.items())


def _draw(live: Live, sampler: _Sampler, scroll: int) -> int:
    """Returns how far it is scrolled, which may be less than was asked."""
    width, height = live.console.size
    body = view.lines(sampler.jobs, sampler.problems, width)
    room = max(height - 1, 1)
    scroll = max(min(scroll, len(body) - room), 0)
    count = sum(len(job.processes) for job in sampler.jobs)
    title = f"oversub top: {count} {'process' if count == 1 else 'processes'}, q quits"
    bar = Text(title + (", arrows scroll" if len(body) > room else ""), "reverse")
    bar.truncate(width, overflow="ellipsis", pad=True)
    live.update(Group(bar, *body[scroll : scroll + room]), refresh=True)
    return scroll


@contextlib.contextmanager
def _keys() -> Iterator[list[int]]:
    """The descriptor from which keys come as they are pressed, if there is one."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    fd = sys.stdin.fileno()
    before = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    try:
        yield [fd]
    finally:
        with contextlib.suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(fd, termios.TCSAFLUSH, before)


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """A descriptor from which the numbers of signals come, so that `select` waits for them too."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    numbers = (signal.SIGWINCH, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    before = signal.set_wakeup_fd(writer)
    try:
        yield reader
    finally:
        signal.set_wakeup_fd(before)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(reader)
        os.close(writer)
