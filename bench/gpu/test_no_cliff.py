"""Holds the default to 1.1 x the time of `--profile static`, over sizes and on irregular work."""

import contextlib
import os
import time

import pytest
from report import Comparison, wrong_results
from runs import Run, RunError, TimeLimitError, failure
from workloads import NO_CLIFF

SETTLE_SECONDS = 0.05  # for what the last run was still prefetching


class Pair:
    """A workload's two runs. They go up to their first print at once, and wait there."""

    def __init__(self, workload, spill_dir, settings, time_limit):
        self.outcome = outcome = Comparison(workload)
        self.error = None
        flags = workload.flags(spill_dir)
        self._stack = contextlib.ExitStack()
        self.runs = [
            self._stack.enter_context(Run(workload.command, record, time_limit, given, settings))
            for record, given in (
                (outcome.static, [*flags, "--profile", "static"]),
                (outcome.paged, flags),
            )
        ]

    def await_set_up(self):
        try:
            for run in self.runs:
                run.step()
        except RunError as error:
            self.error = error
            self.close()

    def measure(self, time_limit):
        workload = self.outcome.workload
        if workload.fits:
            # Launches set the time here, so the two take turns on one core.
            core = max(os.sched_getaffinity(0))
            for run in self.runs:
                run.allow(time_limit)
            for run in self.runs * (workload.prints - 1):
                run.step(core)
            return
        # No turns: a paused run would go on prefetching, untimed.
        for run in self.runs:
            time.sleep(SETTLE_SECONDS)
            run.allow(time_limit)
            for _ in range(workload.prints - 1):
                run.step()

    def close(self):
        self._stack.close()


@pytest.fixture(scope="module")
def pairs(request, report, spill_dir, time_limit):
    """Set-up overlaps, and ends before anything is timed. Nothing exits until all is timed."""
    selected = [
        item.callspec.params["workload"]
        for item in request.session.items
        if item.originalname == "test_no_cliff"
    ]
    with contextlib.ExitStack() as stack:

        def start(workload):
            pair = Pair(workload, spill_dir, report.settings, time_limit)
            return stack.enter_context(contextlib.closing(pair))

        pairs = {workload: start(workload) for workload in selected}
        for pair in pairs.values():
            pair.await_set_up()
        for workload, pair in pairs.items():
            # So many at once can outrun a virtual machine that is given its RAM as it asks.
            if pair.error and not isinstance(pair.error, TimeLimitError):
                print(f"{workload.name} starts again, alone, after {pair.error}")
                pairs[workload] = start(workload)
                pairs[workload].await_set_up()
        yield pairs
        for pair in pairs.values():
            for run in pair.runs:
                run.kill()  # so that they end together


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("workload", NO_CLIFF, ids=lambda workload: workload.name)
def test_no_cliff(workload, pairs, report, time_limit, conclude):
    pair = pairs[workload]
    outcome = pair.outcome
    report.comparisons.append(outcome)
    try:
        if pair.error:
            raise pair.error
        pair.measure(time_limit / 4)
    except Exception as error:
        pair.close()
        outcome.problems.append(failure(error, outcome.static, outcome.paged))
    outcome.problems += wrong_results(outcome.static, outcome.paged, workload.tolerance)
    conclude(outcome)
