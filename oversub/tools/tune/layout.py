"""The tables, figures and profiles that all advice is written with."""

import textwrap
from collections.abc import Sequence

from oversub.config.sizes import GIB, MIB, format_size, spell_size
from oversub.config.wording import printable

JSON_VERSION = 1
NO_PREDICTION = "There is no prediction for these budgets. Ask about larger ones."

_BAR_WIDTH = 24
_LINE_WIDTH = 100


def table(rows: Sequence[Sequence[str]]) -> str:
    """A row has a label, figures and a last column of text, or only the first and the last."""
    first = max(len(row[0]) for row in rows)
    widths = [
        max(map(len, column))
        for column in zip(*(row[1:-1] for row in rows if row[2:]), strict=True)
    ]
    return "\n".join(
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:-1], widths), row[-1]]).rstrip()
        for row in rows
    )


def bar(value: float, longest: float) -> str:
    return "#" * max(round(_BAR_WIDTH * value / max(longest, 1e-9)), 1)


def profile(comments: Sequence[str], settings: Sequence[tuple[str, str, str]]) -> str:
    """Each setting is a reason, a name and a value."""
    comments = [f"Written by oversub tune. {comments[0]}", *comments[1:]]
    lines = [line for text in comments for line in _comment(text)]
    lines += ["version: 1", "description: Recommended by oversub tune"]
    for reason, name, value in settings:
        lines += ["", *_comment(reason), f"{name}: {value}"]
    return "\n".join(lines) + "\n"


def within(tolerance: float) -> str:
    return f"within {tolerance * 100:g}% of the fastest"


def spelled(size: int) -> str:
    """Exact, and in G where a few decimals can say it."""
    if size >= GIB and size % (GIB // 16) == 0:
        return f"{size / GIB:.4f}".rstrip("0").rstrip(".") + "G"
    return f"{size // MIB}M" if size % MIB == 0 else spell_size(size)


def traffic(size: float) -> str:
    return format_size(round(size)) if size >= 1 else "-"


def seconds(time: float) -> str:
    if time < 1:
        return f"{time * 1000:.0f} ms"
    return f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f} s"


def wrapped(text: str) -> str:
    return textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), _LINE_WIDTH - 2)]
