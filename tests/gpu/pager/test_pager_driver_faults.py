"""A driver call may fail at any point. The program gets right bytes, or an error with its cause."""

import pytest
from support.abi import Status
from support.cuda import CudaError, MiB
from support.paging import Array, Arrays, said, settle, start, wait_until

from oversub._native import gpu

# What the pager calls while it works, and the program below does not.
WHILE_PAGING = [
    "cuEventCreate",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuMemAddressReserve",
    "cuMemCreate",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuMemcpyDtoDAsync_v2",
]
AT_START = {
    "cuMemAddressReserve": 1,
    "cuMemGetAllocationGranularity": 2,
    "cuMemGetInfo_v2": 1,
    "cuMemHostAlloc": 1,
    "cuMemcpyHtoDAsync_v2": 1,
    "cuModuleLoadData": 1,
    "cuEventCreate": 5,
    "cuStreamCreateWithPriority": 3,
}


def use_every_path(cuda, resident):
    """Allocates, pages in and out, destroys a busy stream, uses a per-thread one, and frees."""
    stream = cuda.stream(blocking=True)
    fresh = Array(cuda, 2 * MiB, stream=stream)
    cuda.cuStreamDestroy_v2(stream)
    for array in resident:
        array.add(via="cuLaunchKernel_ptsz")
    cuda.synchronize()
    gpu.evict(fresh.pointer, fresh.size)
    fresh.check()
    fresh.free()


@pytest.mark.parametrize("function", WHILE_PAGING)
def test_a_single_failure_at_any_point_is_survived(cuda, function):
    start(device="16M", stall_timeout=24)
    ballast = Array(cuda, 8 * MiB)
    gpu.keep(ballast.pointer, ballast.size)  # So that little data is enough to page.
    resident = [Array(cuda, 2 * MiB, seed) for seed in range(3)]
    cuda.synchronize()
    for nth in range(1, 9):
        status = Status.OUT_OF_MEMORY if nth % 2 else Status.UNKNOWN
        cuda.fail(function, status, nth)
        use_every_path(cuda, resident)
        settle()
    cuda.fail(function, Status.UNKNOWN, times=0)
    for array in [ballast, *resident]:
        array.check()
        array.free()
    wait_until(lambda: settle().allocated == 0)
    assert "cancelled" not in said()


def test_failures_on_the_way_to_the_file_and_back_are_survived(cuda):
    start(device="16M", host_room=32 * MiB)
    arrays = [Array(cuda, seed=seed) for seed in range(15)]
    for nth in (1, 2):
        for array, function in zip(arrays, WHILE_PAGING * 2, strict=False):
            cuda.fail(function, Status.UNKNOWN, nth)
            array.add()
    for array in arrays:
        array.check()
    assert settle().moved.from_spill > 0


@pytest.mark.parametrize("function", WHILE_PAGING)
def test_a_lasting_failure_ends_in_an_error_that_names_it(cuda, function):
    start(device="16M", stall_timeout=1.5)
    arrays = [Array(cuda, 2 * MiB)]
    cuda.fail(function, Status.UNKNOWN, times=-1)
    try:
        arrays += [Array(cuda, 14 * MiB, seed) for seed in range(2)]
        for array in arrays:
            array.check()
    except CudaError:
        [cancellation] = [line for line in said().splitlines() if "cancelled" in line]
        assert "failed with CUDA_ERROR_UNKNOWN" in cancellation
        assert cuda.status.cuCtxSynchronize() != Status.SUCCESS
    assert cuda.counter("faults") == 0


@pytest.mark.parametrize(("function", "nth"), AT_START.items())
def test_a_failure_at_the_start_is_said_and_the_next_allocation_tries_again(cuda, function, nth):
    start(device="16M", quiet=True)
    cuda.kernel("fill")
    cuda.fail(function, Status.UNKNOWN, nth)
    first = Array(cuda)
    assert settle().allocated > 0 or "left to the driver" in said()
    Arrays(cuda, count=5, size=4 * MiB).check_all()
    first.check()
    assert settle().moved.to_host > 0


@pytest.mark.parametrize("nth", [1, 2, 3])
@pytest.mark.environment(SIM_DRIVER_VERSION=13000, OVERSUB_HIDE=None)
def test_a_failure_to_read_a_kernels_layout_hides_no_operand(cuda, nth):
    start(device="16M", torture=True)
    source, target = Array(cuda, seed=1), Array(cuda, seed=2)
    cuda.synchronize()
    for array in (source, target):
        gpu.evict(array.pointer, array.size)
    cuda.fail("cuFuncGetParamInfo", Status.UNKNOWN, nth)
    cuda.launch("add_shared", target.pointer, source.pointer, source.words, 0)
    target.seed = source.seed
    target.check()


@pytest.mark.parametrize("function", ["cuGraphGetNodes", "cuGraphKernelNodeGetParams_v2"])
def test_a_graph_that_cannot_be_read_still_gets_its_operands(cuda, function):
    start(device="16M", torture=True)
    array, stream = Array(cuda), cuda.stream()
    graph = cuda.capture(stream, lambda: array.launch("add", 1, stream=stream))
    cuda.fail(function, Status.UNKNOWN, times=-1)
    executable = cuda.instantiate(graph)
    gpu.evict(array.pointer, array.size)
    cuda.cuGraphLaunch(executable, stream)
    array.check(added=1)


def test_a_launch_that_the_driver_refuses_leaves_nothing_pinned(cuda):
    start(device="16M")
    array = Array(cuda)
    with pytest.raises(CudaError):
        array.launch("add", 1, block=4096)
    gpu.evict(array.pointer, array.size)
    assert settle().moved.to_host == array.size
    array.check()
