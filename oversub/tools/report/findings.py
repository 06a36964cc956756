"""The few things that a reader should know first, in plain words."""

from collections.abc import Iterator, Sequence

from oversub.config.sizes import MIB
from oversub.config.sizes import format_size as size
from oversub.tools.report.bottleneck import NOTABLE_STALL, bottleneck
from oversub.tools.report.phrases import counted, duration
from oversub.tools.report.tiers import Json
from oversub.tools.trace import Trace

_MOST = 5
_DISK_SLOWER = 10  # Than the bus, roughly.
_NOTABLE_SIZE = 64 * MIB
_NO_LINE = "Most of the RAM belongs to no source line"
_MAPPED_ITSELF = "Memory that a library maps itself has no line, and shows only in the breakdown."
_MEMORY_NAMES = {
    "gpu": "GPU memory",
    "pool": "pool memory",
    "pinned": "pinned memory",
    "host": "host memory",
}
_SHARES_OF = _MEMORY_NAMES | {"gpu": "memory in GPU arrays", "pinned": "host memory"}


def findings(view: Json, traces: Sequence[Trace]) -> list[Json]:
    """The gravest first. `kind` is for programs, and `tone` is error, warning or plain."""
    found = [
        *_out_of_memory(view, len(traces) > 1),
        *_abrupt_end(view, traces),
        *_running(view, traces[0]),
        *_alert(view),
        *_fit(view, traces),
        *_growth(view, len(traces) > 1),
        *_bottleneck(view),
        *_pool_caches(view),
        *_swap(view),
        *_largest_holder(view),
    ]
    tones = ["error", "warning", "plain"]
    return sorted(found, key=lambda finding: tones.index(finding["tone"]))[:_MOST]


def _finding(kind: str, tone: str, title: str, text: str) -> Json:
    return {"kind": kind, "tone": tone, "title": title, "text": text}


def _live_kinds(view: Json) -> Json:
    """A pool's blocks stand in for its arrays where those could not be seen."""
    return {name: kind for name, kind in view["holders"].items() if not kind.get("has_arrays")}


def _out_of_memory(view: Json, is_merged: bool) -> Iterator[Json]:
    failures = [each for each in view["messages"] if each["level"] == "out_of_memory"]
    if not failures:
        return
    # What oversub says as it ends a program has no line, and repeats the first failure in short.
    asked = [each for each in failures if each["place"]] or failures[:1]
    last = max(asked, key=lambda each: each["last_seconds"])
    times = sum(each["times"] for each in asked)
    where = f" at {last['place']['label']}" if last["place"] else ""
    where += f" in process {last['pid']}" if is_merged else ""
    often = f" {times:,} times, last" if times > 1 else ""
    title = f"Memory ran out{often}{where}{',' if where else ''} after "
    yield _finding("out_of_memory", "error", title + duration(last["last_seconds"]), last["text"])


def _abrupt_end(view: Json, traces: Sequence[Trace]) -> Iterator[Json]:
    """The earliest, which is the likeliest cause of the rest."""
    if not view["abrupt_ends"]:
        return
    first, *later = view["abrupt_ends"]
    facts = [first["cause"]]
    if own := [trace for trace in traces if trace.header.pid == first["pid"]]:
        last = own[-1].samples[-1].tiers
        budget = f" of {size(last.host_limit)}" if last.host_limit else ""
        facts.append(f"It was using {size(last.host)}{budget} of RAM then.")
    if later:
        facts.append(f"{counted(len(later), 'other process')} stopped abruptly too.")
    who = "The program" if first["pid"] == traces[0].header.pid else f"Process {first['pid']}"
    title = f"{who} stopped abruptly after {duration(first['seconds'])}"
    yield _finding("cut_off", "error", title, " ".join(facts))


def _running(view: Json, first: Trace) -> Iterator[Json]:
    if view["ending"] == "running":
        text = f"This is its first {duration(first.duration_ns / 1e9)}."
        yield _finding("running", "plain", "The program is still running", text)


def _alert(view: Json) -> Iterator[Json]:
    alerts = [each for each in view["messages"] if each["level"] == "alert"]
    if alerts:
        last = alerts[-1]
        what = "a warning" if len(alerts) == 1 else f"{len(alerts):,} warnings, the last"
        title = f"oversub gave {what} after {duration(last['seconds'])}"
        yield _finding("alert", "warning", title, last["text"])


