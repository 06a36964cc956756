"""Runs stress.cpp: on the installed library, or with SIM_SANITIZE on a sanitized build of it."""

import os
from pathlib import Path

import pytest
from support import simulator

from oversub import _native

SANITIZE = os.environ.get("SIM_SANITIZE", "")
FIRST_SEED = int(os.environ.get("STRESS_SEED", "1"))
STEPS = int(os.environ.get("STRESS_STEPS", "40"))

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="session")
def stress():
    installed = "" if SANITIZE else Path(_native.__file__).with_name("liboversub.so")
    settings = (f"-DSIM_FOLDER={simulator.build(SANITIZE)}", f"-DCORE_LIBRARY={installed}")
    return simulator.build(SANITIZE, project="native", extra=settings) / "stress"


@pytest.mark.parametrize(
    ("seed", "mode"), list(enumerate(["tight", "torture", "roomy"], FIRST_SEED))
)
def test_bytes_and_invariants_hold_under_random_use(run, stress, seed, mode):
    command = [stress, simulator.ROOT / "tests/sim/kernels.ptx", seed, STEPS, mode]
    assert "to the file" in run(command, env={"SIM_SEED": seed}, timeout=600).stdout
