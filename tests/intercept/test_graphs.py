"""Captures only collect operands, and each launch of a graph pages in those that it has then."""

import ctypes
import struct

import pytest
from support import abi
from support.cuda import OUT, MiB
from support.paging import Array, Arrays, Background, evicted, settle, start

import oversub
from oversub._native import gpu

pytestmark = pytest.mark.both_drivers


def adding_graph(cuda, array):
    graph = cuda.cuGraphCreate(OUT, 0)
    params = cuda.kernel_node("add", array.pointer, array.words, 1)
    return graph, cuda.cuGraphAddKernelNode_v2(OUT, graph, None, 0, params)


def test_a_captured_launch_pages_nothing_in_and_each_replay_does(cuda):
    start(device="16M", torture=True)
    [array], stream = evicted(cuda), cuda.stream()
    graph = cuda.capture(stream, lambda: array.launch("add", 1, stream=stream))
    executable = cuda.instantiate(graph)
    assert settle().moved.to_device == 0
    for _ in range(2):
        cuda.cuGraphLaunch(executable, stream)
        array.check(added=1)
        oversub.evict(array)


def test_a_captured_copy_or_memset_holds_its_memory_in_place(cuda):
    start(device="32M", torture=True)
    (added, copied, cleared), stream = evicted(cuda, 3), cuda.stream()

    def body():
        added.launch("add", 1, stream=stream)
        cuda.cuMemcpyDtoDAsync_v2(copied.pointer, added.pointer, added.size, stream)
        cuda.cuMemsetD8Async(cleared.pointer, 0, cleared.size, stream)

    executable = cuda.instantiate(cuda.capture(stream, body))
    before = settle().moved
    for _ in range(2):
        oversub.evict(copied)
        cuda.cuGraphLaunch(executable, stream)
        added.check(added=1)
        copied.seed = added.seed
        copied.check()
        assert not any(cuda.download(cleared.pointer + cleared.size - 64, 64))
    assert settle().moved.to_host == before.to_host


@pytest.mark.both_drivers
@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_captured_memset_leaves_stream_ordered_memory_free_to_move(cuda, width):
    start(device="32M", torture=True)
    array = Array(cuda, pointer=cuda.cuMemAllocAsync(OUT, 4 * MiB, 0))
    stream, value = cuda.stream(), b"\x91\xa2\xb3\xc4"[:width]
    runs = [(0, 1), (5, 3), (19, 1029), (2048, 4096), (7001, 500_001)]  # In elements.

    def body():
        memset = getattr(cuda, f"cuMemsetD{8 * width}Async")
        for first, count in runs:
            memset(array.pointer + first * width, int.from_bytes(value, "little"), count, stream)

    expected = bytearray(cuda.download(array.pointer, array.size))
    for first, count in runs:
        expected[first * width : (first + count) * width] = value * count
    executable = cuda.instantiate(cuda.capture(stream, body))
    for _ in range(2):
        array.fill(array.seed)
        oversub.evict(array)
        assert settle().device.used < array.size
        cuda.cuGraphLaunch(executable, stream)
        cuda.synchronize()
        assert cuda.download(array.pointer, array.size) == expected


def test_a_child_graphs_operands_are_found(cuda):
    start(device="16M", torture=True)
    [array], parent = evicted(cuda), cuda.cuGraphCreate(OUT, 0)
    cuda.cuGraphAddChildGraphNode(OUT, parent, None, 0, adding_graph(cuda, array)[0])
    cuda.cuGraphLaunch(cuda.instantiate(parent), 0)
    array.check(added=1)


def test_updates_are_scanned_again(cuda):
    start(device="16M", torture=True)
    first, second, third = evicted(cuda, 3)
    graph, node = adding_graph(cuda, first)
    executable = cuda.instantiate(graph)
    cuda.cuGraphExecUpdate_v2(executable, adding_graph(cuda, second)[0], (OUT * 3)())
    cuda.cuGraphLaunch(executable, 0)
    params = cuda.kernel_node("add", third.pointer, third.words, 2)
    cuda.cuGraphExecKernelNodeSetParams_v2(executable, node, params)
    cuda.cuGraphLaunch(executable, 0)
    first.check()
    second.check(added=1)
    third.check(added=2)


