"""Findings as text, as JSON and as a profile."""

import textwrap
from collections.abc import Callable
from typing import Any

from oversub.config.sizes import GIB, MIB, format_size, spell_size
from oversub.config.wording import printable
from oversub.tools.tune.advice import LEAST_GAIN, Advice
from oversub.tools.tune.findings import Findings
from oversub.tools.tune.replay import Choice, Prediction

JSON_VERSION = 1

_BAR_WIDTH = 24
_LINE_WIDTH = 100
_RATES = {"bus": "bus", "disk_read": "disk read", "disk_write": "disk write"}
_ORIGINS = {"trace": "from the trace", "option": "as given", "default": "assumed"}


def settings_of(choice: Choice) -> dict[str, str]:
    """As a profile spells them. Those that are left as they are by default are left out."""
    settings = {"device_budget": _spelled(choice.device_budget)}
    if choice.host_budget:
        settings["host_budget"] = _spelled(choice.host_budget)
    if choice.chunk_size:
        settings["chunk_size"] = _spelled(choice.chunk_size)
    if not choice.prefetch:
        settings["prefetch"] = "false"
    if choice.placement != "adaptive":
        settings["placement"] = choice.placement
    return settings


def as_text(findings: Findings) -> str:
    advice = findings.advice
    parts = [_wrapped(_subject(findings)) + "\n" + _wrapped(_speeds(findings))]
    devices, hosts, settings = advice.by_device_budget, advice.by_host_budget, advice.by_setting
    limit = settings_of(devices[0].choice).get("host_budget")
    parts.append(
        (f"With a host budget of {limit}:\n" if limit else "With all the host memory it wants:\n")
        + _table(advice, "DEVICE BUDGET", devices, lambda choice: _spelled(choice.device_budget))
    )
    if len(hosts) > 1 or (hosts and not limit):
        parts.append(
            f"With a device budget of {_spelled(hosts[0].choice.device_budget)}:\n"
            + _table(advice, "HOST BUDGET", hosts, lambda choice: _spelled(choice.host_budget or 0))
        )
    if settings:
        parts.append(
            "With budgets of {} and {}:\n".format(*settings_of(settings[0].choice).values())
            + _table(advice, "SETTING", settings, _other_setting)
        )
    if any(each.extrapolated for each in [*devices, *hosts, *settings]):
        parts.append("~ Extrapolated from the first part of the trace.")
    parts += [_wrapped(f"Note: {note}") for note in findings.notes]
    if advice.recommended:
        listed = [
            f"  {name}: {value}" for name, value in settings_of(advice.recommended.choice).items()
        ]
        parts.append("\n".join([f"Recommended ({_outlook(advice, advice.recommended)}):", *listed]))
    else:
        parts.append("There is no prediction for these budgets. Ask about larger ones.")
    return "\n\n".join(parts)


def as_json(findings: Findings) -> dict[str, Any]:
    advice, program, speeds = findings.advice, findings.program, findings.speeds

    def described(prediction: Prediction) -> dict[str, Any]:
        choice: dict[str, Any] = vars(prediction.choice)
        if prediction.refusal:
            return choice | {"seconds": None, "reason": prediction.refusal}
        seconds, stalled, *traffic = totals = advice.totals(prediction)
        return choice | {
            "seconds": seconds,
            "slowdown": advice.slowdown(prediction),
            "stalled_seconds": stalled,
            "bytes": dict(zip(totals._fields[2:], map(round, traffic), strict=True)),
            "extrapolated": prediction.extrapolated,
        }

    return {
        "version": JSON_VERSION,
        "trace": {
            "file": str(program.trace.path),
            "pid": program.trace.header.pid,
            "gpu": program.device,
            "from_seconds": advice.question.start / 1e9,
            "to_seconds": advice.question.end / 1e9,
            "allocated_peak": program.peak,
            "own_host_memory": findings.own_host_memory,
        },
        "speeds": {
            name: {"value": value, "origin": speeds.origins.get(name, "default")}
            for name, value in speeds.numbers().items()
        },
        "all_on_gpu": described(advice.roomy),
        "by_device_budget": [described(each) for each in advice.by_device_budget],
        "by_host_budget": [described(each) for each in advice.by_host_budget],
        "by_setting": [described(each) for each in advice.by_setting],
        "recommended": advice.recommended and described(advice.recommended),
        "notes": findings.notes,
    }


