"""One process on several GPUs. oversub starts before CUDA does, so it sees all peer access."""

import functools
import threading
from ctypes import c_int

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB, pattern
from support.paging import Array, Arrays, Background, evicted, said, settle, start, wait_until

import oversub
from oversub._native import gpu

pytestmark = pytest.mark.environment(SIM_DEVICE_COUNT=3)


def two_gpus(cuda, device="16M", **settings):
    """Both contexts, with the first current."""
    start(device=device, **settings)
    second = cuda.start(1).context
    return cuda.start(0).context, second


def on(cuda, context, make, *arguments, **keywords):
    """What `make(cuda, ...)` gives, once its work is done. Leaves `context` current."""
    cuda.cuCtxSetCurrent(context)
    made = make(cuda, *arguments, **keywords)
    cuda.synchronize()
    return made


def check(cuda, context, array, added=0):
    cuda.cuCtxSetCurrent(context)
    array.check(added)


def test_each_gpu_pages_within_its_own_budget_and_an_unused_one_gets_no_context(bare_cuda):
    cuda, contexts = bare_cuda, two_gpus(bare_cuda)
    sets = [on(cuda, context, Arrays, count=8, size=4 * MiB) for context in contexts]
    for step in (Arrays.update_all, Arrays.check_all):
        for context, arrays in zip(contexts, sets, strict=True):
            cuda.cuCtxSetCurrent(context)
            step(arrays)
            free, total = cuda.cuMemGetInfo_v2(OUT, OUT)
            assert 8 * MiB <= total - free <= 16 * MiB
    stats = settle()
    assert (stats.allocated, stats.device.limit) == (64 * MiB, 32 * MiB)
    assert cuda.cuDevicePrimaryCtxGetState(2, OUT, OUT)[1] == 0
    assert "only the first" not in said()


def test_gpus_whose_data_fits_record_no_events(bare_cuda):
    cuda, contexts = bare_cuda, two_gpus(bare_cuda)
    arrays = [on(cuda, context, Array) for context in contexts]
    cuda.reset_counters()
    for context, array in zip(contexts * 3, arrays * 3, strict=True):
        cuda.cuCtxSetCurrent(context)
        array.add()
        array.check()
    assert cuda.counter("event_records") == 0


def test_an_array_is_its_own_gpus_whichever_is_current(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda)
    on(cuda, first, Array)
    array = on(cuda, second, Array, 6 * MiB)
    cuda.cuCtxSetCurrent(first)
    oversub.evict(array)
    assert settle().moved.to_host == array.size
    oversub.prefetch(array)
    wait_until(lambda: settle().moved.to_device == array.size)
    assert cuda.cuPointerGetAttribute(c_int, abi.POINTER_ORDINAL, array.pointer) == 1
    assert cuda.cuMemGetAddressRange_v2(OUT, OUT, array.pointer + 8) == (array.pointer, array.size)
    assert gpu.allocation_of(array.pointer + 8) == (array.pointer, array.size)
    assert gpu.footprint([(array.pointer, array.size)]) == array.size
    assert gpu.device_limit() == 16 * MiB
    array.free()
    assert settle().allocated == 4 * MiB


def test_a_stream_ordered_allocation_is_on_its_streams_gpu(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda)
    stream = on(cuda, second, type(cuda).stream)
    on(cuda, first, Array)
    pointer = cuda.cuMemAllocAsync(OUT, 4 * MiB, stream)
    assert cuda.cuCtxGetCurrent(OUT) == first
    on(cuda, second, Array, pointer=pointer).check()
    cuda.cuCtxSetCurrent(first)
    cuda.cuMemFreeAsync(pointer, stream)
    wait_until(lambda: settle().allocated == 4 * MiB)