def test_a_graph_may_upload_one_table_after_another_to_the_same_place(cuda):
    start(device="32M", torture=True)
    arrays, stream, table = evicted(cuda, 3), cuda.stream(), cuda.alloc(8)
    cuda.upload(table, struct.pack("Q", arrays[0].pointer))
    staged = [cuda.pinned(8) for _ in arrays]

    def body():
        for array, entry in zip(arrays, staged, strict=True):
            if array is not arrays[0]:
                OUT.from_address(entry).value = array.pointer
                cuda.cuMemcpyHtoDAsync_v2(table, entry, 8, stream)
            cuda.launch("add_through_table", table, 1, array.words, 1, stream=stream, grid=256)

    cuda.cuGraphLaunch(cuda.instantiate(cuda.capture(stream, body)), stream)
    for array in arrays:
        array.check(added=1)


def test_a_captured_write_leaves_a_table_as_it_is_until_the_replay(cuda):
    start(device="16M", torture=True)
    [array], stream, table, zero = evicted(cuda), cuda.stream(), cuda.alloc(8), cuda.pinned(8)
    cuda.upload(table, struct.pack("Q", array.pointer))
    cuda.capture(stream, lambda: cuda.cuMemsetD8Async(table, 0, 8, stream))
    cuda.capture(stream, lambda: cuda.cuMemcpyHtoDAsync_v2(table, zero, 8, stream))
    cuda.launch("add_through_table", table, 1, array.words, 1, grid=256)
    array.check(added=1)


@pytest.mark.parametrize("mode", [abi.CAPTURE_GLOBAL, abi.CAPTURE_RELAXED])
def test_paging_goes_on_beside_a_capture_and_stays_out_of_its_graph(cuda, mode):
    start(device="16M")
    captured, beside = cuda.stream(), cuda.stream()
    arrays = [Array(cuda, stream=captured) for _ in range(8)]
    cuda.synchronize()
    arrays[0].add(stream=captured)  # Unfinished, perhaps, as the capture begins.

    def update_the_rest():
        for array in arrays[1:]:
            array.add(stream=beside)

    def body():
        arrays[0].launch("add", 5, stream=captured)
        update_the_rest()
        Background(cuda, update_the_rest).result()

    graph = cuda.capture(captured, body, mode)
    assert len(cuda.nodes(graph)) == 1
    cuda.cuGraphLaunch(cuda.instantiate(graph), captured)
    arrays[0].seed += 5
    for array in arrays:
        array.check()


def test_a_pool_cannot_declare_a_graphs_memory_dead(cuda):
    start(device="16M")
    array, stream, result = Array(cuda), cuda.stream(), cuda.pinned(8)
    in_use = gpu.BlockInUse(array.pointer, array.size)
    graph = cuda.capture(stream, lambda: array.launch("check", array.seed, result, stream=stream))
    del in_use
    Arrays(cuda, count=8, size=4 * MiB).update_all()
    oversub.evict(array)
    cuda.cuGraphLaunch(cuda.instantiate(graph), stream)
    cuda.synchronize()
    assert ctypes.c_uint64.from_address(result).value == 0


@pytest.mark.both_drivers
def test_the_body_of_a_conditional_node_may_be_built_node_by_node(cuda):
    start(device="32M", torture=True)
    (direct, listed), table = evicted(cuda, 2), cuda.alloc(8)
    cuda.upload(table, struct.pack("Q", listed.pointer))
    graph = cuda.cuGraphCreate(OUT, 0)
    always = cuda.cuGraphConditionalHandleCreate(OUT, graph, cuda.context, 1, 1)
    conditional, one_if_body = 13, 1 << 32
    params = (OUT * 32)(conditional, 0, always, one_if_body, 0, cuda.context)
    cuda.cuGraphAddNode_v2(OUT, graph, None, None, 0, params)
    body = OUT.from_address(params[4]).value
    for node in (
        cuda.kernel_node("add", direct.pointer, direct.words, 1),
        cuda.kernel_node("add_through_table", table, 1, listed.words, 1),
    ):
        cuda.cuGraphAddKernelNode_v2(OUT, body, None, 0, node)
    cuda.cuGraphLaunch(cuda.instantiate(graph), 0)
    direct.check(added=1)
    listed.check(added=1)
