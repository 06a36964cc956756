"""How full each tier was, and what moved, for one process or several together."""

from collections.abc import Sequence
from typing import Any

from oversub.config.sizes import parse_size
from oversub.errors import SettingError
from oversub.tools.report.grid import Grid, Resampler, added, greatest
from oversub.tools.trace import Trace
from oversub.tools.trace.model import MEMORIES, ROUTES, Gpu

Json = dict[str, Any]

_NO_GPU = Gpu(0, 0, 0)
_GPU_MEMORY = MEMORIES.index("gpu")


def timeline(traces: Sequence[Trace], grid: Grid) -> Json:
    """Sizes are the highest in each step; transfers and stalls are what the step added."""
    numbers = gpu_numbers(traces)
    each = [_series_of(trace, grid, its) for trace, its in zip(traces, numbers, strict=True)]

    def total(name: str) -> list[int]:
        return added((series[name] for series in each if name in series), grid.steps)

    def limit(name: str) -> list[int]:
        # The processes of a job share the host and spill budgets, so these do not add up.
        return greatest((series[name] for series in each if name in series), grid.steps)

    def others(tier: str, *parts: str) -> list[int]:
        """Those who share the budget, and are not among these traces."""
        traced = added(map(total, parts), grid.steps)
        return [max(a - b, 0) for a, b in zip(limit(f"{tier}_shared"), traced, strict=True)]

    def gpu(number: int) -> Json:
        """A process's limit is its share, and an idle one's share is lent to the others too."""
        used, shares = total(f"gpu{number}"), total(f"limit{number}")
        if len(traces) > 1 and (budget := _device_budget(traces[0])):
            shares = [min(share, budget) for share in shares]
        elif len(traces) > 1:
            shares = added([used, limit(f"room{number}")], grid.steps)
        return {"device": number, "used": used, "limit": shares}

    return {
        "step_seconds": grid.step_seconds,
        "gpus": [gpu(number) for number in sorted({n for its in numbers for n in its.values()})],
        "gpu_arrays": total("gpu_arrays"),
        "host": {
            "program": total("program"),
            "gpu_data": total("gpu_data"),
            "others": others("host", "program", "gpu_data"),
            "limit": limit("host_limit"),
        },
        "swap": {"used": total("swap")},
        "spill": {
            "used": total("spill"),
            "others": others("spill", "spill"),
            "limit": limit("spill_limit"),
        },
        "moved": {route: total(route) for route in ROUTES},
        "stalled_ns": total("stalled_ns"),
    }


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
    series = {name: resampler.increase(columns[name]) for name in (*ROUTES, "stalled_ns")}
    for name in ("host_limit", "swap", "spill", "spill_limit"):
        series[name] = resampler.highest(columns[name])
    series["host_shared"] = resampler.highest([each.host + each.host_others for each in tiers])
    series["spill_shared"] = resampler.highest([each.spill + each.spill_others for each in tiers])

    # The two parts of RAM peak at different times, and their stack must not overstate the whole.
    host = resampler.highest(columns["host"])
    chunks = resampler.highest(columns["host_chunks"])
    series["gpu_data"] = list(map(min, host, chunks))
    series["program"] = [max(whole - part, 0) for whole, part in zip(host, chunks, strict=True)]

    uses = [sample.uses.get(_GPU_MEMORY) for sample in trace.samples]
    series["gpu_arrays"] = resampler.highest([use.high if use else 0 for use in uses])
    for device, number in numbers.items():
        gpus = [sample.gpus.get(device, _NO_GPU) for sample in trace.samples]
        used = series[f"gpu{number}"] = resampler.highest([gpu.used for gpu in gpus])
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
        "gpu_arrays": {"peak": max(line["gpu_arrays"])},
        "host": tier(host_used, host["limit"], max(each.host_peak for each in last)),
        "swap": {"peak": max(line["swap"]["used"])},
        "spill": tier(spill["used"], spill["limit"], max(each.spill_peak for each in last)),
        "moved": {route: sum(line["moved"][route]) for route in ROUTES},
        "stalled_seconds": sum(line["stalled_ns"]) / 1e9,
        "stalls": sum(trace.stalls for trace in traces),
        "longest_stall_seconds": max(trace.longest_stall_ns for trace in traces) / 1e9,
    }
