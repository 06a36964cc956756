"""`oversub tune`, on traces of a program that ran on the simulated driver."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import processes
from support.cuda import MiB

from oversub.config import profiles

PROGRAM = """
import os, subprocess, sys
from support.cuda import Cuda, MiB
from support.paging import Arrays

if sys.argv[2:] == ["child"]:
    subprocess.run([sys.executable, __file__, "2"], check=True)
arrays = Arrays(Cuda().start(), count=int(sys.argv[1]), size=8 * MiB)
for _ in range(3):
    arrays.update_all()
    arrays.check_all()
if sys.argv[2:] == ["die"]:
    arrays.cuda.alloc(2 * MiB)
    os._exit(0)
"""
OVERSUB = [sys.executable, "-m", "oversub"]


def run_program(folder, flags, *arguments):
    (folder / "program.py").write_text(PROGRAM)
    command = [*OVERSUB, "run", "--spill-dir", folder, *flags, "program.py", *arguments]
    return processes.run(command, driver="sim", cwd=folder)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    run_program(folder, ["--trace", "job.trace"], "6")
    return folder / "job.trace"


def tune(*words):
    """With no driver at all."""
    return subprocess.run([*OVERSUB, "tune", *map(str, words)], capture_output=True, text=True)


def findings(*words):
    ended = tune(*words, "--json")
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def test_it_shows_time_against_budget_and_writes_a_profile_that_works(trace, tmp_path):
    ended = tune(trace, "-o", tmp_path / "job.yaml")
    assert ended.returncode == 0, ended.stderr
    assert "up to 48 MiB allocated" in ended.stdout
    assert "bus 55 (assumed)" in ended.stdout
    rows = ended.stdout.partition("DEVICE BUDGET")[2].partition("\n\n")[0].splitlines()[1:]
    assert len(rows) >= 4
    assert all(row.endswith("#") for row in rows)
    profile = profiles.load(str(tmp_path / "job.yaml"), "test")
    assert {"device_budget", "host_budget"} <= profile.keys()
    for line in (tmp_path / "job.yaml").read_text().splitlines():
        assert not line.endswith("M") or line.startswith("#") or f"  {line}\n" in ended.stdout
    run_program(tmp_path, ["--profile", "job.yaml"], "6")


def test_it_answers_for_the_budgets_and_speeds_that_are_given(trace):
    found = findings(
        *(trace, "--device-budget", "24M", "--device-budget", "64M", "--host-budget", "1G"),
        *("--bus-speed", "10MB/s"),
    )
    assert found["version"] == 1
    assert found["speeds"]["bus"] == {"value": 10_000_000, "origin": "option"}
    roomy, tight = found["by_device_budget"]
    assert (roomy["device_budget"], tight["device_budget"]) == (64 * MiB, 24 * MiB)
    assert roomy["bytes"]["to_device"] == 0
    # Six passes, in each of which at least half of the data crosses the bus.
    assert tight["seconds"] > 6 * 24 * MiB / 10e6
    assert found["recommended"] == roomy


def test_budgets_that_cannot_run_it_give_no_profile(trace, tmp_path):
    ended = tune(trace, "--host-budget", "2M", "--device-budget", "16M", "-o", tmp_path / "a.yaml")
    assert ended.returncode == 1
    assert "no prediction: the program itself holds" in ended.stdout
    assert not (tmp_path / "a.yaml").exists()


def test_a_trace_with_several_processes_says_which_is_replayed(tmp_path):
    run_program(tmp_path, ["--trace", "job.trace"], "1", "child")
    found = findings(tmp_path / "job.trace", "--device-budget", "1G")
    assert found["trace"]["allocated_peak"] == 16 * MiB
    assert found["trace"]["file"].endswith(f"job.trace.{found['trace']['pid']}")
    assert any("2 processes used a GPU" in note for note in found["notes"])


def test_a_trace_of_a_process_that_died_says_so(tmp_path):
    run_program(tmp_path, ["--trace", "job.trace"], "1", "die")
    notes = findings(tmp_path / "job.trace", "--device-budget", "1G")["notes"]
    assert any("did not end normally" in note for note in notes)


def test_a_files_name_stays_text(trace, tmp_path):
    odd = shutil.copy(trace, tmp_path / os.fsdecode(b"a\x1b[2J\nprefetch: false\n\xff$HOME"))
    ended = tune(odd, "--device-budget", "1G", "-o", tmp_path / "a.yaml")
    assert "a\\x1b[2J\\nprefetch" in ended.stdout
    assert profiles.load(str(tmp_path / "a.yaml"), "test").keys() == {
        "device_budget",
        "host_budget",
    }


def test_a_program_that_was_only_observed_and_used_no_gpu_has_nothing_to_tune(tmp_path):
    command = [*OVERSUB, "run", "--observe", "--trace", "t", "-c", "pass"]
    processes.run(command, driver="sim", cwd=tmp_path)
    assert "nothing to tune" in tune(tmp_path / "t").stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--device-budget", "50%"], "--device-budget: '50%' depends on the machine"),
        (["--device-budget", "1M"], "--device-budget: "),
        (["--host-budget", "9T"], "--host-budget: '9T' is more than a replay can have"),
        (["--tolerance", "5"], "--tolerance: '5' is not a percentage"),
        (["--bus-speed", "0"], "--bus-speed: '0' is too slow"),
        (["--skip", "1h"], "leaves nothing"),
        (["-o", "job.trace"], "should end in .yaml"),
        (["-o", "nowhere/a.yaml"], "there is no folder 'nowhere'"),
    ],
)
def test_a_bad_option_is_named(trace, words, complaint):
    ended = tune(trace, *words)
    assert ended.returncode != 0
    assert complaint in ended.stderr
    assert ended.stderr.count("\n") == 1


def test_a_file_that_is_no_trace_is_refused():
    assert "is not an oversub trace" in tune(__file__).stderr
