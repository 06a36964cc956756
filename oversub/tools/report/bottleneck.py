"""Says in words what a GPU's work mostly waited for."""

from typing import NamedTuple

from oversub.tools.report.phrases import duration
from oversub.tools.report.tiers import Json

WAITED_FOR = {
    "loading": "data coming over the bus",
    "write_back": "data being written back to make room",
    "disk": "the disk",
    "remapping": "remapping or pinning",
    "kernels": "earlier kernels that hold the memory",
    "other": "memory",
}
NOTABLE_STALL = 0.1

_RESOURCE_NAMES = {
    "to_device": "the bus to the GPU",
    "to_host": "the bus to RAM",
    "disk": "the disk",
    "remapping": "remapping",
    "pinning": "pinning",
}
_SATURATED = 0.8
_SHORTEST_SECONDS = 0.1


class Bottleneck(NamedTuple):
    is_paging: bool
    title: str
    text: str


def bottleneck(activity: list[Json], waited_for_arrays: bool) -> Bottleneck | None:
    """Of the GPU whose calls stalled longest. None if the trace does not tell."""
    row = max(activity, key=lambda row: sum(row["stalled_seconds"].values()), default=None)
    if row is None or (seconds := row["end_seconds"] - row["start_seconds"]) < _SHORTEST_SECONDS:
        return None
    busy = {name: time / seconds for name, time in row["busy_seconds"].items()}
    causes = row["stalled_seconds"]
    stalled, cause = sum(causes.values()), max(causes, key=causes.get)
    text = _shares(row, busy, seconds, f"GPU {row['device']}" if activity[1:] else "the GPU")
    # Calls run ahead of the GPU, so a stall costs nothing while that has work.
    if busy["gpu"] >= _SATURATED:
        return Bottleneck(False, "The run mostly waited for the GPU's own work", text)
    if stalled < NOTABLE_STALL * seconds:
        title = "The GPU's idle time went to the program's own code, not to paging"
        return Bottleneck(False, title, text) if busy["gpu"] and not waited_for_arrays else None
    if cause == "other":
        return None
    share = f"That is {causes[cause] / stalled:.0%} of the {duration(stalled)} that calls stalled."
    return Bottleneck(True, f"Calls mostly waited for {WAITED_FOR[cause]}", f"{share} {text}")


def _shares(row: Json, busy: dict[str, float], seconds: float, gpu: str) -> str:
    shares = [f"{gpu} an estimated {busy['gpu']:.0%}"] if busy["gpu"] else []
    shares += [
        f"{name} {busy[resource]:.0%}"
        for resource, name in _RESOURCE_NAMES.items()
        if busy[resource] >= 0.01
    ]
    when = f"the {'first ' if row['cut_short'] else ''}{duration(seconds)} of GPU work"
    return f"Busy during {when}: {', '.join(shares) or 'nothing'}."
