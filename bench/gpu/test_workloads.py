"""Runs each workload plain and under oversub, and holds it to its results, budgets and target."""

import contextlib
import os

import pytest
import watch
from report import Result
from runs import Record, Run, failure
from workloads import SETTLING_TARGET, WORKLOADS


def measure(result, benchmark, start_plain, start_paged):
    workload = result.workload
    with contextlib.ExitStack() as stack:
        take_turn, core, period = None, None, watch.PERIOD
        if workload.fits:
            # A few percent matter here, so the two runs take turns, step by step, on one core.
            plain = stack.enter_context(start_plain())
            for _ in range(workload.warmup):
                plain.step()
            core = max(os.sched_getaffinity(0))
            period *= 10

            def take_turn():
                plain.step(core)

        elif not result.plain.prints:
            with start_plain() as plain:
                plain.finish(workload.prints)

        peaks = watch.Peaks(period)
        try:
            with peaks, start_paged() as paged:
                for _ in range(workload.warmup):
                    paged.step()
                benchmark.pedantic(lambda: paged.step(core), setup=take_turn, rounds=workload.steps)
                paged.finish(workload.prints)
            if workload.fits:
                plain.finish(workload.prints)
        finally:
            result.host_peak = peaks.host
            if result.plain.context_size is not None:
                result.device_peak = peaks.device - result.plain.context_size


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workload(
    workload, benchmark, report, spill_dir, link_speeds, earlier_plain, time_limit, conclude
):
    result = Result(workload)
    if not workload.fits:
        result.plain = earlier_plain.get(workload.name, result.plain)
    report.results.append(result)
    limit = time_limit * (3 if workload.slow else 1)
    flags = workload.flags(spill_dir)
    try:
        if workload.rehearsed:
            with Run(workload.command, Record(), 2 * limit) as rehearsal:
                rehearsal.finish(workload.prints)
        measure(
            result,
            benchmark,
            lambda: Run(workload.command, result.plain, 2 * limit),
            lambda: Run(workload.command, result.paged, limit, flags, report.settings),
        )
    except Exception as error:
        result.problems.append(failure(error, result.plain, result.paged))
    result.judge(link_speeds)
    result.judge_against_rival(report)
    benchmark.extra_info.update(floor=result.floor, ratio=result.ratio, target=workload.target)
    conclude(result)
    if workload.checks_peers:
        for peer in report.peers_of(workload.name):
            conclude(peer)  # only now are its results checked
    if result.settles_late:
        late = f"steady only from step {result.settling_step}, not {SETTLING_TARGET}"
        pytest.fail(late, pytrace=False)
