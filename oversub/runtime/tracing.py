"""Starts the native recorder."""

import os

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


def _conclude(failure: bytes) -> None:
    if failure:
        raise SettingError(printable(os.fsdecode(failure)))
    if run := native.environment_value(_RUN_VARIABLE):
        os.environ[_RUN_VARIABLE] = os.fsdecode(run)
