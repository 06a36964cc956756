"""Runs PyTorch's operator samples in several states at once, and compares what they give."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WORKER = Path(__file__).with_name("run_samples.py")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Sweep:
    name: str
    device: str
    state: str = "as-is"
    flags: tuple[str, ...] | None = None  # for `oversub run`; None runs plain Python
    processes: int = 1
    samples: int = 24  # at most, of each operator in its main type
    may_refuse: bool = False  # for want of memory


def run(sweeps, folder, seconds):
    """For each sweep's name, what each operator gave: its outcomes, or how its process ended."""
    deadline = time.monotonic() + seconds
    for sweep in sweeps:
        (folder / sweep.name).mkdir()
    workers = [sweep for sweep in sweeps for _ in range(sweep.processes)]
    with ThreadPoolExecutor(len(workers)) as pool:
        endings = list(pool.map(lambda sweep: _work(sweep, folder / sweep.name, deadline), workers))
    results = {}
    for sweep in sweeps:
        files = [file for file in (folder / sweep.name).iterdir() if file.stat().st_size]
        results[sweep.name] = {file.name: pickle.loads(file.read_bytes()) for file in files}
    for sweep, ended in zip(workers, endings, strict=True):
        results[sweep.name] |= ended
    return results


def _work(sweep, folder, deadline):
    """Starts a process anew each time that an operator takes it down."""
    launcher = [] if sweep.flags is None else ["-m", "oversub", "run", *sweep.flags]
    variables = {
        "PYTHONHASHSEED": "0",  # some samples are made from sets
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for repeatable results
        "NVIDIA_TF32_OVERRIDE": "0",
        "PYTORCH_KERNEL_CACHE_PATH": str(folder.parent),
    }
    endings = {}
    while True:
        process = subprocess.Popen(
            [
                sys.executable,
                *launcher,
                WORKER,
                folder,
                sweep.device,
                sweep.state,
                str(sweep.samples),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "the sweep ran out of time"
        with open(f"{folder}.log", "a") as log:
            log.write(output)
        if process.returncode == 0:
            return endings
        _, started, last = output.rpartition("running ")
        name = last.partition("\n")[0] if started else "start-up"
        endings[name] = f"exit status {process.returncode}: {last[-1500:]}"
        if not started or time.monotonic() > deadline:
            return endings


def with_values(results):
    """The operators that gave numbers to compare."""
    return [
        name
        for name, outcomes in results.items()
        if isinstance(outcomes, dict)
        and any(values is not None for outcome in outcomes.values() for _, values in outcome)
    ]


def differences(expected, actual, may_refuse=False):
    """A line for each operator that differs, of those that ran to their end in `expected`."""
    found = {
        name: difference(outcomes, actual.get(name, "not run"), may_refuse)
        for name, outcomes in sorted(expected.items())
        if isinstance(outcomes, dict)
    }
    found["start-up"] = actual.get("start-up")
    return [f"{name}: {line}" for name, line in found.items() if line]


def difference(expected, actual, may_refuse):
    if isinstance(actual, str):
        return actual
    for call, got in actual.items():
        wanted = expected.get(call, [])
        wanted_forms, forms = [form for form, _ in wanted], [form for form, _ in got]
        if may_refuse and any("cannot be split into tiles" in form for form in forms):
            continue
        if forms != wanted_forms:
            return f"{call} gave {forms}, not {wanted_forms}"
        for (_, a), (_, b) in zip(got, wanted, strict=True):
            if b is not None and (a is None or not _close(a, b)):
                return f"{call} gave {a}, not {b}"[:600]
    return None


def _close(actual, expected):
    """Sums in another order differ in their last bits."""
    if expected.dtype.kind not in "fc":
        return np.array_equal(actual, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, TOLERANCE, TOLERANCE * scale, equal_nan=True)
