"""`oversub.stats()` as tables, in HTML for a notebook and in text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from oversub.sizes import format_size
from oversub.wording import printable

if TYPE_CHECKING:
    from oversub.statistics import Stats, Tier


@dataclass(frozen=True)
class _Table:
    """The first column holds names, and the others figures."""

    heading: tuple[str, ...]
    rows: list[tuple[str, ...]]


def as_html(stats: Stats) -> str:
    # The class keeps MathJax from reading the dollars in a name as a formula.
    tables = "".join(map(_html, _tables(stats)))
    return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def as_text(stats: Stats) -> str:
    return "\n\n".join(map(_text, _tables(stats)))


def _tables(stats: Stats) -> Iterator[_Table]:
    tiers = {"GPU": stats.device, "host": stats.host, "spill file": stats.spill}
    yield _Table(
        ("Tier", "Used", "Peak", "Limit", "Full"),
        [_tier_row(name, tier) for name, tier in tiers.items() if tier.limit or tier.peak],
    )
    moved = {
        "moved to the GPU": stats.moved.to_device,
        "moved to the host": stats.moved.to_host,
        "written to the spill file": stats.moved.to_spill,
        "read from the spill file": stats.moved.from_spill,
    }
    if any(moved.values()) or stats.stalled_seconds:
        rows: list[tuple[str, ...]] = [(name, format_size(size)) for name, size in moved.items()]
        yield _Table(("Paging", "Total"), [*rows, ("stalled", f"{stats.stalled_seconds:.2f} s")])


def _tier_row(name: str, tier: Tier) -> tuple[str, ...]:
    full = f"{tier.used / tier.limit:.0%}" if tier.limit else ""
    return (name, *map(format_size, (tier.used, tier.peak, tier.limit)), full)


def _html(table: _Table) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        shown = (
            f'<{tag} style="text-align: {"right" if column else "left"}">'
            f"{escape(printable(cell))}</{tag}>"
            for column, cell in enumerate(cells)
        )
        return f"<tr>{''.join(shown)}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<table><thead>{row('th', table.heading)}</thead><tbody>{body}</tbody></table>"


def _text(table: _Table) -> str:
    rows = [list(map(printable, row)) for row in (table.heading, *table.rows)]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, figures, others)]).rstrip()
        for name, *figures in rows
    )
