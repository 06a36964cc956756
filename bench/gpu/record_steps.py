"""Records workloads on a GPU, as the scripts that tests/tools/tune replays.

    python bench/gpu/record_steps.py tests/tools/tune/recorded lora diffusion

Each runs with room for all its data. Its script has a mark after each step, and one at its end.
"""

from __future__ import annotations

import argparse
import lzma
import tempfile
import time
from pathlib import Path

from runs import Record, Run
from workloads import WORKLOADS, Workload

from oversub.frameworks.torch.pool import smallest_unsplit_mib
from oversub.tools import trace
from oversub.tools.tune.findings import largest_program
from oversub.tools.tune.script import script_of
from oversub.tools.tune.speeds import choose_speeds

TIME_LIMIT = 120


def record(workload: Workload, target: Path) -> None:
    # PyTorch's pool must cut its blocks as it would under the workload's own budget.
    unsplit = smallest_unsplit_mib(workload.device_budget)
    variables = {"PYTORCH_ALLOC_CONF": f"max_split_size_mb:{unsplit}"}
    with tempfile.TemporaryDirectory() as folder:
        path, times = Path(folder) / "trace", []
        flags = ["--trace", str(path), "--memory", "paged"]
        with Run(workload.command, Record(), TIME_LIMIT, flags, variables) as run:
            for _ in range(workload.prints):
                run.step()
                times.append(time.monotonic_ns())
            run.finish(workload.prints)
        program = largest_program(trace.read_run(path))
    marks = [each - program.trace.header.steady_clock_ns for each in times]
    with lzma.open(target, "wt") as file:
        file.writelines(script_of(program, choose_speeds(program, None, None), marks))


def main() -> None:
    by_name = {workload.name: workload for workload in WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="+", choices=by_name, metavar="WORKLOAD")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        record(by_name[name], options.folder / f"{name}.xz")


if __name__ == "__main__":
    main()