@pytest.mark.parametrize("when", ["before", "after", "by_pool"])
def test_a_kernel_uses_a_peers_array_wherever_it_is(bare_cuda, when):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda, torture=True)
    if when == "before":
        cuda.cuCtxEnablePeerAccess(second, 0)
    kept, moved = (on(cuda, second, Array, seed=seed) for seed in (1, 2))
    oversub.keep(kept)
    oversub.evict(moved)
    local = on(cuda, first, Array)
    if when == "after":
        cuda.cuCtxEnablePeerAccess(second, 0)
    if when == "by_pool":
        pool = cuda.cuDeviceGetDefaultMemPool(OUT, 1)
        cuda.cuMemPoolSetAccess(pool, abi.AccessDesc(abi.DEVICE, 0, 3), 1)
    for array in (kept, moved, local):
        array.add()
    local.check()
    for array in (kept, moved):
        check(cuda, second, array)
    settle()


@pytest.mark.parametrize("access", ["never", "disabled"])
def test_without_peer_access_a_kernel_faults_as_on_the_drivers_memory(bare_cuda, access):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda)
    array = on(cuda, second, Array)
    on(cuda, first, Array)
    if access == "disabled":
        cuda.cuCtxEnablePeerAccess(second, 0)
        cuda.cuCtxDisablePeerAccess(second)
    array.add()
    assert cuda.status.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS


def test_peer_access_that_was_enabled_before_oversub_started_is_kept(cuda):
    first, second = cuda.context, cuda.start(1).context
    cuda.cuCtxEnablePeerAccess(first, 0)
    start(device="16M")
    array = on(cuda, first, Array)
    cuda.cuCtxSetCurrent(second)
    array.add()
    array.check()


def test_an_array_stays_put_while_a_peers_kernel_uses_it(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda)
    cuda.cuCtxEnablePeerAccess(second, 0)
    others = on(cuda, second, Arrays, count=8, size=4 * MiB)
    array = on(cuda, second, Array)
    on(cuda, first, Array)
    flags = cuda.pinned(8)
    cuda.launch("hold", array.pointer, flags, grid=256)
    wait_until(lambda: cuda.flag(flags + 4))
    cuda.cuCtxSetCurrent(second)
    others.update_all()
    others.check_all()
    cuda.set_flag(flags)
    cuda.cuCtxSetCurrent(first)
    cuda.synchronize()  # It would fault if the array had been unmapped meanwhile.
    check(cuda, second, array)


def test_a_table_and_a_graph_on_one_gpu_name_arrays_of_another(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda, torture=True)
    cuda.cuCtxEnablePeerAccess(second, 0)
    listed, graphed = on(cuda, second, evicted, 2)
    on(cuda, first, Array)
    table, stream = cuda.alloc(8), cuda.stream()
    graph = cuda.instantiate(cuda.capture(stream, lambda: graphed.add(stream=stream)))
    cuda.upload(table, bytes(OUT(listed.pointer)))
    cuda.launch("add_through_table", table, 1, listed.words, 1)
    oversub.evict(graphed)
    cuda.cuGraphLaunch(graph, stream)
    cuda.synchronize()
    check(cuda, second, listed, added=1)
    check(cuda, second, graphed)


COPIES = {
    "peer": lambda cuda, to, there, source, here, size: cuda.cuMemcpyPeer(
        to, there, source, here, size
    ),
    "peer_async": lambda cuda, to, there, source, here, size: cuda.cuMemcpyPeerAsync(
        to, there, source, here, size, 0
    ),
    "plain": lambda cuda, to, _, source, __, size: cuda.cuMemcpyDtoD_v2(to, source, size),
    "unified": lambda cuda, to, _, source, __, size: cuda.cuMemcpyAsync(to, source, size, 0),
}


