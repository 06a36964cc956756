"""The driver's stream-ordered pools and its mappings, as the libraries that use them do."""

import ctypes

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB
from support.paging import Array, Arrays, said, settle, start, wait_until

import oversub
from oversub._native import gpu

SIZE = 4 * MiB
RELEASE_THRESHOLD = 4
both_drivers = pytest.mark.both_drivers


def create_pool(cuda, **wanted):
    return cuda.cuMemPoolCreate(OUT, abi.PoolProps(type=1, location=abi.DEVICE, **wanted))


def pool_of_tensorflow(cuda):
    """And of XLA, with `cuda_malloc_async`."""
    pool = cuda.cuDeviceGetDefaultMemPool(OUT, 0)
    cuda.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, OUT(cuda.cuMemGetInfo_v2(OUT, OUT)[0]))
    return pool


def pool_of_rmm(cuda, stream):
    """Its CudaAsyncMemoryResource, under cuDF and cuML. Older releases prime the pool."""
    pool = create_pool(cuda)
    cuda.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, OUT(2**64 - 1))
    cuda.cuMemFreeAsync(cuda.cuMemAllocFromPoolAsync(OUT, 12 * MiB, pool, stream), stream)
    return pool


@both_drivers
@pytest.mark.parametrize("library", ["tensorflow", "rmm"])
def test_a_loop_that_makes_its_arrays_anew_is_paged_at_steady_addresses(cuda, library):
    start(device="16M", host_room=32 * MiB)
    stream = cuda.stream()
    pool = pool_of_rmm(cuda, stream) if library == "rmm" else pool_of_tensorflow(cuda)

    def new(seed):
        pointer = cuda.cuMemAllocFromPoolAsync(OUT, SIZE, pool, stream)
        return Array(cuda, seed=seed, stream=stream, pointer=pointer)

    arrays, addresses = [new(seed) for seed in range(10)], []
    for _ in range(4):
        results = [new(0) for _ in arrays]
        for result, array in zip(results, arrays, strict=True):
            cuda.cuMemcpyDtoDAsync_v2(result.pointer, array.pointer, SIZE, stream)
            result.seed = array.seed
            result.add(stream=stream)
        for array in reversed(arrays):
            cuda.cuMemFreeAsync(array.pointer, stream)
        arrays = results
        addresses.append([array.pointer for array in arrays])
    for array in arrays:
        array.check()
    assert addresses[1] == addresses[3]
    assert settle().device.peak <= 16 * MiB and settle().moved.from_spill > 0


def freed_in(cuda, stream, size=SIZE):
    pointer = cuda.cuMemAllocAsync(OUT, size, stream)
    cuda.cuMemFreeAsync(pointer, stream)
    return pointer


@both_drivers
def test_another_stream_does_not_get_memory_that_is_still_in_use(cuda):
    start(device="64M")
    first, second = cuda.stream(), cuda.stream()
    Array(cuda).check()
    with cuda.blocked(first):
        pointer = freed_in(cuda, first)
        assert cuda.cuMemAllocAsync(OUT, SIZE, second) != pointer
        assert cuda.cuMemAllocAsync(OUT, SIZE - 5, first) == pointer
    assert cuda.cuMemGetAddressRange_v2(OUT, OUT, pointer) == (pointer, SIZE - 5)


def test_freeing_twice_is_an_error(cuda):
    start(device="64M")
    pointer = freed_in(cuda, 0)
    assert cuda.status.cuMemFreeAsync(pointer, 0) == Status.INVALID_VALUE
    assert cuda.status.cuMemFree_v2(pointer) == Status.INVALID_VALUE


@pytest.mark.parametrize("asks", [False, True])
def test_the_cache_is_given_back_on_request_or_when_idle(cuda, asks):
    start(device="64M")
    pool = cuda.cuDeviceGetDefaultMemPool(OUT, 0)
    freed_in(cuda, 0, 8 * SIZE)
    [cache] = (part for part in oversub.stats().breakdown[0].parts if part.name == "pool caches")
    assert cache.size == 8 * SIZE
    if asks:
        cuda.cuMemPoolTrimTo(pool, 0)

    def is_given_back():
        if asks:
            cuda.cuMemsetD8Async(0, 0, 0, 0)  # It is never idle, then.
        return settle().allocated == 0

    wait_until(is_given_back)
    wait_until(lambda: cuda.counter("device_bytes") < SIZE)


def test_the_cache_never_makes_data_that_fits_overflow(cuda):
    start(device="64M")
    kept = Array(cuda, 24 * MiB)
    for mib in [20, 30, 24, 36, 10, 32]:
        array = Array(cuda, mib * MiB, pointer=cuda.cuMemAllocAsync(OUT, mib * MiB, 0))
        array.check()
        cuda.cuMemFreeAsync(array.pointer, 0)
    kept.check()
    assert settle().moved.to_host == 0


def test_a_large_array_that_was_kept_in_place_is_not_cached(cuda):
    start(device="64M", hide="host_mapping")
    other = Array(cuda, 56 * MiB)
    kept = Array(cuda, 40 * MiB, pointer=cuda.cuMemAllocAsync(OUT, 40 * MiB, 0))
    gpu.keep(kept.pointer, kept.size)
    cuda.cuMemFreeAsync(kept.pointer, 0)
    other.check()


