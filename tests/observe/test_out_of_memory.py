"""Each error names the limit, the holders, a request that works, and the cure."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support import fake_cupy
from support.abi import Status
from support.attribution import (
    FakeTorch,
    here,
    load_nvml,
    new_segment,
    treat_the_helpers_as_a_library,
    would_fit,
)
from support.cuda import OUT, MiB
from support.paging import Array, said, start

import oversub
from oversub._native import gpu

HUGE = 1 << 50


def refusal(cuda, size):
    assert cuda.status.cuMemAlloc_v2(OUT, size) == Status.OUT_OF_MEMORY
    return gpu.take_refusal()


def check_the_largest_request(cuda, message, tiled):
    largest = would_fit(message)
    refusal(cuda, largest + 12 * MiB)
    pointer = cuda.alloc(largest)
    if not tiled:  # Otherwise it may be more than one operation can use.
        Array(cuda, largest, pointer=pointer).check()


@pytest.mark.parametrize(
    ("settings", "limit", "cure"),
    [
        (
            {"spill_budget": "40M"},
            "--spill-budget",
            "Raise --spill-budget, raise --host-budget",
        ),
        ({"spill_budget": 0}, "--spill-budget", "Raise --spill-budget"),
        ({"placement": "static"}, "--host-budget", "Raise --host-budget, or raise --device-budget"),
    ],
    ids=["spill", "no spill", "static"],
)
@pytest.mark.parametrize("tiled", [False, True])
def test_a_budget(cuda, settings, limit, cure, tiled):
    treat_the_helpers_as_a_library()
    start(device="16M", host_room=48 * MiB, chunk_size="2M", **settings)
    gpu.allow_oversized(tiled)
    held, line = Array(cuda, 20 * MiB), here()
    message = refusal(cuda, 200 * MiB)
    assert "The limits are --device-budget" in message and limit in message
    assert cure in message or "one array must fit" in message
    assert f"\n      20 MiB  allocations by the program (1), at {line}" in message
    check_the_largest_request(cuda, message, tiled)
    held.check()


def test_the_disk(cuda):
    start(device="16M", host_room=32 * MiB, chunk_size="2M")
    gpu.allow_oversized(True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024 * MiB, -1))
    message = refusal(cuda, 1200 * MiB)
    assert "File too large" in message and "Give a --spill-dir with more space" in message
    assert "--spill-budget" not in message
    refusal(cuda, would_fit(message) + 32 * MiB)
    cuda.alloc(would_fit(message))


def test_the_address_space(cuda):
    start(device="16M", host_room=32 * MiB)
    gpu.allow_oversized(True)
    # The first two are the trial of the host tier. Each later try asks for half.
    cuda.fail("cuMemAddressReserve", Status.OUT_OF_MEMORY, nth=3, times=14)
    message = refusal(cuda, 300 * MiB)
    assert "no GPU addresses are left" in message and "ulimit -v" in message
    assert would_fit(message) == 254 * MiB
    cuda.alloc(254 * MiB)


@pytest.mark.environment(SIM_DEVICE_MEMORY="256M")
def test_another_process(cuda, nvml):
    load_nvml(nvml, other_size=900 * MiB)
    start(device=None, host_room=32 * MiB, spill_budget=0)
    message = refusal(cuda, 400 * MiB)
    assert "the GPU's free memory (other processes hold 900 MiB (process 77 has 900" in message
    assert "end the other processes on the GPU" in message and "--device-budget" not in message


def test_the_machine_is_not_cured_by_a_budget(cuda):
    start(device="16M")
    message = refusal(cuda, HUGE)
    assert "--host-budget" not in message
    assert "Raise the cgroup's memory limit" in message or "End other programs" in message


def test_pinned_memory(cuda):
    treat_the_helpers_as_a_library()
    start(device="16M", host_room=64 * MiB)
    cuda.pinned(20 * MiB)
    assert cuda.status.cuMemHostAlloc(OUT, 200 * MiB, 0) == Status.OUT_OF_MEMORY
    message = gpu.take_refusal()
    assert "that --host-budget allows" in message and "Raise --host-budget" in message
    assert f"20 MiB  buffers pinned by the program (1), at {here(-4)}" in message
    assert would_fit(message) > 40 * MiB
    cuda.pinned(would_fit(message))


def test_the_programs_own_managed_memory(cuda):
    treat_the_helpers_as_a_library()
    start(device="16M", host_room=64 * MiB)
    cuda.cuMemAllocManaged(OUT, 20 * MiB, 1)
    assert cuda.status.cuMemAllocManaged(OUT, 200 * MiB, 1) == Status.OUT_OF_MEMORY
    message = gpu.take_refusal()
    assert f"20 MiB  managed allocations by the program (1), at {here(-3)}" in message
    assert would_fit(message) > 30 * MiB
    cuda.cuMemAllocManaged(OUT, would_fit(message), 1)


def test_caches_and_fragments_are_blamed(cuda, torch_library):
    torch = FakeTorch(torch_library)
    start(device="16M", host_room=64 * MiB, spill_budget=0)
    split, whole = new_segment(torch, 20 * MiB), new_segment(torch, 30 * MiB)
    torch.pool.report(split, 2 * MiB)
    torch.pool.report(whole, 30 * MiB), torch.pool.report(whole, -30 * MiB)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        new_segment(torch, 50 * MiB)
    assert "Pools cache 30 MiB" in str(caught.value)
    assert "Fragmentation holds 18 MiB" in str(caught.value)
    assert "cannot allocate" not in said()


@pytest.mark.environment(SIM_DEVICE_MEMORY="128M")
def test_the_drivers_own_refusal_is_explained_while_observing(cuda, nvml):
    cupy = fake_cupy.install(cuda)
    treat_the_helpers_as_a_library()
    load_nvml(nvml, other_size=500 * MiB)
    oversub.start(observe=True)
    allocate = cupy.cuda.get_allocator()
    _held, line = allocate(60 * MiB), here()
    with pytest.raises(fake_cupy.OutOfMemoryError) as caught:
        allocate(100 * MiB)
    message = str(caught.value)
    assert "GPU 0 has 68 MiB free of 128 MiB, and other processes hold 500 MiB" in message
    assert "Run without --observe" in message and f"60 MiB  CuPy arrays (1), at {line}" in message
    allocate(would_fit(message))
    assert said() == ""


def test_a_failure_that_was_overcome_explains_no_later_error(cuda):
    start(device="16M")
    assert cuda.status.cuMemAlloc_v2(OUT, HUGE) == Status.OUT_OF_MEMORY
    cuda.alloc(4 * MiB)
    assert gpu.take_refusal() == ""


def test_a_caller_without_an_adapter_is_told_on_stderr_but_not_at_every_try(cuda):
    start(device="16M")
    for _ in range(5):
        refusal(cuda, HUGE)
    assert said().count("oversub: cannot allocate") == 1


@pytest.fixture(scope="module")
def program(tmp_path_factory, sim_folder):
    target = tmp_path_factory.mktemp("program") / "solver"
    source = Path(__file__).parent / "native/program.cpp"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-O0", source, sim_folder / "libcuda.so", "-o", target], check=True)
    return target


@pytest.mark.parametrize("flags", [["--observe"], ["--device-budget", "64M"]], ids=str)
def test_a_compiled_programs_holders_are_its_functions(run, program, flags):
    told = run([sys.executable, "-m", "oversub", "run", *flags, "--", program]).stderr
    assert "oversub: cannot allocate 1.00 PiB" in told
    assert "16 MiB  allocations by the program (2), at solver::make_grid in solver+0x" in told


HOST_PROGRAM = """
import numpy
kept = numpy.ones(40 << 20, "u1")
try:
    numpy.ones(400 << 20, "u1")
except MemoryError:
    from support.attribution import would_fit
    numpy.ones(would_fit(open("/proc/self/fd/2").read()), "u1")
"""


def test_host_memory(run, tmp_path):
    (tmp_path / "job.py").write_text(HOST_PROGRAM)
    budgets = ["--host-budget", "256M", "--spill-budget", "0"]
    told = run([sys.executable, "-m", "oversub", "run", *budgets, "job.py"]).stderr
    assert "that --host-budget allows" in told and "40 MiB  host arrays (1), at job.py:3" in told
    assert would_fit(told) > 100 * MiB