@pytest.mark.environment(SIM_DEVICE_COUNT=2, SIM_PEER_ACCESS=0)
@pytest.mark.parametrize("form", COPIES)
@pytest.mark.maps_host
def test_copies_between_gpus_need_no_peer_access(bare_cuda, form):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda)
    # The driver's own memory, paged memory, and more than either GPU holds.
    for source_size, size in [(MiB, 4 * MiB), (4 * MiB, 4 * MiB), (24 * MiB, 24 * MiB)]:
        target = on(cuda, second, Array, size, seed=1)
        source = on(cuda, first, Array, source_size, seed=2)
        COPIES[form](cuda, target.pointer, second, source.pointer, first, source_size)
        cuda.synchronize()
        cuda.cuCtxSetCurrent(second)
        assert cuda.mismatches(target.pointer, source_size, seed=2) == 0
    assert cuda.counter("bus_bytes") <= 3 * 24 * MiB
    settle()


def test_one_gpu_fills_reads_and_captures_a_copy_of_anothers_array(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda, torture=True)
    [array] = on(cuda, second, evicted)
    source = on(cuda, first, Array, seed=7)
    cuda.cuMemsetD8_v2(array.pointer, 9, 8)
    assert cuda.download(array.pointer, 12) == b"\x09" * 8 + pattern(1, array.seed, first=2)
    stream = cuda.stream()
    copy = cuda.capture(
        stream, lambda: cuda.cuMemcpyAsync(array.pointer, source.pointer, array.size, stream)
    )
    cuda.cuGraphLaunch(cuda.instantiate(copy), stream)
    cuda.synchronize()
    array.seed = source.seed
    check(cuda, second, array)


def test_threads_that_use_each_others_gpus_do_not_deadlock(bare_cuda):
    cuda, contexts = bare_cuda, two_gpus(bare_cuda, stall_timeout=20)
    arrays = [[on(cuda, each, Array, 8 * MiB) for _ in range(3)] for each in contexts]

    def exchange(here):
        cuda.cuCtxEnablePeerAccess(contexts[1 - here], 0)
        for _ in range(6):
            # One kernel that names an array on each GPU, for which each has to make room.
            to, source = arrays[here][here], arrays[1 - here][2]
            cuda.launch("add_shared", to.pointer, source.pointer, to.words, 5 + here, grid=256)
        cuda.synchronize()
        to.seed = source.seed + 5 + here

    threads = [Background(cuda, lambda i=index: exchange(i), contexts[index]) for index in (0, 1)]
    for thread in threads:
        thread.result()
    for context, its_own in zip(contexts, arrays, strict=True):
        for array in its_own:
            check(cuda, context, array)


@pytest.mark.maps_host
def test_a_gpu_gets_host_memory_from_anothers_cold_data(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda, host_room=48 * MiB)
    cold = on(cuda, first, Arrays, count=15, size=4 * MiB)
    cuda.cuCtxSetCurrent(second)
    cuda.alloc(1)
    # This must be in memory whole, which takes nearly all of the host tier.
    large = on(cuda, second, Array, gpu.operand_capacity() - 8 * MiB)
    large.check()
    stats = settle()
    assert stats.moved.to_spill > 0
    assert cuda.counter("host_peak") <= 64 * MiB
    cuda.cuCtxSetCurrent(first)
    cold.check_all()
    check(cuda, second, large)


def test_a_loop_on_one_gpu_stops_using_the_disk_once_the_other_is_idle(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda, host_room=48 * MiB)
    on(cuda, first, Arrays, count=14, size=4 * MiB)
    arrays = on(cuda, second, Arrays, count=10, size=4 * MiB)

    def a_pass_reads_nothing_from_disk():
        before = settle().moved.from_spill
        arrays.update_all()
        cuda.synchronize()
        return settle().moved.from_spill == before

    wait_until(a_pass_reads_nothing_from_disk)
    arrays.check_all()


