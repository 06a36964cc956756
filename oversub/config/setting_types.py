"""The types a setting can have. Each reads text, and writes it back in one canonical form."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from oversub.config.sizes import Budget, parse_budget, parse_size, spell_size
from oversub.config.wording import closest, listed, quoted
from oversub.errors import SettingError

T = TypeVar("T")

AUTO = "auto"
OFF = "off"


class SettingType(ABC, Generic[T]):
    placeholder: str
    """Stands for the value in the command line's help."""

    @abstractmethod
    def read(self, text: str, folder: Path) -> T:
        """Raises SettingError with the likely fix. Relative paths start at `folder`."""

    def text_of(self, keyword: object) -> str:
        """Keywords are read as text too, so that all sources share one syntax."""
        return str(keyword)

    def write(self, value: T) -> str:
        return str(value)

    @abstractmethod
    def accepts(self) -> str:
        """The valid values, in words."""

    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """The valid values, as JSON Schema."""


class _OrNone(SettingType[T | None]):
    """Another type, or one of `words`, which is None."""

    words: tuple[str, ...]

    def __init__(self, inner: SettingType[T]) -> None:
        self._inner = inner
        self.placeholder = inner.placeholder

    def read(self, text: str, folder: Path) -> T | None:
        return None if text.strip().lower() in self.words else self._inner.read(text, folder)

    def text_of(self, keyword: object) -> str:
        return self._inner.text_of(keyword)

    def write(self, value: T | None) -> str:
        return self.words[0] if value is None else self._inner.write(value)

    def accepts(self) -> str:
        return f"{self._inner.accepts()}, or {self.words[0]}"


class OrAuto(_OrNone[T]):
    words = (AUTO,)

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [{"const": AUTO}, self._inner.schema()]}


class OrOff(_OrNone[T]):
    words = (OFF, "none", "no", "false")

    def text_of(self, keyword: object) -> str:
        return OFF if keyword is False else super().text_of(keyword)

    def schema(self) -> dict[str, Any]:
        # YAML 1.1 reads a bare off as false.
        return {"anyOf": [{"enum": [OFF, False]}, self._inner.schema()]}


def _size_schema(units: str) -> dict[str, Any]:
    # The pattern binds only text, and the rest only numbers.
    return {
        "type": ["string", "integer"],
        "pattern": rf"^[0-9_]*\.?[0-9]+([eE][-+]?[0-9]+)? *({units})?$",
        "minimum": 0,
        "not": {"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 1 << 20},
    }


_UNIT_PATTERN = "[KMGTPkmgtp][Ii]?[Bb]?|[Bb]"


class SizeOrShare(SettingType[Budget]):
    placeholder = "SIZE"

    def __init__(self, least: int = 0) -> None:
        self._least = least

    def read(self, text: str, folder: Path) -> Budget:
        budget = parse_budget(text)
        if self._least and (budget.fraction == 0 or budget.of(1 << 60) < self._least):
            raise SettingError(
                f"{quoted(text)} is too small to start; write {spell_size(self._least)} or more"
            )
        return budget

    def accepts(self) -> str:
        least = f" from {spell_size(self._least)} up" if self._least else ""
        return f"a size{least}, a percentage"

    def schema(self) -> dict[str, Any]:
        return _size_schema(f"{_UNIT_PATTERN}|%")


class Size(SettingType[int]):
    placeholder = "SIZE"

    def __init__(self, least: int) -> None:
        self._least = least

    def read(self, text: str, folder: Path) -> int:
        size = parse_size(text)
        if size < self._least:
            raise SettingError(
                f"{quoted(text)} is too small; write {spell_size(self._least)} or more"
            )
        return size

    def write(self, value: int) -> str:
        return spell_size(value)

    def accepts(self) -> str:
        return f"a size from {spell_size(self._least)} up"

    def schema(self) -> dict[str, Any]:
        return _size_schema(_UNIT_PATTERN)


class SizeInSteps(Size):
    def __init__(self, step: int, most: int) -> None:
        super().__init__(least=step)
        self._step = step
        self._most = most

    def read(self, text: str, folder: Path) -> int:
        size = parse_size(text)
        nearest = min(max(round(size / self._step), 1) * self._step, self._most)
        if size != nearest:
            raise SettingError(
                f"{quoted(text)} is not {self.accepts()}; did you mean {spell_size(nearest)}?"
            )
        return size

    def accepts(self) -> str:
        step = spell_size(self._step)
        return f"a multiple of {step} from {step} to {spell_size(self._most)}"


class Choice(SettingType[str]):
    def __init__(self, *choices: str) -> None:
        self._choices = choices
        self.placeholder = "|".join(choices)

    def read(self, text: str, folder: Path) -> str:
        choice = text.strip().lower()
        if choice in self._choices:
            return choice
        guess = closest(choice, self._choices)
        fix = f"did you mean {guess}?" if guess else f"write {self.accepts()}"
        raise SettingError(f"{quoted(text)} is not one of the choices; {fix}")

    def accepts(self) -> str:
        return listed(self._choices)

    def schema(self) -> dict[str, Any]:
        return {"enum": list(self._choices)}


class Switch(SettingType[bool]):
    placeholder = ""

    def read(self, text: str, folder: Path) -> bool:
        word = text.strip().lower()
        if word in ("true", "yes", "on", "1"):
            return True
        if word in ("false", "no", "off", "0"):
            return False
        raise SettingError(f"{quoted(text)} is neither on nor off; write {self.accepts()}")

    def write(self, value: bool) -> str:
        return "true" if value else "false"

    def accepts(self) -> str:
        return "true or false"

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


_SECONDS_IN = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_TIME = r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?)\s*([a-z]*)"
_LONGEST_TIME = 1_000_000


