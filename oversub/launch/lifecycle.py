"""Starts oversub in this process, carries it through a fork, and stops it at exit."""

import _thread
import atexit
import os
import sys
from collections.abc import Mapping

from oversub import private_imports
from oversub._native import gpu, launch_group, notice, set_quiet, trace
from oversub.config.resolution import doubtful_variables, resolve
from oversub.config.settings import NOT_WHEN_OBSERVING, Settings
from oversub.config.wording import listed
from oversub.errors import SettingError
from oversub.frameworks import adapters, notebook
from oversub.launch import exit_summary, fork_warning, inheritance
from oversub.outofcore.progress import Progress
from oversub.runtime import attribution, spill_dir, status_page
from oversub.runtime.governor import Governor
from oversub.runtime.gpu_setup import GpuSetup

# What the pager has been built on by the time that the program could change it.
_FIXED_AT_START = ("spill_dir", "placement", "chunk_size", "hide")


class _Running:
    """Owns the parts, and the only exit and fork handlers that they have in Python."""

    def __init__(self, settings: Settings, inherited: bool, supervising: bool) -> None:
        self.settings = settings
        self._inherited = inherited
        self._finished_in = 0
        with private_imports.Scope():  # It may search for CUPTI with cuda.pathfinder.
            self._gpu = GpuSetup(settings)
        self._governor: Governor | None = None
        if not supervising:  # The program's trace is the one to bear the name.
            _trace(settings)
        if not settings.observe:
            self._gpu.spill_dir = spill_dir.choose(settings.spill_dir)
            self._governor = Governor(settings, self._gpu.spill_dir)
            self._governor.start(inherited)
        self._launch_group = launch_group.join_or_found()
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._resume_in_child)
        _set_quiet(settings.quiet)
        limitations = [
            self._gpu.kind.limitation,
            self._governor.limitation if self._governor else None,
        ]
        for warning in filter(None, [*doubtful_variables(), *limitations]):
            notice(warning)
        if not supervising:
            attribution.start(settings)
            if settings.observe:
                adapters.observe()
            self._gpu.configure(settings)
            if self._governor:
                adapters.install_for_host()
            if self._governor and self._gpu.has_driver:
                adapters.install(settings, self._governor)
        self._announce(settings)
        fork_warning.ignore_own_threads()

    def update(self, settings: Settings) -> None:
        before = self.settings
        if settings.observe != before.observe:
            raise SettingError("observe cannot change once oversub has started")
        if before.trace and settings.trace != before.trace:
            raise SettingError("trace cannot change once it is being written")
        if self._governor:
            self._update_paging(self._governor, settings)
        else:
            _trace(settings)
        _set_quiet(settings.quiet)
        self.settings = settings
        self._announce(settings)

    def _update_paging(self, governor: Governor, settings: Settings) -> None:
        before = self.settings
        # A child did not ask to be started, and its own call must work as if it were the first.
        is_fresh = self._inherited and not gpu.stats().device_limit
        for name in _FIXED_AT_START:
            if getattr(settings, name) != getattr(before, name) and not is_fresh:
                raise SettingError(f"{name} cannot change once oversub has started")
        kind = self._gpu.kind_for(settings)
        if kind.managed != self._gpu.kind.managed and not (is_fresh and kind.managed):
            raise SettingError("memory cannot change once oversub has started")
        folder = self._gpu.spill_dir
        if settings.spill_dir != before.spill_dir:
            folder = spill_dir.choose(settings.spill_dir)
        governor.update(settings)
        try:
            _trace(settings)
        except SettingError:
            governor.update(before)
            raise
        if settings.host_budget != before.host_budget:
            gpu.trust_host_limit()
        self._gpu.kind, self._gpu.spill_dir = kind, folder
        self._gpu.configure(settings)

    def _announce(self, settings: Settings) -> None:
        """Tell the user, `oversub top` and later children what is in force."""
        status_page.publish()
        idle = [name for name in NOT_WHEN_OBSERVING if getattr(settings, name) is not None]
        if settings.observe and idle:
            notice(f"only observing, so nothing is done about {listed(idle)}")
        if settings.inherit:
            inheritance.export(settings, self._launch_group, self._gpu.as_query(settings))
        else:
            inheritance.unexport()

    def _resume_in_child(self) -> None:
        if self._governor:
            self._governor.resume_in_child()
        status_page.publish()
        # multiprocessing ends its forks without calling exit handlers, but has some of its own.
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(
                self, lambda _: util.Finalize(None, self._end_worker, exitpriority=-99)
            )

    def _end_worker(self) -> None:
        # Its threads may run on after this, and still need the governor.
        self.finish()
        trace.stop()

    def _stop(self) -> None:
        """Runs before modules are taken apart, so "live at exit" is what the program left."""
        try:
            self.finish()
        finally:
            attribution.stop()
            if self._governor:
                self._governor.stop()
            trace.stop()

    def finish(self) -> None:
        # No imports here: one that runs exec() makes Python forget that Ctrl-C is ending it.
        if self._finished_in != os.getpid():
            self._finished_in = os.getpid()
            if summary := exit_summary.text(self.settings):
                notice(summary)


def _set_quiet(quiet: bool) -> None:
    set_quiet(quiet)
    Progress.quiet = quiet


def _trace(settings: Settings) -> None:
    if settings.trace:
        from oversub.runtime import tracing

        tracing.start(settings)


_lock = _thread.RLock()
_running: _Running | None = None
_keywords: dict[str, object] = {}


def start(settings: Settings, *, inherited: bool = False, supervising: bool = False) -> None:
    """Start, or put other settings in force. Raises OversubError, and then changes nothing.

    `supervising` is for a process that only keeps the budgets for its children.
    """
    global _running
    with _lock:
        if _running:
            _running.update(settings)
        else:
            _running = _Running(settings, inherited, supervising)
        if not settings.observe and not supervising:
            notebook.start()


def start_with(keywords: Mapping[str, object]) -> None:
    """Like `start`, with keywords that add to those of earlier calls, and to a parent's."""
    with _lock:
        inherited = not _running and inheritance.receive()
        merged = _keywords | {name: value for name, value in keywords.items() if value is not None}
        start(resolve(**{**keywords, **merged}), inherited=inherited and not merged)
        _keywords.update(merged)


def is_observing() -> bool:
    return _running is not None and _running.settings.observe


def finish() -> None:
    """Say what is due at exit, for a process that will end without its exit handlers."""
    if _running:
        _running.finish()


def _renew_lock() -> None:
    global _lock
    _lock = _thread.RLock()


os.register_at_fork(after_in_child=_renew_lock)
