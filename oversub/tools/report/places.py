"""Call sites, as people name them."""

import linecache
import os
import stat
from typing import NamedTuple

from oversub.tools.report.tiers import Json
from oversub.tools.trace import Trace

_DEEPEST_STACK = 16
_LONGEST_SOURCE = 160


class Place(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def label(self) -> str:
        # A name like <stdin> is no path, though it may hold a slash.
        name = self.file if self.file.startswith("<") else os.path.basename(self.file)
        if name and self.line:
            return f"{name}:{self.line}"
        return name or self.function or "an unknown line"

    def as_json(self) -> Json:
        return {"label": self.label, **self._asdict()}


def place_of(trace: Trace, site: int) -> Place:
    known = trace.sites.get(site)
    return Place(known.file, known.line, known.function) if known else Place("", 0, "")


def stack_of(trace: Trace, site: int) -> list[Place]:
    """Innermost first."""
    stack: list[Place] = []
    while site in trace.sites and len(stack) < _DEEPEST_STACK:
        stack.append(place_of(trace, site))
        site = trace.sites[site].caller
    return stack


def source_of(trace: Trace, place: Place) -> str:
    """The line's text, if the file that ran is here and has not changed since."""
    same_machine = trace.facts.get("host") == os.uname().nodename
    if not (same_machine and place.file.endswith(".py") and os.path.isabs(place.file)):
        return ""
    try:
        status = os.stat(place.file)
    except (OSError, ValueError):
        return ""
    if not stat.S_ISREG(status.st_mode) or status.st_mtime_ns > trace.header.wall_clock_ns:
        return ""
    return linecache.getline(place.file, place.line).strip()[:_LONGEST_SOURCE]