def test_the_cache_is_no_reason_to_refuse(cuda):
    start(device="16M", host_room=32 * MiB, spill_budget=0)
    pointers = []
    while not cuda.status.cuMemAllocAsync(pointer := OUT(), SIZE, 0):
        pointers.append(pointer.value)
    for pointer in pointers[::2]:
        cuda.cuMemFreeAsync(pointer, 0)
    for _ in pointers[2::2]:
        Array(cuda).check()


def map_memory(cuda, size):
    """As ggml grows its scratch pool: only the mapping keeps the memory."""
    address, handle = cuda.reserve(size), cuda.create(size)
    cuda.map(address, size, handle)
    cuda.cuMemRelease(handle)
    return address


@both_drivers
def test_paged_data_makes_way_for_mapped_memory_and_comes_back(cuda):
    start(device="64M")
    arrays = Arrays(cuda, count=14, size=SIZE)
    own = Array(cuda, 40 * MiB, pointer=map_memory(cuda, 40 * MiB))
    arrays.check_all()
    own.check()
    assert settle().device.peak <= 64 * MiB and settle().moved.to_host >= 32 * MiB
    assert said().count("the program maps GPU memory itself (cuMemCreate)") == 1
    if cuda.simulated:
        assert cuda.counter("device_peak") <= 64 * MiB
    cuda.cuMemUnmap(own.pointer, own.size)
    arrays.check_all()
    before = settle().moved
    arrays.check_all()
    assert settle().moved == before


def create_from(library, size):
    """The status. The library's frame is on the stack."""
    handle, wanted = OUT(), abi.AllocationProp(type=1, location=abi.DEVICE)
    return ctypes.CDLL(library).create(ctypes.byref(handle), OUT(size), ctypes.byref(wanted))


@pytest.fixture
def library_named(stand_in, sim_folder):
    return lambda file: stand_in("allocating_library", file, sim_folder / "libcuda.so")


def shrink_arena_until_it_fits(library, name, cuda):
    start(device="64M")
    size = 512 * MiB
    while create_from(library, size) == Status.OUT_OF_MEMORY:
        size //= 2
    assert size == 32 * MiB == cuda.counter("device_bytes") // MiB * MiB
    assert f"the device budget is 64 MiB, and {name} maps GPU memory itself" in said()
    parts = {part.name: part.size for part in oversub.stats().breakdown[0].parts}
    assert parts[f"{name}, not paged"] == size <= oversub.stats().device.used
    assert cuda.status.cuMemAlloc_v2(OUT, 2**40) == Status.OUT_OF_MEMORY
    assert f"allocations by {name}" in gpu.take_refusal()


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("xla_cuda_plugin.so", "JAX"),
        ("libtensorflow_framework.so.2", "TensorFlow"),
        ("libggml-cuda.so", "ggml"),
    ],
)
def test_mapped_memory_keeps_the_budget_and_bears_its_librarys_name(run, library_named, file, name):
    run(shrink_arena_until_it_fits, library_named(file), name)


def create_past_the_budget(library, device, cuda):
    start(device=device)
    return create_from(library, 1000 * MiB)


@pytest.mark.parametrize(("file", "device"), [("libnccl.so.2", "64M"), ("libother.so", None)])
def test_nccl_and_an_automatic_budget_leave_the_answer_to_the_driver(
    run, library_named, file, device
):
    assert run(create_past_the_budget, library_named(file), device).value == Status.SUCCESS


@both_drivers
@pytest.mark.parametrize("wanted", [{"handle_types": 1}, {"max_size": 1024 * MiB}])
def test_a_pool_that_only_the_driver_can_serve_is_charged(cuda, wanted):
    start(device="64M")
    pool = create_pool(cuda, **wanted)
    pointer = cuda.cuMemAllocFromPoolAsync(OUT, 48 * MiB, pool, 0)
    assert settle().allocated == 0 and settle().device.used >= 48 * MiB
    assert cuda.status.cuMemAllocFromPoolAsync(OUT, 48 * MiB, pool, 0) == Status.OUT_OF_MEMORY
    assert "exportable or has a limit of its own" in gpu.take_refusal()
    cuda.cuMemFreeAsync(pointer, 0)
    assert settle().device.used < SIZE


def test_a_failed_allocation_is_refunded(cuda):
    start(device="64M")
    Array(cuda).free()
    cuda.fail("cuMemCreate", Status.INVALID_VALUE)
    wanted = abi.AllocationProp(type=1, location=abi.DEVICE)
    assert cuda.status.cuMemCreate(OUT, 48 * MiB, wanted, 0) == Status.INVALID_VALUE
    assert settle().device.used < SIZE


@pytest.mark.gpu
def test_cuda_arrays_are_charged_and_named(cuda):
    start(device="64M")
    floats = (OUT * 3)(4096, 2560, 1 << 32 | 0x20)  # 40 MiB
    array = cuda.cuArrayCreate_v2(OUT, floats)
    parts = {part.name: part.size for part in oversub.stats().breakdown[0].parts}
    assert parts["the program, not paged"] == 40 * MiB <= settle().device.used
    assert cuda.status.cuArrayCreate_v2(OUT, floats) == Status.OUT_OF_MEMORY
    assert "makes CUDA arrays" in gpu.take_refusal()
    cuda.cuArrayDestroy(array)
    assert settle().device.used < SIZE


@pytest.mark.gpu
def test_what_a_graph_allocates_is_charged(cuda):
    start(device="256M")
    stream = cuda.stream()
    graph = cuda.capture(stream, lambda: freed_in(cuda, stream, 64 * MiB))
    cuda.cuGraphLaunch(cuda.instantiate(graph), stream)
    wait_until(lambda: settle().device.used >= 64 * MiB)
