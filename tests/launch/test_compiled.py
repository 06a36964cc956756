"""`oversub run` on a compiled CUDA program, directly and through other programs."""

import re
import shlex
import sys

import pytest

from oversub.tools import trace

RUN = [sys.executable, "-m", "oversub", "run"]
SMALL_GPU = {"SIM_DEVICE_MEMORY": "64M"}


def test_data_beyond_both_budgets_goes_to_disk(run, sweeps, tmp_path):
    assert "gave 2" in run([*sweeps, 48], env=SMALL_GPU, check=False).stderr
    folder = tmp_path / "a&b=%26"
    budgets = ["--device-budget", "16M", "--host-budget", "128M", "--spill-dir", folder]
    outcome = run([*RUN, *budgets, "--", *sweeps, 48], env=SMALL_GPU)
    assert outcome.stdout == "wrong: 0\n"
    _, disk, summary = outcome.stderr.splitlines()
    assert disk == f"oversub: spilling GPU data to disk, in {folder}"
    peaks = r"oversub: peak use: GPU 16 MiB of 16 MiB, host (\d+) MiB of 128 MiB, spill file \d+ M"
    assert int(re.match(peaks, summary)[1]) <= 128


def test_a_share_of_the_gpu_and_a_context_that_goes_before_the_exit(run, sweeps):
    outcome = run([*RUN, "--device-budget", "50%", *sweeps, 16, "destroy"], env=SMALL_GPU)
    assert outcome.stdout == "wrong: 0\n" and "peak use: GPU 32 MiB of 32 MiB" in outcome.stderr


def test_nothing_is_said_if_quiet_or_if_all_fits(run, sweeps):
    assert run([*RUN, "--device-budget", "16M", "--quiet", "--", *sweeps, 8]).stderr == ""
    assert run([*RUN, "--", *sweeps, 8]).stderr == ""


def test_a_refusal_is_the_drivers_error_with_an_explanation(run, sweeps):
    budgets = ["--device-budget", "16M", "--host-budget", "128M", "--spill-budget", "0"]
    outcome = run([*RUN, *budgets, "--", *sweeps, 48], check=False)
    assert outcome.returncode == 3 and "gave 2" in outcome.stderr
    assert re.search(r"^oversub: .*--(host|spill)-budget", outcome.stderr, re.MULTILINE)


def test_a_shell_script_that_starts_python_and_compiled_programs(run, sweeps, tmp_path):
    python = "import oversub; print(oversub.stats().host.limit >> 20)"
    script = tmp_path / "job.sh"
    script.write_text(
        f"#!/bin/sh\nenv nice {shlex.join(sweeps)} 20\n{sys.executable} -c '{python}'\n"
        f"OVERSUB_INHERIT=0 {shlex.join(sweeps)} 20 || exit $1\n"
    )
    script.chmod(0o755)
    budgets = ["--device-budget", "16M", "--host-budget", "300M"]
    outcome = run([*RUN, *budgets, "job.sh", 7], env=SMALL_GPU, check=False)
    assert (outcome.returncode, outcome.stdout) == (7, "wrong: 0\n300\n")


def test_a_compiled_child_of_a_python_program(run, sweeps):
    code = "import oversub, subprocess, sys; oversub.start(device_budget='16M')\n"
    outcome = run(code + "subprocess.run(sys.argv[1:])", *sweeps, 20, env=SMALL_GPU)
    assert outcome.stdout == "wrong: 0\n" and "peak use: GPU 16 MiB of 16 MiB" in outcome.stderr


def test_its_trace_bears_the_name_that_was_given(run, sweeps, tmp_path):
    run([*RUN, "--device-budget", "16M", "--trace", "job.trace", "--", *sweeps, 8])
    [traced] = trace.read_run(tmp_path / "job.trace")
    assert traced.ended and traced.facts["setting.device_budget"] == "16M"


@pytest.mark.parametrize("damage", ["version=2", "junk", "version=1&stall_timeout=soon"])
def test_settings_that_it_cannot_read_leave_it_plain(run, sweeps, damage):
    outcome = run([*RUN, "--", "env", f"_OVERSUB_NATIVE={damage}", *sweeps, 2])
    [line] = outcome.stderr.splitlines()
    assert outcome.stdout == "wrong: 0\n" and "sweeps runs without oversub" in line


@pytest.mark.parametrize(
    ("variable", "message"),
    [("CUDA_INJECTION64_PATH", "a profiler has set"), ("OVERSUB_INHERIT", "can only inherit")],
)
def test_what_would_leave_it_without_oversub_is_refused(run, sweeps, variable, message):
    outcome = run([*RUN, "--", *sweeps, 2], env={variable: "0"}, check=False)
    assert outcome.returncode and outcome.stdout == "" and message in outcome.stderr