def _fit(view: Json, traces: Sequence[Trace]) -> Iterator[Json]:
    totals = view["totals"]
    moved, spill = totals["moved"], totals["spill"]["peak"]
    on_bus, on_disk = (
        moved["to_device"] + moved["to_host"],
        moved["to_spill"] + moved["from_spill"],
    )
    arrays = 0 if "pool" in _live_kinds(view) else totals["gpu_arrays"]["peak"]
    budget = sum(gpu["limit"] for gpu in totals["gpus"])
    overflowed = on_bus or any(map(_outgrew_the_gpus, traces))
    of_arrays = moved["arrays_read"] + moved["arrays_written"]
    if not (overflowed or spill or of_arrays):
        yield _all_fitted(totals)
        return

    facts = []
    if overflowed and arrays:
        facts.append(f"GPU arrays reached {size(arrays)}, against a budget of {size(budget)}.")
    if on_bus:
        disk = f", and {size(on_disk)} went to or from the disk" if on_disk else ""
        facts.append(f"{size(on_bus)} was copied over the bus{disk}.")
    if of_arrays:
        facts.append(_traffic_of_arrays(moved, spill))
    elif spill and not on_disk:
        facts.append(f"Up to {size(spill)} of disk space was set aside.")
    worst = max(traces, key=lambda trace: trace.samples[-1].tiers.stalled_ns)
    last = worst.samples[-1].tiers
    stalled = duration(last.stalled_ns / 1e9)
    share = min(last.stalled_ns / max(worst.duration_ns, 1), 1)
    who = f"Process {worst.header.pid}" if len(traces) > 1 else "The program"
    # A brief helper's wait may be much of its life, and nothing to the job.
    if share >= NOTABLE_STALL and totals["stalled_seconds"] >= NOTABLE_STALL * view["seconds"]:
        bound_by_disk = on_disk * _DISK_SLOWER > on_bus or not overflowed
        what, cure = "memory", "--host-budget" if bound_by_disk else "--device-budget"
        advice = f"A larger {cure} would help most; oversub tune predicts by how much."
        if 2 * last.arrays_stalled_ns > last.stalled_ns:
            what = "memory" if overflowed else "the disk"
            advice = (
                "A larger --host-budget would help; oversub tune tells what more RAM would buy."
            )
        title = f"{who} waited for {what} {share:.0%} of the time ({stalled})"
        yield _finding("stalled", "warning", title, " ".join([*facts, advice]))
    elif overflowed or worst.times_arrays:
        reached_disk = on_disk or of_arrays or not overflowed
        title = f"Data spilled to {'disk' if reached_disk else 'RAM'}, with little waiting"
        waited = f"{who} waited {stalled} for it."
        yield _finding("spilled", "plain", title, " ".join([*facts, waited]))
    else:
        unknown = "This trace does not tell how long the program waited for it."
        yield _finding("spilled", "plain", "Data spilled to disk", " ".join([*facts, unknown]))


def _traffic_of_arrays(moved: Json, in_files: int) -> str:
    read = moved["arrays_read"]
    text = f"Host arrays read {size(read)} from the disk and wrote {size(moved['arrays_written'])}"
    if not in_files:
        return text + "."
    again = (
        f": each byte was read {read / in_files:,.0f} times over" if read >= 2 * in_files else ""
    )
    return f"{text}, for up to {size(in_files)} in files{again}."


def _bottleneck(view: Json) -> Iterator[Json]:
    for_arrays = view["totals"]["arrays_stalled_seconds"] >= NOTABLE_STALL * view["seconds"]
    if found := bottleneck(view["activity"], for_arrays):
        tone = "warning" if found.is_paging else "plain"
        yield _finding("bottleneck", tone, found.title, found.text)


def _outgrew_the_gpus(trace: Trace) -> bool:
    """Under static placement, that moves nothing."""
    return any(
        sample.tiers.allocated > sum(gpu.limit for gpu in sample.gpus.values()) > 0
        for sample in trace.samples
    )


def _all_fitted(totals: Json) -> Json:
    def use(tier: Json) -> str:
        return size(tier["peak"]) + (f" of {size(tier['limit'])}" if tier["limit"] else "")

    peaks = [f"{use(gpu)} on GPU {gpu['device']}" for gpu in totals["gpus"]]
    if not peaks and totals["gpu_arrays"]["peak"]:
        peaks.append(f"{size(totals['gpu_arrays']['peak'])} of GPU arrays")
    text = f"The peak was {', '.join(peaks)}{' and ' if peaks else ''}{use(totals['host'])} in RAM."
    return _finding("fitted", "plain", "Nothing was paged out", text)


