"""On a real GPU: a program built by nvcc, and children of a Python program."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

RUN = [sys.executable, "-m", "oversub", "run"]
RIGHT = "wrong: 0, sample: 9\n"


def build(name, folder):
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        pytest.skip("needs nvcc")
    source = Path(__file__).with_name("native") / f"{name}.cu"
    flags = ["-arch=native", "-cudart=static", "-lcuda"]
    subprocess.run([nvcc, *flags, source, "-o", folder / name], check=True)
    return folder / name


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("sweeps", tmp_path_factory.mktemp("nvcc"))


@pytest.mark.maps_host
def test_an_arena_may_exceed_the_gpu_beside_memory_that_the_program_maps(run, tmp_path):
    budgets = ["--device-budget", "256M", "--host-budget", "2G"]
    outcome = run([*RUN, *budgets, "--", build("arena", tmp_path)])
    assert outcome.stdout == "wrong: 0\n", outcome.stderr
    assert int(re.search(r"peak use: GPU (\d+) MiB of 256 MiB", outcome.stderr)[1]) <= 256


def test_a_compiled_programs_data_exceeds_both_budgets(run, program):
    outcome = run([*RUN, "--device-budget", "256M", "--host-budget", "1G", "--", program, 32])
    assert outcome.stdout == RIGHT, outcome.stderr
    peaks = re.search(r"peak use: GPU (\d+) MiB of 256 MiB, host .*, spill file ", outcome.stderr)
    assert peaks and int(peaks[1]) <= 256 and "to disk" in outcome.stderr, outcome.stderr


def test_a_compiled_program_is_observed(run, program):
    outcome = run([*RUN, "--observe", "--", program, 5])
    print(outcome.stderr)
    assert outcome.stdout == RIGHT and "320 MiB" in outcome.stderr


def test_forked_and_spawned_children_page(run, tmp_path):
    (tmp_path / "parent.py").write_text(
        "import multiprocessing, os\n"
        "import cupy as cp\n"
        "def work():\n"
        "    arrays = [cp.full(16 << 20, i, dtype=cp.float32) for i in range(12)]\n"
        "    assert [float(array.max()) for array in arrays] == list(range(12))\n"
        "    import oversub\n"
        "    stats = oversub.stats()\n"
        "    assert stats.moved.to_host and stats.device.peak <= 256 << 20, stats\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn'):\n"
        "        child = multiprocessing.get_context(method).Process(target=work)\n"
        "        child.start()\n"
        "        child.join()\n"
        "        print(child.exitcode)\n"
    )
    outcome = run([*RUN, "--device-budget", "256M", "--host-budget", "4G", "parent.py"])
    print(outcome.stderr)
    assert outcome.stdout == "0\n0\n"
    assert outcome.stderr.count("peak use") == outcome.stderr.count("2 processes") == 1
