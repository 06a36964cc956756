"""Runs stress.cpp: on the installed library, or with SIM_SANITIZE on a sanitized build of it."""

import os

import pytest
from support import simulator

FIRST_SEED = int(os.environ.get("STRESS_SEED", "1"))
STEPS = int(os.environ.get("STRESS_STEPS", "40"))

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("seed", "mode"),
    [
        *enumerate(["tight", "torture", "roomy", "two-gpus"], FIRST_SEED),
        pytest.param(FIRST_SEED + 4, "racing", marks=pytest.mark.maps_host),
    ],
)
def test_bytes_and_invariants_hold_under_random_use(run, native_programs, seed, mode):
    command = [
        native_programs / "stress",
        simulator.ROOT / "tests/sim/kernels.ptx",
        seed,
        STEPS,
        mode,
    ]
    variables = {"SIM_SEED": seed, "SIM_DEVICE_COUNT": 2}
    output = run(command, env=variables, timeout=600).stdout
    assert "to the file" in output
    if len(os.sched_getaffinity(0)) > 1:  # A call must run while the planner does.
        assert "overtook 0 moves" not in output