class Seconds(SettingType[float]):
    placeholder = "SECONDS"

    def __init__(self, zero_allowed: bool) -> None:
        self._zero_allowed = zero_allowed

    def read(self, text: str, folder: Path) -> float:
        match = re.fullmatch(_TIME, text.strip().lower())
        if match is None or match[2] not in _SECONDS_IN:
            raise SettingError(f"{quoted(text)} is not a time; write seconds, such as 30 or 2.5")
        seconds = float(match[1]) * _SECONDS_IN[match[2]]
        if seconds > _LONGEST_TIME or (seconds == 0 and not self._zero_allowed):
            raise SettingError(f"{quoted(text)} is out of range; write {self.accepts()}")
        return seconds

    def write(self, value: float) -> str:
        return str(value).removesuffix(".0")

    def accepts(self) -> str:
        return f"seconds, {'from' if self._zero_allowed else 'above'} 0 up to {_LONGEST_TIME}"

    def schema(self) -> dict[str, Any]:
        return {
            "type": ["number", "string"],
            "pattern": rf"^[0-9]*\.?[0-9]+ *({'|'.join(filter(None, _SECONDS_IN))})?$",
            "minimum" if self._zero_allowed else "exclusiveMinimum": 0,
            "maximum": _LONGEST_TIME,
        }


_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"


class Name(SettingType[str]):
    """Safe as part of a file's name."""

    placeholder = "NAME"

    def read(self, text: str, folder: Path) -> str:
        if not re.fullmatch(_NAME, text.strip()):
            raise SettingError(
                f"{quoted(text)} is not a name; write up to 64 letters, digits and _ . -, "
                "and begin with neither . nor -"
            )
        return text.strip()

    def accepts(self) -> str:
        return "a name"

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "integer"], "pattern": f"^{_NAME}$"}


class _PathLike(SettingType[T]):
    def text_of(self, keyword: object) -> str:
        if not isinstance(keyword, str | bytes | os.PathLike):
            raise SettingError(f"{quoted(keyword)} is not a path; give a str or a Path")
        return os.fsdecode(keyword)

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "minLength": 1}


class Folder(_PathLike[Path]):
    placeholder = "DIR"

    def read(self, text: str, folder: Path) -> Path:
        if text.strip().lower() in ("none", "off", "no", "false", "0"):
            raise SettingError(
                f"{quoted(text)} would name a folder; to turn spilling off, set spill_budget to 0"
            )
        return read_path(text, folder)

    def accepts(self) -> str:
        return "a folder"


class OutputFile(_PathLike[Path]):
    placeholder = "FILE"

    def read(self, text: str, folder: Path) -> Path:
        if text.strip().lower() in ("on", "yes", "true", "1", "0"):
            raise SettingError(f"{quoted(text)} would name a file; write a file's name, or {OFF}")
        # In `--trace train.py`, the file's name has been left out.
        if text.strip().endswith(".py"):
            raise SettingError(f"{quoted(text)} names a program; write a name such as job.trace")
        return read_path(text, folder)

    def accepts(self) -> str:
        return "a file"


class ProfileReference(_PathLike[str]):
    placeholder = "NAME|FILE"

    def read(self, text: str, folder: Path) -> str:
        return text

    def accepts(self) -> str:
        return "a profile's name, or a file"


def read_path(text: str, folder: Path) -> Path:
    """An absolute path, so that it still holds after the program changes its folder."""
    try:
        usable = text.strip() and b"\0" not in os.fsencode(text)
    except UnicodeError:
        usable = False
    if not usable:
        raise SettingError(f"{quoted(text)} is not a path")
    try:
        return (folder / _expand_home(text)).absolute()
    except OSError:
        raise SettingError(
            f"{quoted(text)} is relative to a folder that is gone; write a full path"
        ) from None


_VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\}|\{)", re.ASCII)


def expand_variables(text: str) -> str:
    """Replace `$NAME` and `${NAME}`. `$$` is a dollar sign."""

    def replace(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        name = match[1] or match[2]
        if name is None:
            raise SettingError(f"{quoted(text)} has a form of ${{...}} other than ${{NAME}}")
        # Like a shell, we would otherwise turn $SCRATCH/spill into /spill.
        if not os.environ.get(name):
            raise SettingError(f"${name} is not set; set it, or write $$ for a dollar sign")
        return os.environ[name]

    return _VARIABLE.sub(replace, text)


def _expand_home(text: str) -> str:
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        user = text.partition("/")[0]
        raise SettingError(f"{quoted(user)} has no home folder; write a full path")
    return expanded
