"""Advice on host budgets as text, as JSON and as a profile."""

from typing import Any

from oversub.config.sizes import format_size
from oversub.config.wording import printable
from oversub.tools.tune import layout
from oversub.tools.tune.host_budgets import HostAdvice, HostPrediction

_UNKNOWN = "it is below the budget of the trace"


def as_text(advice: HostAdvice) -> str:
    longest = max((each.seconds for each in advice.by_host_budget.values() if each), default=0)
    rows = [["HOST BUDGET", "TIME", "SLOWDOWN", "WAITING", "READ", ""]]
    for budget, each in advice.by_host_budget.items():
        if each is None:
            rows.append([layout.spelled(budget), f"no prediction: {_UNKNOWN}"])
            continue
        rows.append(
            [
                layout.spelled(budget),
                layout.seconds(each.seconds),
                f"{advice.slowdown(each):.2f} x",
                layout.seconds(each.stalled_seconds) if each.stalled_seconds else "-",
                layout.traffic(each.read),
                layout.bar(each.seconds, longest),
            ]
        )
    parts = [layout.wrapped(_subject(advice)), layout.table(rows)]
    parts += [layout.wrapped(f"Note: {note}") for note in advice.notes]
    if best := advice.recommended:
        budget_line = f"  host_budget: {layout.spelled(best.host_budget)}"
        parts.append(f"Recommended ({_outlook(advice, best)}):\n{budget_line}")
    else:
        parts.append(layout.NO_PREDICTION)
    return "\n\n".join(parts)


def as_json(advice: HostAdvice) -> dict[str, Any]:
    def described(budget: int, each: HostPrediction | None) -> dict[str, Any]:
        if each is None:
            return {"host_budget": budget, "seconds": None, "reason": _UNKNOWN}
        return {
            "host_budget": budget,
            "seconds": each.seconds,
            "slowdown": advice.slowdown(each),
            "stalled_seconds": each.stalled_seconds,
            "bytes": {"arrays_read": round(each.read)},
        }

    best = advice.recommended
    return {
        "version": layout.JSON_VERSION,
        "trace": {
            "file": str(advice.trace.path),
            "pid": advice.trace.header.pid,
            "gpu": None,
            "from_seconds": advice.start / 1e9,
            "to_seconds": advice.trace.duration_ns / 1e9,
            "host_budget": advice.traced_budget,
            "budget_to_hold_all": advice.budget_to_hold_all,
        },
        "by_host_budget": [described(*row) for row in advice.by_host_budget.items()],
        "recommended": best and described(best.host_budget, best),
        "notes": advice.notes,
    }


def as_profile(advice: HostAdvice, recommended: HostPrediction) -> str:
    comments = [_subject(advice), f"Predicted: {_outlook(advice, recommended)}.", *advice.notes]
    reason = f"The smallest that was tried and is {layout.within(advice.tolerance)}."
    return layout.profile(
        comments, [(reason, "host_budget", layout.spelled(recommended.host_budget))]
    )


def _subject(advice: HostAdvice) -> str:
    span = (
        f"{layout.seconds(advice.start / 1e9)} to {layout.seconds(advice.trace.duration_ns / 1e9)}"
    )
    return (
        f"{printable(advice.trace.path.name)}: a run with no GPU work, from {span}, within "
        f"{format_size(advice.traced_budget)} of RAM. {format_size(advice.budget_to_hold_all)} "
        "would hold all of its data."
    )


def _outlook(advice: HostAdvice, prediction: HostPrediction) -> str:
    time, slowdown = layout.seconds(prediction.seconds), advice.slowdown(prediction)
    return f"{time}, {slowdown:.2f} x the time with all the data in RAM"
