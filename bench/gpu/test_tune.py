"""Holds `oversub tune` to 20%: traces a run, predicts other budgets from it, and measures those."""

import contextlib
import dataclasses
import json
import os
import time
from pathlib import Path

import pytest
from runs import Record, Run, RunError, failure
from workloads import GIB, IRREGULAR, MIB, SWEEP, WORKLOADS

from oversub import trace
from oversub.tune.findings import largest_program
from oversub.tune.replay import Choice, replayer_for
from oversub.tune.speeds import choose_speeds

TARGET = 0.2
ROOMY = Choice(24 * GIB, 16 * GIB)
SETTLE_SECONDS = 0.05  # for what the last run was still prefetching

BY_NAME = {workload.name: workload for workload in [*WORKLOADS, *SWEEP, *IRREGULAR]}


def own_budgets(name, **settings):
    return Choice(BY_NAME[name].device_budget, BY_NAME[name].host_budget, **settings)


# Each is measured under the benchmark's own budgets, and under these.
OTHER_CHOICES = {
    "update": [Choice(4 * GIB, 6 * GIB)],
    "matmul": [Choice(1 * GIB, 8 * GIB, prefetch=False)],
    "llama": [Choice(4 * GIB, 6 * GIB)],
    "adamw_foreach": [Choice(4 * GIB, 8 * GIB)],
    "adamw_fused": [Choice(1 * GIB, 8 * GIB, chunk_size=16 * MIB)],
    "repeated_sum": [],
    "sweep_2x": [],
    "skewed_access": [own_budgets("skewed_access", placement="static")],
    "changing_shapes": [Choice(1 * GIB, 6 * GIB)],
    "phase_change": [Choice(768 * MIB, 6 * GIB)],
    "conjugate_gradients": [
        Choice(1 * GIB, 6 * GIB),
        own_budgets("conjugate_gradients", placement="static"),
    ],
    "convnet": [Choice(1 * GIB, 6 * GIB), own_budgets("convnet", placement="static")],
}


@dataclasses.dataclass
class Traced:
    """One run. `span` is its timed steps on the monotonic clock, pauses between them included."""

    choice: Choice
    file: str
    observed: bool = False
    span: tuple[int, int] = (0, 0)
    record: Record = dataclasses.field(default_factory=Record)

    @property
    def label(self):
        choice = self.choice
        if choice == ROOMY:
            return "observed" if self.observed else "fitted"
        words = [f"{choice.device_budget / GIB:g}G, {choice.host_budget / GIB:g}G"]
        words += [f"chunks of {choice.chunk_size // MIB}M"] if choice.chunk_size else []
        words += ["no prefetch"] * (not choice.prefetch) + ["static"] * (
            choice.placement == "static"
        )
        return ", ".join(words)

    def start(self, workload, spill_dir, folder, settings, time_limit):
        given = {name: value for name, value in vars(self.choice).items() if value is not None}
        given |= {"spill_dir": spill_dir}
        flags = ["--trace", str(folder / self.file), "--memory", "paged"]
        if self.observed:
            given, settings, flags = {}, {}, [*flags[:2], "--observe"]
        variables = {f"OVERSUB_{name.upper()}": str(value) for name, value in given.items()}
        return Run(workload.command, self.record, time_limit, flags, settings | variables)

    def measure(self, workload, run, time_limit):
        time.sleep(SETTLE_SECONDS)
        run.allow(time_limit)
        for _ in range(max(workload.warmup - 1, 0)):
            run.step()
        start = time.monotonic_ns()
        for _ in range(workload.steps):
            run.step()
        self.span = start, time.monotonic_ns()

    def seconds(self, workload):
        return sum(self.record.seconds[workload.warmup :][: workload.steps])


def predict(workload, source, folder, choices):
    """The seconds of the timed steps under each choice, from the trace of `source` alone."""
    program = largest_program(trace.read_run(folder / source.file))
    start, end = (each - program.trace.header.steady_clock_ns for each in source.span)
    pauses = (end - start) / 1e9 - source.seconds(workload)
    with replayer_for(program, choose_speeds(program, None, None), [start, end]) as replayer:
        predictions = replayer.predict(choices)
    return [
        float("inf") if each.refusal else each.between(start, end).seconds - pauses
        for each in predictions
    ]


def errors_of(workload, runs, folder):
    """Rows of: the trace, the run that is predicted, its seconds, and the predicted seconds."""
    fitted, observed, paged, *others = runs
    rows = []
    for source, targets in (
        (fitted, [paged, *others]),
        (observed, [paged, *others]),
        (paged, [fitted, *others]),
    ):
        predicted = predict(workload, source, folder, [each.choice for each in targets])
        for target, seconds in zip(targets, predicted, strict=True):
            rows.append((source.label, target.label, target.seconds(workload), seconds))
    return rows


def table(name, rows):
    return "\n".join(
        f"| `{name}` | {source} | {target} | {measured:.3f} s | {predicted:.3f} s "
        f"| {predicted / measured - 1:+.0%} |"
        for source, target, measured, predicted in rows
    )


def run_all(workload, spill_dir, folder, settings, time_limit):
    """Set-up overlaps, and ends before anything is timed."""
    name = workload.name
    choices = [ROOMY, ROOMY, own_budgets(name), *OTHER_CHOICES[name]]
    runs = [
        Traced(choice, f"{name}-{index}.trace", observed=index == 1)
        for index, choice in enumerate(choices)
    ]
    try:
        with contextlib.ExitStack() as stack:
            started = [
                stack.enter_context(each.start(workload, spill_dir, folder, settings, time_limit))
                for each in runs
            ]
            for run in started:
                run.step()
            for each, run in zip(runs, started, strict=True):
                each.measure(workload, run, time_limit)
            for run in started:
                run.step()  # by when the last timed step is over in all of them
            time.sleep(0.3)  # for the traces to be written
            for run in started:
                run.kill()  # so that they end together
    except RunError as error:
        pytest.fail(failure(error, *(each.record for each in runs)), pytrace=False)
    (folder / f"{name}.json").write_text(json.dumps([dataclasses.asdict(each) for each in runs]))
    return runs


def load_runs(name, folder):
    return [
        Traced(**each | {"choice": Choice(**each["choice"]), "record": Record(**each["record"])})
        for each in json.loads((folder / f"{name}.json").read_text())
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """TUNE_TRACES names a folder that keeps the traces and the measured times."""
    path = Path(os.environ.get("TUNE_TRACES") or tmp_path_factory.mktemp("traces")).absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", OTHER_CHOICES)
def test_tune(name, report, spill_dir, folder, time_limit, capsys):
    workload = BY_NAME[name]
    rows = errors_of(
        workload, run_all(workload, spill_dir, folder, report.settings, time_limit), folder
    )
    with capsys.disabled():
        print("\n" + table(name, rows))
    if any(abs(predicted / measured - 1) > TARGET for *_, measured, predicted in rows):
        pytest.fail("missed its target", pytrace=False)


if __name__ == "__main__":
    # Replays the traces in TUNE_TRACES again, with no GPU.
    kept = Path(os.environ["TUNE_TRACES"])
    for name in OTHER_CHOICES:
        if (kept / f"{name}.json").exists():
            print(table(name, errors_of(BY_NAME[name], load_runs(name, kept), kept)), flush=True)
