"""Puts an optimizer's passes in the order that they have once the data is paged.

A run that fits makes each pass over all parameters. One that pages takes a group of parameters
through all the passes, as oversub/frameworks/torch/optimizers.py arranges.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from oversub.tools.tune import records
from oversub.tools.tune.program import Call, Change, Launch


def in_groups(calls: list[Call]) -> Iterator[Call]:
    for is_step, run in groupby(calls, _may_be_in_a_step):
        yield from (_reordered if is_step else iter)(list(run))


def _may_be_in_a_step(call: Call) -> bool:
    if isinstance(call, Launch):
        return bool(call.kernel.flags & records.Flag.FOREACH)
    return isinstance(call, Change)


def _reordered(calls: list[Call]) -> Iterator[Call]:
    launches = [call for call in calls if isinstance(call, Launch)]
    # Every pass cuts the parameters into the same launches, so those of one number belong together.
    passes = groupby(launches, lambda launch: launch.kernel.function)
    numbers = {id(launch): number for _, each in passes for number, launch in enumerate(each)}
    times = (launch.time for launch in launches)
    for call in _by_number(calls, numbers):
        yield replace(call, time=next(times)) if isinstance(call, Launch) else call


def _by_number(calls: list[Call], numbers: dict[int, int]) -> list[Call]:
    """A temporary is made just before its first launch, and given up just after its last."""
    uses: dict[int, list[int]] = {}
    for call in calls:
        for operand in call.operands if isinstance(call, Launch) else ():
            uses.setdefault(operand.name, []).append(numbers[id(call)])

    def number_of(call: Call) -> float:
        if not isinstance(call, Change):
            return numbers[id(call)]
        first_or_last = min if call.letter in "ar" else max
        return first_or_last(uses.get(call.numbers[0], [math.inf]))

    return sorted(calls, key=number_of)
