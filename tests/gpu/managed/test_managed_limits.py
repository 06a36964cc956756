"""Old drivers, GPUs that cannot oversubscribe and a missing hook: each works, and says so."""

import sys

import pytest
from support.cuda import MiB
from support.managed import on_device, start_managed
from support.paging import Array, Arrays, said

import oversub
from oversub._native import gpu, host

SIZE = 4 * MiB
pytestmark = pytest.mark.environment(SIM_DEVICE_MEMORY="64M")

PROGRAM = """
from support.cuda import Cuda, MiB
from support.paging import Array
cuda = Cuda().start()
Array(cuda).check()
print(cuda.counter("managed_peak") // MiB)
"""


def oversub_run(run, *flags, **variables):
    command = [sys.executable, "-m", "oversub", "run", *flags, "-c", PROGRAM]
    return run(command, env={"OVERSUB_MEMORY": None} | variables)


@pytest.mark.parametrize("flags", [("--memory", "managed"), ("--profile", "managed")])
def test_it_is_chosen_by_flag_or_profile_and_says_nothing(run, flags):
    outcome = oversub_run(run, *flags)
    assert (outcome.stdout, outcome.stderr) == ("4\n", "")


BEFORE_CUDA_12 = {"SIM_DRIVER_VERSION": 11080}


def test_auto_says_what_an_old_driver_loses_and_which_brings_it_back(run):
    outcome = oversub_run(run, **BEFORE_CUDA_12)
    line = outcome.stderr.splitlines()[0]
    assert outcome.stdout == "4\n"
    assert "managed memory is used" in line and "never go to disk" in line and "driver 535" in line


def steered(cuda, form):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    arrays = Arrays(cuda, count=12, size=SIZE)
    arrays.check_all()
    assert cuda.counter("managed_faults") == 0 < cuda.counter(form)
    oversub.evict(Arrays.view(arrays.pointers[-1], SIZE))
    assert on_device(cuda, arrays.pointers[-1], SIZE) == 0
    assert cuda.status.cuMemAlloc_v2(bytes(8), 64 * MiB) == 2
    assert "--memory paged" in gpu.take_refusal()
    assert cuda.counter("cuMemCreate") == 0


@pytest.mark.parametrize(
    ("version", "form"),
    [
        (12000, "cuMemPrefetchAsync"),
        (12020, "cuMemPrefetchAsync_v2"),
        (12040, "cuMemPrefetchAsync_v2"),
    ],
)
def test_every_driver_of_cuda_12_is_steered(run, version, form):
    run(steered, keywords={"form": form}, env={"SIM_DRIVER_VERSION": version})


@pytest.mark.environment(SIM_DRIVER_VERSION=12020)
def test_static_placement_stops_a_loop_from_thrashing(cuda):
    start_managed(cuda, device=None, placement="static")
    arrays = Arrays(cuda, count=20, size=SIZE)
    cuda.synchronize()
    cuda.reset_counters()
    arrays.check_all()
    assert cuda.counter("bus_bytes") == 24 * MiB
    assert cuda.counter("migrated_to_device") == cuda.counter("migrated_to_host") == 0


@pytest.mark.parametrize(
    ("memory", "variables", "allocated", "words"),
    [
        ("managed", {"SIM_CONCURRENT_MANAGED": 0}, 4, "cannot exceed this GPU's memory"),
        ("auto", {"SIM_CONCURRENT_MANAGED": 0, "SIM_DRIVER_VERSION": 11080}, 0, "WSL2"),
        ("managed", {"SIM_MANAGED": 0}, 0, "paged memory is used instead"),
        ("managed", {"SIM_MANAGED": 0, "OVERSUB_OVERFLOW": "refuse"}, 0, "left to the driver"),
    ],
)
def test_a_gpu_that_cannot_oversubscribe_gets_a_line(run, memory, variables, allocated, words):
    outcome = oversub_run(run, "--memory", memory, "--quiet", **variables)
    [line] = outcome.stderr.splitlines()
    assert words in line
    assert int(outcome.stdout) == allocated


@pytest.mark.environment(SIM_CUPTI_TAKEN=1)
def test_without_the_hook_the_adapters_allocate_it_and_the_budget_holds(cuda):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    assert gpu.needs_adapters()
    pointers = list(iter(lambda: gpu.allocate_unhooked(4 * SIZE), 0))
    assert 48 * MiB <= cuda.counter("managed_peak") == host.usage().host.charged <= 80 * MiB
    for pointer in pointers:
        Array(cuda, 4 * SIZE, pointer=pointer).check()
        assert gpu.free_unhooked(pointer)
    assert cuda.counter("managed_bytes") == host.usage().host.charged == 0
    assert not gpu.free_unhooked(cuda.alloc(SIZE))
    assert said().count("a profiler holds CUPTI") == 1
