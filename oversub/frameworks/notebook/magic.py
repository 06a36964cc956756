"""`%load_ext oversub`, and the `%oversub` magic."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.error import UsageError

from oversub.config import resolution, settings
from oversub.config.wording import quoted
from oversub.errors import OversubError, SettingError
from oversub.frameworks.notebook import cells
from oversub.runtime import statistics


def load(shell: Any, start: Callable[..., None]) -> None:
    """`start` is `oversub.start`. Harmless a second time."""

    def magic(line: str) -> statistics.Stats:
        """Change oversub's settings, and show each tier's use against its limit.

        %oversub
        %oversub host_budget=12G device_budget=75%
        %oversub --host-budget 12G
        """
        with _as_usage_error():
            if given := _read_settings(line):
                start(**given)
                _tell_of_overruled(given)
        return statistics.read()

    with _as_usage_error():
        start()
    cells.protect(shell)
    shell.register_magic_function(magic, "line", "oversub")


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except OversubError as error:
        raise UsageError(f"oversub: {error}") from None


def _read_settings(line: str) -> dict[str, str]:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise SettingError(f"{quoted(line)} cannot be read: {str(error).lower()}") from None
    given = {}
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        if not equals and not word.startswith("--"):
            raise SettingError(f"{quoted(word)} is not a setting; write one as host_budget=12G")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        given[name.removeprefix("--").replace("-", "_")] = value
    return given


def _tell_of_overruled(given: dict[str, str]) -> None:
    for name, (value, origin) in resolution.explain(**given).items():
        if name in given and origin != name:
            kept = settings.DECLARED[name].type.write(value)
            print(f"oversub: {name} stays {kept}, which {origin} gave at launch", file=sys.stderr)
