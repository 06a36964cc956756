"""How full each tier was, and what moved, for one process or several together."""

from collections.abc import Callable, Sequence
from typing import Any

from oversub.config.sizes import parse_size
from oversub.errors import SettingError
from oversub.tools.report.grid import Grid, Level, Resampler, added, greatest
from oversub.tools.report.peaks import level_of
from oversub.tools.trace import Trace
from oversub.tools.trace.model import MEMORIES, ROUTES, Gpu, Sample

Json = dict[str, Any]

_NO_GPU = Gpu(0, 0, 0)
_GPU_MEMORY = MEMORIES.index("gpu")
_TRAFFIC = (*ROUTES, "arrays_read", "arrays_written")


def timeline(traces: Sequence[Trace], grid: Grid) -> Json:
    """Sizes are the highest in each step; transfers and stalls are what the step added."""
    numbers = gpu_numbers(traces)
    each = [_series_of(trace, grid, its) for trace, its in zip(traces, numbers, strict=True)]

    def total(name: str) -> list[int]:
        return added((series[name] for series in each if name in series), grid.steps)

    def limit(name: str) -> list[int]:
        # The processes of a job share the host and spill budgets, so these do not add up.
        return greatest((series[name] for series in each if name in series), grid.steps)

    def at_once(figure: str) -> list[int]:
        return grid.highest_sum(
            [_level(trace, lambda sample: getattr(sample.tiers, figure)) for trace in traces]
        )

    def others(tier: str) -> list[int]:
        """Those who share the budget, and are not among these traces.

        By the lowest count, since a process also counts what the others have only reserved.
        """
        counts = zip(*(series[f"{tier}_shared"] for series in each), strict=True)
        shared = [min(filter(None, step), default=0) for step in counts]
        return [max(a - b, 0) for a, b in zip(shared, total(tier), strict=True)]

    def gpu(number: int) -> Json:
        """A process's limit is its share, and an idle one's share is lent to the others too."""
        levels = [
            _gpu_level(trace, device)
            for trace, its in zip(traces, numbers, strict=True)
            for device in its
            if its[device] == number
        ]
        used, shares = grid.highest_sum(levels), total(f"limit{number}")
        if len(traces) > 1 and (budget := _device_budget(traces[0])):
            shares = [min(share, budget) for share in shares]
        elif len(traces) > 1:
            shares = added([used, limit(f"room{number}")], grid.steps)
        return {"device": number, "used": used, "limit": shares}

    # The two parts of RAM peak at different times, and their stack must not overstate the whole.
    host, chunks = at_once("host"), at_once("host_chunks")
    return {
        "step_seconds": grid.step_seconds,
        "gpus": [gpu(number) for number in sorted({n for its in numbers for n in its.values()})],
        "gpu_arrays": grid.highest_sum([level_of(trace, _GPU_MEMORY) for trace in traces]),
        "host": {
            "program": [max(whole - part, 0) for whole, part in zip(host, chunks, strict=True)],
            "gpu_data": list(map(min, host, chunks)),
            "others": others("host"),
            "limit": limit("host_limit"),
        },
        "swap": {"used": at_once("swap")},
        "spill": {
            "used": at_once("spill"),
            "others": others("spill"),
            "limit": limit("spill_limit"),
        },
        "moved": {route: total(route) for route in _TRAFFIC},
        "stalled_ns": total("stalled_ns"),
        "arrays_stalled_ns": total("arrays_stalled_ns"),
    }


def _level(trace: Trace, figure: Callable[[Sample], int]) -> Level:
    return Level.of_readings(trace, list(map(figure, trace.samples)))


def _gpu_level(trace: Trace, device: int) -> Level:
    return _level(trace, lambda sample: sample.gpus.get(device, _NO_GPU).used)


def _device_budget(trace: Trace) -> int | None:
    """If it was given as a size."""
    try:
        return parse_size(trace.facts.get("setting.device_budget", ""))
    except SettingError:
        return None


