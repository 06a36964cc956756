"""Starts the native recorder."""

import atexit
import functools
import os
import sys

from oversub._native import trace as native
from oversub.config.settings import Settings
from oversub.config.wording import printable
from oversub.errors import SettingError

_RUN_VARIABLE = "OVERSUB_TRACE_RUN"


def begin_run(settings: Settings) -> None:
    """For a launcher: empty the trace, and make the processes that it starts one run."""
    if settings.trace:
        _conclude(native.begin_run(os.fsencode(settings.trace)))


def start(settings: Settings) -> None:
    """Trace this process, if the settings ask for it. A second call records the new settings."""
    if not settings.trace:
        return
    _conclude(native.start(os.fsencode(settings.trace), settings.trace_limit))
    for name, value in settings.as_text().items():
        native.describe(f"setting.{name}".encode(), os.fsencode(value))
    _stop_at_exit()


@functools.cache
def _stop_at_exit() -> None:
    """Before Python takes the modules apart, so that "live at exit" is what the program left."""
    atexit.register(native.stop)
    os.register_at_fork(after_in_child=_stop_when_a_worker_ends)


def _stop_when_a_worker_ends() -> None:
    # multiprocessing ends its forks without calling exit handlers, but has some of its own.
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(
            util, lambda _: util.Finalize(None, native.stop, exitpriority=-100)
        )


def _conclude(failure: bytes) -> None:
    if failure:
        raise SettingError(printable(os.fsdecode(failure)))
    if run := native.environment_value(_RUN_VARIABLE):
        os.environ[_RUN_VARIABLE] = os.fsdecode(run)
