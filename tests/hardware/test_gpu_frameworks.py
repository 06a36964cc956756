"""Other frameworks' programs, unchanged: each prints under a small budget what it does plain."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

PROGRAMS = Path(__file__).with_name("frameworks")
SCARCE = ("--device-budget", "640M", "--host-budget", "12G", "--memory", "paged")
# Timing would choose other kernels in each run, with other rounding.
SAME_KERNELS = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}


def case(needs, program, *marks, **variables):
    name = "-".join([program, *variables.values()])
    return pytest.param(needs, program, variables, id=name, marks=marks)


def numbers(stdout):
    lines = [line for line in stdout.splitlines() if re.fullmatch(r"[-\d.e ]+", line)]
    return [float(word) for line in lines for word in line.split()]


@pytest.mark.parametrize(
    ("needs", "program", "variables"),
    [
        case("flax", "flax_model", DONATE="donated"),
        case("flax", "flax_model"),
        case("jax", "jax_large_array", pytest.mark.maps_host),
        case("rmm", "rmm_arrays", RESOURCE="CudaMemoryResource"),
        case("rmm", "rmm_arrays", RESOURCE="CudaAsyncMemoryResource"),
        case("numba_cuda", "numba_kernels"),
        case("bitsandbytes", "quantized_training"),
        case("torch", "sharded_training", TOOL="fsdp"),
        case("deepspeed", "sharded_training", TOOL="2"),
        case("deepspeed", "sharded_training", TOOL="3"),
        case("torch", "profiled"),
    ],
)
def test_a_program_gives_its_plain_results(start_program, run_program, needs, program, variables):
    if not find_spec(needs):
        pytest.skip(f"needs {needs}")
    source, variables = (PROGRAMS / f"{program}.py").read_text(), variables | SAME_KERNELS
    plain = start_program(source, variables=variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    stdout, stderr = run_program(source, *SCARCE, variables=variables)
    expected, errors = plain.communicate(timeout=75)
    assert plain.returncode == 0 and all(numbers(expected)) and numbers(expected), errors
    assert numbers(stdout) == pytest.approx(numbers(expected), rel=1e-5)
    assert "spilling GPU data to host memory" in stderr and "cannot be paged" not in stderr, stderr
    # The driver's small allocations are counted once they are made.
    peak = re.search(r"peak use: GPU (\d+) MiB ", stderr)
    assert peak and int(peak[1]) <= 640 + 4, stderr


JAX_WITH_AN_ARENA = """
import jax.numpy as jnp
import oversub

arrays = [jnp.ones(2**24).block_until_ready() for _ in range(4)]
print(oversub.stats())
assert 256 << 20 <= oversub.stats().device.used <= 640 << 20
arrays += [jnp.ones(2**24).block_until_ready() for _ in range(12)]
"""


def test_the_arena_that_a_user_gives_jax_is_kept_charged_and_named(start_program):
    if not find_spec("jax"):
        pytest.skip("needs jax")
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}
    process = start_program(JAX_WITH_AN_ARENA, *SCARCE, variables=variables)
    stdout, stderr = process.communicate(timeout=75)
    assert "JAX, not paged" in stdout, stdout + stderr
    assert "XLA_PYTHON_CLIENT_ALLOCATOR is set" in stderr and "RESOURCE_EXHAUSTED" in stderr
    assert "the device budget is 640 MiB, and JAX maps GPU memory itself" in stderr
