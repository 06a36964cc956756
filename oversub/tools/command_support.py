"""What several commands need for their options and output files."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from oversub.config.setting_types import Seconds
from oversub.errors import SettingError

_Value = TypeVar("_Value")


def read_option(flag: str, text: str, read: Callable[[str], _Value]) -> _Value:
    try:
        return read(text)
    except SettingError as error:
        raise SettingError(f"{flag}: {error}") from None


def read_seconds(flag: str, text: str, *, zero_allowed: bool) -> float:
    return read_option(flag, text, lambda text: Seconds(zero_allowed).read(text, Path()))


def replace_file(path: Path, pieces: Iterable[str]) -> None:
    """An earlier file stays whole if this raises OSError."""
    path = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".oversub-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