def _growth(view: Json, is_merged: bool) -> Iterator[Json]:
    lines = [(line, name) for name, kind in _live_kinds(view).items() for line in kind["lines"]]
    for line, name in sorted(lines, key=lambda each: -each[0]["growth"])[:2]:
        if not line["growth"]:
            return
        when = "As each process ended, in all" if is_merged else "At the end"
        left = (
            f"{when} it held {_holding(line['at_end'], line['sampled'])}."
            if line["at_end"]["bytes"]
            else "It was freed only at the end."
        )
        text = f"Its {_MEMORY_NAMES[name]} rose steadily. {left}"
        if name == "gpu":
            text += " These are live arrays, not a cache or fragmentation."
        yield _finding("growth", "warning", f"{line['label']} keeps growing: is it a leak?", text)


def _holding(held: Json, is_sampled: bool, is_exact: bool = True) -> str:
    amount, blocks = size(held["bytes"]), held["blocks"]
    if not is_sampled:
        return f"{'' if is_exact else 'about '}{amount} in {counted(blocks, 'block')}"
    if not blocks:
        return f"about {amount} in small objects"
    rounded = int(float(f"{blocks:.2g}"))
    return f"about {amount}, with {counted(rounded, 'block')} of 4 KiB or more"


def _pool_caches(view: Json) -> Iterator[Json]:
    holders = view["holders"]
    if not holders.get("pool", {}).get("has_arrays") or "gpu" not in holders:
        return
    taken, needed = (holders[name]["at_peak"]["bytes"] for name in ("pool", "gpu"))
    if taken - needed >= max(_NOTABLE_SIZE, taken // 4):
        text = (
            f"They reached {size(taken)}, and live arrays never passed {size(needed)}. The rest "
            "is freed blocks that did not suit later requests: fragmentation, not a leak. Arrays "
            "of fewer different sizes reuse them better."
        )
        title = f"The pools took {size(taken - needed)} more than the arrays needed"
        yield _finding("pool_caches", "warning", title, text)


def _swap(view: Json) -> Iterator[Json]:
    if (peak := view["totals"]["swap"]["peak"]) >= _NOTABLE_SIZE:
        text = "The machine was short of RAM. A lower --host-budget uses the spill file instead."
        yield _finding("swap", "warning", f"Up to {size(peak)} was swapped out", text)


def _largest_holder(view: Json) -> Iterator[Json]:
    kinds = [each for each in _live_kinds(view).items() if each[1]["at_peak"]["bytes"]]
    ram = size(view["totals"]["host"]["peak"])
    if not kinds:
        # Samples of small blocks may have found nothing at all.
        host = view["totals"]["host"]
        if host["limit"] and host["peak"] >= max(_NOTABLE_SIZE, host["limit"] // 2):
            text = f"RAM peaked at {ram}, and no line was seen to hold any. {_MAPPED_ITSELF}"
            yield _finding("largest_holder", "plain", _NO_LINE, text)
        return
    name, kind = max(kinds, key=lambda each: each[1]["at_peak"]["bytes"])
    line, live, whole = kind["lines"][0], kind["at_peak"]["bytes"], kind["shares_of"]
    title = f"{line['label']} held {line['at_peak']['bytes'] / whole:.0%} of the {_SHARES_OF[name]}"
    held = _holding(line["at_peak"], line["sampled"], kind["peak_is_exact"])
    if name in ("gpu", "pool"):
        text = f"That is {held}, of {size(whole)} that was live at the peak."
    elif whole == live:
        text = (
            f"That is {held}, of {size(whole)} that was allocated. RAM peaked at only {ram}: the "
            "rest was in spill files, or was never touched."
        )
    elif whole - live >= max(_NOTABLE_SIZE, whole // 2):
        text = (
            f"RAM peaked at {ram}, and all lines together held only {size(live)}: {title}. "
            f"{_MAPPED_ITSELF}"
        )
        title = _NO_LINE
    else:
        text = f"That is {held}. RAM peaked at {ram}."
    yield _finding("largest_holder", "plain", title, text)