def gpu_numbers(traces: Sequence[Trace]) -> list[dict[int, int]]:
    """For each process, the number in the report of each GPU that it paged."""
    devices = [{device for sample in trace.samples for device in sample.gpus} for trace in traces]
    return [
        {device: gpu_number(trace, device, traces) for device in its}
        for trace, its in zip(traces, devices, strict=True)
    ]


def gpu_number(trace: Trace, device: int, traces: Sequence[Trace]) -> int:
    """Processes that were shown different GPUs each have a "GPU 0", so the machine's is used."""
    if len(traces) == 1 or device < 0:
        return device
    name = "".join(trace.facts.get("visible_gpus", "").split(",")[device : device + 1]).strip()
    if name.isascii() and name.isdigit() and len(name) < 4:
        return int(name)
    # UUIDs are numbered in the order of their spelling.
    lists = (each.facts.get("visible_gpus", "").split(",") for each in traces)
    names = sorted({word.strip() for words in lists for word in words} - {""})
    return names.index(name) if name else device


def _series_of(trace: Trace, grid: Grid, numbers: dict[int, int]) -> dict[str, list[int]]:
    resampler = Resampler(grid, trace)
    tiers = [sample.tiers for sample in trace.samples]
    columns = dict(zip(tiers[0]._fields, zip(*tiers, strict=True), strict=True))
    counters = (*_TRAFFIC, "stalled_ns", "arrays_stalled_ns")
    series = {name: resampler.increase(columns[name]) for name in counters}
    for name in ("host", "host_limit", "spill", "spill_limit"):
        series[name] = resampler.highest(columns[name])
    series["host_shared"] = resampler.highest([each.host + each.host_others for each in tiers])
    series["spill_shared"] = resampler.highest([each.spill + each.spill_others for each in tiers])
    for device, number in numbers.items():
        gpus = [sample.gpus.get(device, _NO_GPU) for sample in trace.samples]
        used = resampler.highest([gpu.used for gpu in gpus])
        limit = series[f"limit{number}"] = resampler.highest([gpu.limit for gpu in gpus])
        series[f"room{number}"] = [max(a - b, 0) for a, b in zip(limit, used, strict=True)]
    return series


def totals(traces: Sequence[Trace], line: Json) -> Json:
    """A process knows its own peaks exactly. That of several is read off their timeline."""
    numbers = gpu_numbers(traces)
    last = [trace.samples[-1].tiers for trace in traces]

    def tier(used: Sequence[int], limits: Sequence[int], exact_peak: int) -> Json:
        at_peak = limits[used.index(max(used))] if any(used) else 0
        return {"peak": max(*used, exact_peak), "limit": at_peak or max(limits)}

    def gpu_peak(number: int) -> int:
        return max(
            gpu.peak
            for trace, its in zip(traces, numbers, strict=True)
            for sample in trace.samples
            for device, gpu in sample.gpus.items()
            if its[device] == number
        )

    host, spill = line["host"], line["spill"]
    host_used = added([host["program"], host["gpu_data"]], len(host["limit"]))
    return {
        "gpus": [
            {"device": gpu["device"]} | tier(gpu["used"], gpu["limit"], gpu_peak(gpu["device"]))
            for gpu in line["gpus"]
        ],
        "host": tier(host_used, host["limit"], max(each.host_peak for each in last)),
        "swap": {"peak": max(line["swap"]["used"])},
        "spill": tier(spill["used"], spill["limit"], max(each.spill_peak for each in last)),
        "moved": {route: sum(line["moved"][route]) for route in _TRAFFIC},
        "stalled_seconds": sum(line["stalled_ns"]) / 1e9,
        "arrays_stalled_seconds": sum(line["arrays_stalled_ns"]) / 1e9,
        "stalls": sum(trace.stalls for trace in traces),
        "longest_stall_seconds": max(trace.longest_stall_ns for trace in traces) / 1e9,
    }
