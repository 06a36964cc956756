"""`--observe` records, and changes nothing."""

import sys

import pytest

import oversub
from oversub.tools import trace

OBSERVE = [sys.executable, "-m", "oversub", "run", "--observe"]
BUDGETS = {"OVERSUB_DEVICE_BUDGET": "16M", "OVERSUB_HOST_BUDGET": "64M"}

PROGRAM = """
from support.cuda import Cuda, MiB
cuda = Cuda().start()
arrays = [cuda.alloc(4 * MiB) for _ in range(10)]
for array in arrays:
    cuda.launch("fill", array, MiB, 1, grid=256)
assert not any(cuda.mismatches(array, 4 * MiB, 1) for array in arrays)
on_host = bytearray(b"x") * (96 * MiB)
print(cuda.counter("cuMemCreate"), cuda.counter("device_bytes") // MiB)
print("liboversub_malloc" in open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("through", [[], ["--", "env", sys.executable]], ids=["run", "child"])
def test_no_budget_applies_and_the_exit_says_where_the_memory_went(run, through):
    observed = run([*OBSERVE, *through, "-c", PROGRAM], env=BUDGETS)
    assert observed.stdout == run(PROGRAM).stdout and observed.stdout.startswith("0 40\n")
    assert observed.stderr.count("nothing is done about host_budget or device_budget") == 1
    assert "40 MiB" in observed.stderr and "spilling" not in observed.stderr


def test_a_compiled_program_fails_where_it_would_and_is_explained(run, sweeps):
    fits = run([*OBSERVE, "--", *sweeps, 10, "destroy"])
    assert fits.stdout == "wrong: 0\n" and "40 MiB" in fits.stderr
    too_large = run([*OBSERVE, "--", *sweeps, 20], env={"SIM_DEVICE_MEMORY": "64M"}, check=False)
    assert too_large.returncode == 3 and "gave 2" in too_large.stderr


def test_with_a_trace_and_quiet_it_only_records(run, sweeps, tmp_path):
    assert run([*OBSERVE, "--quiet", "--trace", "job.trace", "--", *sweeps, 10]).stderr == ""
    assert trace.read(tmp_path / "job.trace").facts["setting.observe"] == "true"


def test_the_programs_own_calls_still_work_and_move_nothing(run):
    calls = (
        "import oversub; from support.paging import Arrays\n"
        "view = Arrays.view(arrays[0], 4 * MiB)\n"
        "oversub.evict(view); oversub.prefetch(view); oversub.keep(view)\n"
        "print(oversub.stats().moved.to_host)"
    )
    own_start = "import oversub; oversub.start(device_budget='16M')"
    lines = run([*OBSERVE, "-c", own_start + PROGRAM + calls]).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("0 40", "0")


def test_it_cannot_be_mixed_with_paging(bare_cuda):
    with pytest.raises(oversub.SettingError, match="so host_budget would have no effect"):
        oversub.start(observe=True, host_budget="1G")
    oversub.start()
    with pytest.raises(oversub.SettingError, match="observe cannot change"):
        oversub.start(observe=True)
