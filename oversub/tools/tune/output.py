"""Findings as text, as JSON and as a profile."""

from collections.abc import Callable
from typing import Any

from oversub.config.sizes import format_size
from oversub.config.wording import printable
from oversub.tools.tune import layout
from oversub.tools.tune.advice import LEAST_GAIN, Advice
from oversub.tools.tune.findings import Findings
from oversub.tools.tune.replay import Choice, Prediction

_RATES = {"bus": "bus", "disk_read": "disk read", "disk_write": "disk write"}
_ORIGINS = {"trace": "from the trace", "option": "as given", "default": "assumed"}


def settings_of(choice: Choice) -> dict[str, str]:
    """As a profile spells them. Those that are left as they are by default are left out."""
    settings = {"device_budget": layout.spelled(choice.device_budget)}
    if choice.host_budget:
        settings["host_budget"] = layout.spelled(choice.host_budget)
    if choice.chunk_size:
        settings["chunk_size"] = layout.spelled(choice.chunk_size)
    if not choice.prefetch:
        settings["prefetch"] = "false"
    if choice.placement != "adaptive":
        settings["placement"] = choice.placement
    return settings


def as_text(findings: Findings) -> str:
    advice = findings.advice
    parts = [layout.wrapped(_subject(findings)) + "\n" + layout.wrapped(_speeds(findings))]
    devices, hosts, settings = advice.by_device_budget, advice.by_host_budget, advice.by_setting
    limit = settings_of(devices[0].choice).get("host_budget")
    parts.append(
        (f"With a host budget of {limit}:\n" if limit else "With all the host memory it wants:\n")
        + _table(
            advice, "DEVICE BUDGET", devices, lambda choice: layout.spelled(choice.device_budget)
        )
    )
    if len(hosts) > 1 or (hosts and not limit):
        parts.append(
            f"With a device budget of {layout.spelled(hosts[0].choice.device_budget)}:\n"
            + _table(
                advice, "HOST BUDGET", hosts, lambda choice: layout.spelled(choice.host_budget or 0)
            )
        )
    if settings:
        parts.append(
            "With budgets of {} and {}:\n".format(*settings_of(settings[0].choice).values())
            + _table(advice, "SETTING", settings, _other_setting)
        )
    if any(each.extrapolated for each in [*devices, *hosts, *settings]):
        parts.append("~ Extrapolated from the first part of the trace.")
    parts += [layout.wrapped(f"Note: {note}") for note in findings.notes]
    if advice.recommended:
        listed = [
            f"  {name}: {value}" for name, value in settings_of(advice.recommended.choice).items()
        ]
        parts.append("\n".join([f"Recommended ({_outlook(advice, advice.recommended)}):", *listed]))
    else:
        parts.append(layout.NO_PREDICTION)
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
        "version": layout.JSON_VERSION,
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
    within = layout.within(advice.question.tolerance)
    gain = f"This is predicted to save at least {LEAST_GAIN:.0%} of the time."
    reasons = {
        "device_budget": f"The smallest that was tried and is {within}. The context comes on top.",
        "host_budget": f"The program itself held {format_size(findings.own_host_memory)} of this.",
    }
    comments = [
        _subject(findings),
        _speeds(findings),
        f"Predicted: {_outlook(advice, recommended)}.",
    ]
    settings = settings_of(recommended.choice).items()
    return layout.profile(
        comments + findings.notes,
        [(reasons.get(name, gain), name, value) for name, value in settings],
    )


def _subject(findings: Findings) -> str:
    program, question = findings.program, findings.advice.question
    start, end = (layout.seconds(time / 1e9) for time in (question.start, question.end))
    span = f"the GPU work from {start} to {end}"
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
    return f"{layout.seconds(seconds)}, {slowdown:.2f} x the time with all the data on the GPU"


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
                "~" * prediction.extrapolated + layout.seconds(totals.seconds),
                f"{advice.slowdown(prediction):.2f} x",
                layout.traffic(totals.to_device + totals.to_host + totals.over_the_bus),
                layout.traffic(totals.to_spill + totals.from_spill),
                layout.bar(totals.seconds, longest),
            ]
        )
    return layout.table(rows)
