"""How much later a paged run's launches came than they would have without paging."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from oversub.tools.trace.spans import BusyTime
from oversub.tools.tune.program import Change, Launch, Program, Stall
from oversub.tools.tune.speeds import Speeds


class _Gap(NamedTuple):
    """The time before a launch, apart from its stalls, and the part of it that had a remap."""

    length: int
    stalled: int
    remapping: int


def delays_by_paging(program: Program, speeds: Speeds) -> dict[int, int]:
    """For launches by their index.

    Paging slows every call a little, and the driver holds up some while it remaps. Those stand out
    from the usual time between the same two kernels.
    """
    delays = {}
    for alike in _gaps_by_kernels(program) if program.moves else ():
        usual = statistics.median_low(gap.length for gap in alike.values())
        for index, gap in alike.items():
            own = max(gap.length - gap.remapping, min(gap.length, usual))
            own -= min(int(speeds.paging_call * 1e9), own // 2)
            delays[index] = gap.stalled + gap.length - own
    return delays


def _gaps_by_kernels(program: Program) -> list[dict[int, _Gap]]:
    remaps = BusyTime(program.remaps)
    gaps: dict[tuple[int, int], dict[int, _Gap]] = defaultdict(dict)
    time = stalled = function = 0
    for index, call in enumerate(program.calls):
        if isinstance(call, Stall):
            stalled += call.duration
        elif not isinstance(call, Change):
            if isinstance(call, Launch) and call.time > program.moves[0].start:
                pair = function, (function := call.kernel.function)
                remapping = remaps.until(call.time) - remaps.until(time)
                gaps[pair][index] = _Gap(max(call.time - time - stalled, 0), stalled, remapping)
            time, stalled = call.time, 0
    return list(gaps.values())