def as_profile(findings: Findings, recommended: Prediction) -> str:
    advice = findings.advice
    within = f"within {advice.question.tolerance * 100:g}% of the fastest"
    gain = f"This is predicted to save at least {LEAST_GAIN:.0%} of the time."
    reasons = {
        "device_budget": f"The smallest that was tried and is {within}. The context comes on top.",
        "host_budget": f"The program itself held {format_size(findings.own_host_memory)} of this.",
    }
    lines = _comment(f"Written by oversub tune. {_subject(findings)}")
    lines += _comment(_speeds(findings))
    lines += _comment(f"Predicted: {_outlook(advice, recommended)}.")
    for note in findings.notes:
        lines += _comment(note)
    lines += ["version: 1", "description: Recommended by oversub tune"]
    for name, value in settings_of(recommended.choice).items():
        lines += ["", *_comment(reasons.get(name, gain)), f"{name}: {value}"]
    return "\n".join(lines) + "\n"


def _subject(findings: Findings) -> str:
    program, question = findings.program, findings.advice.question
    span = f"the GPU work from {_seconds(question.start / 1e9)} to {_seconds(question.end / 1e9)}"
    return (
        f"{printable(program.trace.path.name)}: {span}; up to {format_size(program.peak)} "
        f"allocated on the GPU, and {format_size(findings.own_host_memory)} of its own in RAM."
    )


def _speeds(findings: Findings) -> str:
    numbers, origins = findings.speeds.numbers(), findings.speeds.origins
    rates = (
        f"{label} {numbers[name] / 1e9:.3g} ({_ORIGINS[origins.get(name, 'default')]})"
        for name, label in _RATES.items()
    )
    return f"Speeds in GB/s: {', '.join(rates)}."


def _outlook(advice: Advice, prediction: Prediction) -> str:
    seconds, slowdown = advice.totals(prediction).seconds, advice.slowdown(prediction)
    return f"{_seconds(seconds)}, {slowdown:.2f} x the time with all the data on the GPU"


def _other_setting(choice: Choice) -> str:
    others = [f"{name}: {value}" for name, value in settings_of(choice).items()][2:]
    return ", ".join(others) or "the defaults"


def _table(
    advice: Advice, heading: str, predictions: list[Prediction], label: Callable[[Choice], str]
) -> str:
    longest = max(
        (advice.totals(each).seconds for each in predictions if not each.refusal), default=0
    )
    rows = [[heading, "TIME", "SLOWDOWN", "BUS", "DISK", ""]]
    for prediction in predictions:
        if prediction.refusal:
            rows.append([label(prediction.choice), f"no prediction: {prediction.refusal}"])
            continue
        totals = advice.totals(prediction)
        rows.append(
            [
                label(prediction.choice),
                "~" * prediction.extrapolated + _seconds(totals.seconds),
                f"{advice.slowdown(prediction):.2f} x",
                _traffic(totals.to_device + totals.to_host + totals.over_the_bus),
                _traffic(totals.to_spill + totals.from_spill),
                "#" * max(round(_BAR_WIDTH * totals.seconds / max(longest, 1e-9)), 1),
            ]
        )
    first = max(len(row[0]) for row in rows)
    widths = [
        max(map(len, column))
        for column in zip(*(row[1:-1] for row in rows if row[2:]), strict=True)
    ]
    return "\n".join(
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:-1], widths), row[-1]]).rstrip()
        for row in rows
    )


def _spelled(size: int) -> str:
    """Exact, and in G where a few decimals can say it."""
    if size >= GIB and size % (GIB // 16) == 0:
        return f"{size / GIB:.4f}".rstrip("0").rstrip(".") + "G"
    return f"{size // MIB}M" if size % MIB == 0 else spell_size(size)


def _traffic(size: float) -> str:
    return format_size(round(size)) if size >= 1 else "-"


def _seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.{2 if seconds < 10 else 1 if seconds < 100 else 0}f} s"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), _LINE_WIDTH - 2)]
