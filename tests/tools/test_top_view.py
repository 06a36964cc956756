"""States, rates and layout, from reports that are made by hand."""

import dataclasses

import pytest

from oversub.config.sizes import GIB
from oversub.tools.top import jobs, view
from oversub.tools.top.pages import Budget, Report, Tier

BUDGET = Budget("a", None, Tier(5 * GIB, 6 * GIB), Tier(12 * GIB, 100 * GIB))
BEFORE = Report("page", 7, ("/bin/python", "train.py"), BUDGET, {}, GIB, 0, at=998, started_at=1)


def later(**changes):
    return dataclasses.replace(BEFORE, **{"at": 1000} | changes)


def assessed(report):
    [job] = jobs.assess([BEFORE], [report], now=1000.1)
    return job.processes[0]


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"called_at": 1000}, "working"),
        ({"busy_at": 1000}, "working"),
        ({"busy_at": 1000, "disk_read": GIB}, "working"),
        ({"disk_read": GIB, "spill": GIB}, "paging"),
        ({"moved_at": 999.5, "in_call_since": 900}, "paging"),
        ({"paused": 1.5, "disk_read": GIB, "spill": GIB}, "waiting for the disk"),
        ({"stalled_since": 960, "in_call_since": 960}, "waiting for memory for 40 s"),
        ({"stalled_since": 999.7, "called_at": 1000}, "working"),
        ({"in_call_since": 700, "call": "cuMemFree"}, "in cuMemFree for 5 min"),
        ({"called_at": 970, "busy_at": 1000}, "no GPU call for 30 s"),
        ({"called_at": 970, "busy_at": 1000, "observing": True}, "working"),
        ({"busy_at": 990}, "idle for 10 s"),
        ({"stopped": True, "at": 980, "asking_pager": True}, "stopped for 20 s"),
        ({"at": 980, "asking_pager": True}, "pager locked for 20 s"),
        ({"at": 980}, "no report for 20 s"),
        ({"failed": True, "called_at": 1000}, "GPU work has failed"),
    ],
)
def test_states(changes, text):
    assert assessed(later(**changes)).state_text == text


def test_rates_go_by_the_reports_own_clock():
    rates = assessed(later(to_device=8 * GIB, to_spill=2 * GIB, stalled=0.5, cpu=3)).rates
    assert rates == jobs.Rates(to_device=4 * GIB, disk_written=GIB, stalled=0.25, cpu=1.5)


def test_every_width_shows_every_figure_and_overflows_nowhere():
    gpus = {0: Tier(GIB, 2 * GIB), 3: Tier(0, 140 * GIB)}
    report = later(gpus=gpus, to_device=80 * GIB, moved_at=1000, command=("python", "訓練" * 80))
    found = jobs.assess([BEFORE], [report], now=1000)
    for width in range(1, 200):
        lines = view.lines(found, ["process 9 has a damaged status page"], width)
        assert max(line.cell_len for line in lines) <= width
        text = "\n".join(line.plain for line in lines)
        for figure in ("paging", "1.0G/2.0G", "3: 0/140G", "40.0G/s", "5.0G/6.0G", "damaged"):
            assert width < 28 or figure in text