@pytest.mark.parametrize("spill", [0, 24 * MiB])
def test_two_gpus_are_not_promised_the_same_host_memory_or_disk(bare_cuda, spill):
    cuda, contexts = bare_cuda, two_gpus(bare_cuda, host_room=24 * MiB, spill_budget=spill)
    made = []
    for context in contexts:
        cuda.cuCtxSetCurrent(context)
        cuda.alloc(1)
        cuda.kernel("fill")
    for context in contexts:
        cuda.cuCtxSetCurrent(context)
        pointer = OUT()
        while cuda.status.cuMemAlloc_v2(pointer, 4 * MiB) == Status.SUCCESS:
            made.append((context, pointer.value))
    assert "--host-budget" in gpu.take_refusal()
    assert 32 * MiB + spill <= len(made) * 4 * MiB <= (32 + 40) * MiB + spill
    cuda.free(made.pop(0)[1])  # The process may grow a little meanwhile.
    arrays = [on(cuda, context, Array, pointer=at, seed=at % 997) for context, at in made]
    for (context, _), array in zip(made, arrays, strict=True):
        cuda.cuCtxSetCurrent(context)
        array.check()
    settle()


def test_one_gpu_can_be_reset_while_the_other_goes_on(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda, host_room=24 * MiB)
    arrays = on(cuda, second, Arrays, count=16, size=4 * MiB)
    on(cuda, first, Arrays, count=16, size=4 * MiB)
    cuda.cuCtxEnablePeerAccess(second, 0)
    cuda.add(arrays.pointers[0], arrays.size, 0)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert settle().allocated == 64 * MiB
    cuda.cuCtxSetCurrent(second)
    arrays.check_all()
    on(cuda, cuda.start(0).context, Arrays, count=8, size=4 * MiB).check_all()


def test_two_threads_can_reset_their_gpus_at_once(bare_cuda):
    cuda, (first, second) = bare_cuda, two_gpus(bare_cuda)
    array = on(cuda, second, Array)
    on(cuda, first, Array)
    cuda.cuCtxEnablePeerAccess(second, 0)
    stream = cuda.stream()
    with cuda.blocked(stream):
        # The other GPU's pager follows this stream, and so has a part in resetting its GPU.
        cuda.cuMemsetD8Async(array.pointer, 0, 4, stream)
        waits = cuda.counter("cuEventSynchronize")
        resets = [Background(cuda, lambda: cuda.cuDevicePrimaryCtxReset_v2(0))]
        wait_until(lambda: cuda.counter("cuEventSynchronize") > waits)
        resets.append(Background(cuda, lambda: cuda.cuDevicePrimaryCtxReset_v2(1), second))
        resets[1].join(0.5)
        assert resets[1].is_alive()  # That pager must outlive the wait.
    for reset in resets:
        reset.result()
    assert settle().allocated == cuda.counter("device_bytes") == 0


def name_until(cuda, pointers, done):
    """Calls that are given these addresses, and touch nothing there."""
    while not done.is_set():
        for pointer in pointers:
            cuda.launch("add", pointer, 0, 1, grid=256)
            cuda.status.cuPointerGetAttribute(OUT, abi.POINTER_MEMORY_TYPE, pointer)
            gpu.allocation_size(pointer)
            gpu.prefetch(pointer, MiB)
    cuda.synchronize()


@pytest.mark.parametrize("has_own_memory", [False, True])
def test_a_gpu_may_be_reset_while_threads_on_another_name_its_arrays(bare_cuda, has_own_memory):
    cuda, (_, second) = bare_cuda, two_gpus(bare_cuda)
    cuda.cuCtxSetCurrent(second)
    cuda.kernel("add")
    own = Array(cuda) if has_own_memory else None
    for _ in range(6):
        arrays, done = on(cuda, cuda.start(0).context, Arrays, 6, 4 * MiB), threading.Event()
        launched = cuda.counter("cuLaunchKernel")
        work = functools.partial(name_until, cuda, arrays.pointers, done)
        threads = [Background(cuda, work, second) for _ in range(3)]
        wait_until(lambda launched=launched: cuda.counter("cuLaunchKernel") > launched + 10)
        cuda.cuDevicePrimaryCtxReset_v2(0)
        done.set()
        for thread in threads:
            thread.result()
    check(cuda, second, own or on(cuda, second, Array))
    assert "cancelled" not in said()
