"""Drivers and CUPTIs that are newer or older than the headers."""

import ctypes

import pytest
from support.abi import CAPTURE_GLOBAL
from support.cuda import OUT
from support.paging import Array, evicted, said, settle, start

import oversub
from oversub.runtime import gpu_setup


def test_a_copy_with_attributes_names_its_operands(cuda):
    start(device="16M", torture=True)
    source, target = evicted(cuda, 2)
    cuda.cuMemcpyWithAttributesAsync(target.pointer, source.pointer, source.size, None, 0)
    target.seed = source.seed
    target.check()
    assert "does not know" not in said()


def test_a_recapture_is_a_capture(cuda):
    start(device="16M", torture=True)
    [array], stream = evicted(cuda), cuda.stream()
    graph = cuda.capture(stream, lambda: array.launch("add", 1, stream=stream))
    cuda.cuStreamBeginRecaptureToGraph(stream, CAPTURE_GLOBAL, graph, None, None)
    array.launch("add", 2, stream=stream)
    graph = cuda.cuStreamEndCapture(stream, OUT)
    assert settle().moved.to_device == 0
    cuda.cuGraphLaunch(cuda.instantiate(graph), stream)
    array.check(added=2)


def test_a_call_that_is_not_known_gets_its_memory_and_is_named_once(cuda):
    start(device="16M", torture=True)
    source, *targets = evicted(cuda, 3)
    for target in targets:
        copy = (OUT * 3)(target.pointer, source.pointer, source.size)
        cuda.cuMemcpyOfALaterRelease(copy, cuda.stream())
        oversub.evict(source)
        oversub.evict(target)
        target.seed = source.seed
        target.check()
    assert said().count("cuMemcpyOfALaterRelease") == 1
    for array in (source, *targets):
        oversub.evict(array)
    assert settle().device.used < source.size


@pytest.mark.parametrize(
    ("driver_version", "package"), [(12080, "nvidia-cuda-cupti-cu12)"), (13000, "cuda-cupti)")]
)
def test_the_cupti_that_is_advised_suits_the_driver(run, driver_version, package):
    assert package in run(start_without_cupti, env={"SIM_DRIVER_VERSION": driver_version}).stderr


def start_without_cupti(cuda):
    gpu_setup.find_cupti = lambda _: ""
    start(device="16M")
    Array(cuda).check()


@pytest.mark.environment(SIM_DRIVER_VERSION=12080, SIM_CUPTI_VERSION=130001)
def test_a_cupti_that_is_newer_than_the_driver_is_named_and_not_used(cuda):
    start(device="16M")
    Array(cuda).check()
    assert "CUPTI 13.0 does not work with the driver of CUDA 12.8" in said()
    assert "cannot be paged" in said()


@pytest.fixture
def runtime(stand_in):
    return str(stand_in("cuda_runtime", "libcudart.so.13", "-Wl,-soname,libcudart.so.13"))


@pytest.mark.environment(SIM_DRIVER_VERSION=13000, SIM_CUPTI_VERSION=26)
@pytest.mark.parametrize("program_is_newer", [False, True])
def test_a_cupti_that_is_older_than_the_driver_is_named(cuda, runtime, program_is_newer):
    if program_is_newer:
        ctypes.CDLL(runtime)
    start(device="16M")
    Array(cuda).check()
    assert said().count("CUPTI 12 cannot report") == 1
    assert ("placed statically" in said()) == program_is_newer


@pytest.mark.environment(SIM_DRIVER_VERSION=13000, SIM_CUPTI_VERSION=130001)
def test_a_cupti_of_the_programs_own_release_is_used_without_a_word(cuda, runtime):
    ctypes.CDLL(runtime)
    start(device="16M")
    Array(cuda).check()
    assert "CUPTI" not in said()
