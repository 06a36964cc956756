"""`oversub.stats()` as tables for a notebook."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

from oversub.config.sizes import format_size
from oversub.config.wording import printable

if TYPE_CHECKING:
    from oversub.runtime.attribution.breakdown import Breakdown, Holder
    from oversub.runtime.statistics import Stats

_MOST_HOLDERS = 10
_ALIGNMENTS = {"<": "left", ">": "right"}


def as_html(stats: Stats) -> str:
    # The classes keep MathJax from reading the dollars in a name as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(_tables(stats))}</div>'


def _tables(stats: Stats) -> Iterator[str]:
    tiers = {"GPU": stats.device, "host": stats.host, "spill file": stats.spill}
    rows = [
        (name, *map(format_size, (tier.used, tier.peak, tier.limit)))
        for name, tier in tiers.items()
        if tier.limit or tier.peak
    ]
    yield _table("<>>>", ("Budgets", "Used", "Peak", "Limit"), rows)
    moved = {
        "moved to the GPU": stats.moved.to_device,
        "moved to the host": stats.moved.to_host,
        "written to the spill file": stats.moved.to_spill,
        "read from the spill file": stats.moved.from_spill,
        "written for host arrays": stats.host_arrays.written,
        "read for host arrays": stats.host_arrays.read,
    }
    if any(moved.values()) or stats.stalled_seconds:
        totals = [(name, format_size(size)) for name, size in moved.items()]
        totals.append(("stalled", f"{stats.stalled_seconds:.2f} s"))
        yield _table("<>", ("Paging", "Total"), totals)
    yield from map(_breakdown, stats.breakdown)
    yield _holders(stats.holders[:_MOST_HOLDERS])


def _breakdown(whole: Breakdown) -> str:
    used, total = format_size(whole.used), format_size(whole.total)
    heading = (whole.title, used, f"of {total}", f"by {whole.source}")
    rows = [
        (part.name, "-" * (part.size < 0) + format_size(abs(part.size)), part.basis, part.detail)
        for part in whole.parts
        if part.size
    ]
    return _table("<><<", heading, rows)


def _holders(holders: Sequence[Holder]) -> str:
    rows = [
        (
            _where(holder),
            format_size(holder.size),
            str(holder.count),
            holder.what,
            "host" if holder.device is None else f"GPU {holder.device}",
        )
        for holder in holders
    ]
    return _table("<>><<", ("Largest holders", "Size", "Count", "Kind", "On"), rows)


def _where(holder: Holder) -> str:
    """A cell's code is in a file that is named by its hash."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    name_of_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if name_of_cell and holder.stack and (name := name_of_cell(holder.stack[0].file)):
        return f"{' '.join(name)}, line {holder.stack[0].line}"
    return holder.where


def _table(alignments: str, heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Nothing if there are no rows."""

    def row(tag: str, cells: Sequence[str]) -> str:
        shown = (
            f'<{tag} style="text-align: {_ALIGNMENTS[side]}">{escape(printable(cell))}</{tag}>'
            for side, cell in zip(alignments, cells, strict=True)
        )
        return f"<tr>{''.join(shown)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    table = f"<thead>{row('th', heading)}</thead><tbody>{body}</tbody>"
    return f'<table style="margin: 0 0 1em">{table}</table>' if rows else ""
