"""What a check reports, and how it is printed."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from oversub.config.wording import printable

_MARKS = {"ok": "ok", "warning": "warn", "problem": "FAIL"}
_NAME_WIDTH = 15
_LEAST_TEXT = 30


@dataclass(frozen=True)
class Finding:
    name: str
    text: str
    status: Literal["ok", "warning", "problem"] = "ok"
    """With a warning oversub works, though less well. With a problem some part of it does not."""
    cure: str | None = None
    values: dict[str, Any] = field(default_factory=dict)
    """The figures behind the text, for programs."""


def ok(name: str, text: str, /, **values: Any) -> Finding:
    return Finding(name, text, values=values)


def warning(name: str, text: str, cure: str, /, **values: Any) -> Finding:
    return Finding(name, text, "warning", cure, values)


def problem(name: str, text: str, cure: str, /, **values: Any) -> Finding:
    return Finding(name, text, "problem", cure, values)


def from_error(name: str, error: Exception, otherwise: str) -> Finding:
    """oversub's own messages end in their cure, after a semicolon."""
    cause, _, cure = str(error).rpartition("; ")
    return problem(name, cause, cure) if cause else problem(name, cure, otherwise)


def format_speed(bytes_a_second: float) -> str:
    return f"{bytes_a_second / 1e9:.{1 if bytes_a_second >= 1e9 else 2}f} GB/s"


def lines(finding: Finding, width: int | None) -> Iterator[str]:
    """None is as wide as it takes."""
    label = f"  {_MARKS[finding.status]:<4}  {printable(finding.name):<{_NAME_WIDTH}}  "
    if width and width < len(label) + _LEAST_TEXT:
        yield label.rstrip()
        label = " " * 8
    paragraphs = [finding.text, *([f"cure: {finding.cure}"] if finding.cure else [])]
    for paragraph in map(printable, paragraphs):
        room = max(width - len(label), 1) if width else len(paragraph) + 1
        for line in textwrap.wrap(paragraph, room, break_long_words=False, break_on_hyphens=False):
            yield label + line
            label = " " * len(label)
