"""How full each tier was, and what moved, for one process or several together."""

from collections.abc import Sequence
from typing import Any

from oversub.report.grid import Grid, Resampler, added, greatest
from oversub.trace import Trace
from oversub.trace.model import MEMORIES, ROUTES, Gpu

Json = dict[str, Any]

_NO_GPU = Gpu(0, 0, 0)
_GPU_MEMORY = MEMORIES.index("gpu")


def timeline(traces: Sequence[Trace], grid: Grid) -> Json:
    """Sizes are the highest in each step; transfers and stalls are what the step added."""
    each = [_series_of(trace, grid) for trace in traces]

    def total(name: str) -> list[int]:
        return added((series[name] for series in each if name in series), grid.steps)

    def limit(name: str) -> list[int]:
        # The processes of a job share its budgets, so their limits do not add up.
        return greatest((series[name] for series in each if name in series), grid.steps)

    def others(tier: str, *parts: str) -> list[int]:
        """Those who share the budget, and are not among these traces."""
        traced = added(map(total, parts), grid.steps)
        return [max(a - b, 0) for a, b in zip(limit(f"{tier}_shared"), traced, strict=True)]

    devices = sorted({device for trace in traces for device in _devices_of(trace)})
    return {
        "step_seconds": grid.step_seconds,
        "gpus": [
            {"device": device, "used": total(f"gpu{device}"), "limit": limit(f"limit{device}")}
            for device in devices
        ],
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


def _devices_of(trace: Trace) -> set[int]:
    return {device for sample in trace.samples for device in sample.gpus}


def _series_of(trace: Trace, grid: Grid) -> dict[str, list[int]]:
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
    for device in _devices_of(trace):
        gpus = [sample.gpus.get(device, _NO_GPU) for sample in trace.samples]
        series[f"gpu{device}"] = resampler.highest([gpu.used for gpu in gpus])
        series[f"limit{device}"] = resampler.highest([gpu.limit for gpu in gpus])
    return series


def totals(traces: Sequence[Trace], line: Json) -> Json:
    """A process knows its own peaks exactly. That of several is read off their timeline."""
    samples = [sample for trace in traces for sample in trace.samples]
    last = [trace.samples[-1].tiers for trace in traces]

    def tier(used: Sequence[int], limits: Sequence[int], exact_peak: int) -> Json:
        at_peak = limits[used.index(max(used))] if any(used) else 0
        return {"peak": max(*used, exact_peak), "limit": at_peak or max(limits)}

    def gpu_peak(device: int) -> int:
        return max(sample.gpus.get(device, _NO_GPU).peak for sample in samples)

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
