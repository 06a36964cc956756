"""A graph whose operands do not fit on the GPU runs in segments, and does what it would whole."""

import ctypes
import time

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB
from support.paging import Array, Arrays, Background, evicted, said, settle, start

both_drivers = pytest.mark.both_drivers


def chain(cuda, arrays, value=1):
    """A graph that adds to each array in turn, and its nodes."""
    graph, nodes = cuda.cuGraphCreate(OUT, 0), []
    for array in arrays:
        nodes.append(add_node(cuda, graph, nodes[-1:], "add", array.pointer, array.words, value))
    return graph, nodes


def add_node(cuda, graph, after, *launch):
    dependencies = (OUT * len(after))(*after)
    params = cuda.kernel_node(*launch)
    return cuda.cuGraphAddKernelNode_v2(OUT, graph, dependencies, len(after), params)


def add_to_each(arrays, stream):
    for array in arrays:
        array.launch("add", 1, stream=stream)


def launches_of(cuda, executable, stream=0):
    """Launches it, and says how many graphs the simulated driver was given in its place."""
    if not cuda.simulated:
        return cuda.cuGraphLaunch(executable, stream)
    before = cuda.counter("cuGraphLaunch")
    cuda.cuGraphLaunch(executable, stream)
    return cuda.counter("cuGraphLaunch") - before - 1


def check_each(arrays, added):
    for array in arrays:
        array.check(added=added)


def test_a_graph_over_more_than_the_gpu_holds_is_paged_between_its_segments(cuda):
    start(device="16M")
    arrays = evicted(cuda, 8)
    executable = cuda.instantiate(chain(cuda, arrays)[0])
    cuda.reset_counters()
    assert [launches_of(cuda, executable) for _ in range(3)] == [8] * 3
    cuda.synchronize()
    assert cuda.counter("bus_bytes") < arrays[0].size
    assert cuda.counter("cuGraphInstantiateWithFlags") == 8
    check_each(arrays, 3)
    assert settle().device.peak <= 16 * MiB


@both_drivers
@pytest.mark.parametrize("launch", ["cuGraphLaunch", "cuGraphLaunch_ptsz"])
def test_a_graph_may_exceed_gpu_and_host_memory_and_outlive_its_source(cuda, launch):
    start(device="16M", host_room=24 * MiB)
    arrays = [Array(cuda, seed=index) for index in range(24)]
    graph, _ = chain(cuda, arrays)
    executable = cuda.instantiate(graph)
    cuda.cuGraphDestroy(graph)
    for _ in range(2):
        getattr(cuda, launch)(executable, 0)
    cuda.cuGraphExecDestroy(executable)
    check_each(arrays, 2)


@pytest.mark.parametrize(("count", "clones"), [(2, 0), (12, 1)])
def test_a_graph_that_fits_is_launched_whole_whatever_else_is_allocated(cuda, count, clones):
    start(device="64M")
    arrays = evicted(cuda, 20)[:count]
    assert launches_of(cuda, cuda.instantiate(chain(cuda, arrays)[0])) == 0
    assert cuda.counter("cuGraphClone") == clones
    check_each(arrays, 1)


def test_nodes_that_bring_in_nothing_new_share_a_segment(cuda):
    start(device="16M")
    arrays = evicted(cuda, 6)
    graph, _ = chain(cuda, [array for array in arrays for _ in range(3)])
    assert launches_of(cuda, cuda.instantiate(graph)) == 6
    check_each(arrays, 3)


@pytest.mark.maps_host
def test_a_large_operand_that_one_node_hardly_touches_stays_on_the_host(cuda):
    start(device="64M")
    [large], arrays, stream = evicted(cuda, size=48 * MiB), evicted(cuda, 6), cuda.stream()
    small = cuda.alloc(MiB)

    def body():
        cuda.launch("add", small, 1, 0, grid=1 << 16, stream=stream)
        cuda.launch("add", large.pointer, 32, 0, grid=1, stream=stream)
        cuda.launch("add", small, 1, 0, grid=1 << 16, stream=stream)
        add_to_each(arrays, stream)

    cuda.cuGraphLaunch(cuda.instantiate(cuda.capture(stream, body)), stream)
    cuda.synchronize()
    assert settle().moved.to_device < large.size


@both_drivers
def test_nodes_run_in_the_order_of_their_edges_with_copies_and_memsets_among_them(cuda):
    start(device="32M", torture=True)
    (copied, cleared, *arrays), stream = evicted(cuda, 12), cuda.stream()

    def body():
        cuda.cuMemsetD8Async(cleared.pointer, 0, cleared.size, stream)
        for array in arrays:
            array.launch("fill", 7, stream=stream)
        cuda.cuMemcpyDtoDAsync_v2(copied.pointer, arrays[0].pointer, copied.size, stream)
        add_to_each([copied, *arrays], stream)

    executable = cuda.instantiate(cuda.capture(stream, body))
    for _ in range(2):
        assert launches_of(cuda, executable, stream) != 0
        for array in [copied, *arrays]:
            array.seed = 8
            array.check()
        assert not any(cuda.download(cleared.pointer, 64))


@both_drivers
@pytest.mark.parametrize(
    ("dependencies", "segments"),
    [
        ([[], [0], [0], [1], [2, 3], [4]], 4),  # A fork and its join.
        ([[], [0], [1], [2], [3], []], 0),  # One node is parallel to all others.
        ([[], [], [0, 1], [0, 1], [2, 3], [2, 3]], 3),  # No node is on every path.
        ([[], [], [0], [0, 1], [2, 3], [0, 4]], 3),  # The second and the third may overlap.
    ],
)
@pytest.mark.maps_host
def test_nodes_that_may_overlap_stay_in_one_segment(cuda, dependencies, segments):
    start(device="16M", torture=True)
    arrays, graph, nodes = evicted(cuda, 6), cuda.cuGraphCreate(OUT, 0), []
    for array, after in zip(arrays, dependencies, strict=True):
        before = [nodes[index] for index in after]
        nodes.append(add_node(cuda, graph, before, "add", array.pointer, array.words, 1))
    assert launches_of(cuda, cuda.instantiate(graph)) in (segments, None)
    check_each(arrays, 1)


@both_drivers
@pytest.mark.maps_host
def test_segments_follow_the_executable_and_not_its_source(cuda):
    start(device="16M", torture=True)
    other, *arrays = evicted(cuda, 7)
    graph, nodes = chain(cuda, arrays)
    executable = cuda.instantiate(graph)
    on_other = cuda.kernel_node("add", other.pointer, other.words, 5)
    cuda.cuGraphKernelNodeSetParams_v2(nodes[0], on_other)
    assert launches_of(cuda, executable) != 0
    check_each(arrays, 1)

    cuda.cuGraphExecKernelNodeSetParams_v2(executable, nodes[-1], on_other)
    assert launches_of(cuda, executable) != 0
    check_each(arrays[:-1], 1)
    other.check(added=5)

    cuda.cuGraphExecUpdate_v2(executable, chain(cuda, arrays, 10)[0], (OUT * 3)())
    assert launches_of(cuda, executable) != 0
    check_each(arrays, 10)

    cuda.cuGraphExecKernelNodeSetParams_v2(executable, nodes[-1], on_other)
    cuda.cuGraphLaunch(executable, 0)
    check_each(arrays[:-1], 10)
    arrays[-1].check()
    other.check(added=5)


@both_drivers
@pytest.mark.maps_host
def test_a_disabled_node_stays_so_through_an_update(cuda):
    start(device="16M")
    arrays = evicted(cuda, 6)
    graph, nodes = chain(cuda, arrays)
    executable = cuda.instantiate(graph)
    cuda.cuGraphLaunch(executable, 0)
    cuda.cuGraphNodeSetEnabled(executable, nodes[0], 0)
    cuda.cuGraphLaunch(executable, 0)
    cuda.cuGraphExecUpdate_v2(executable, chain(cuda, arrays, 10)[0], (OUT * 3)())
    cuda.cuGraphLaunch(executable, 0)
    cuda.cuGraphNodeSetEnabled(executable, nodes[0], 1)
    assert launches_of(cuda, executable) != 0
    arrays[0].check(added=11)
    check_each(arrays[1:], 22)


@both_drivers
@pytest.mark.parametrize("kind", ["memset", "host"])
@pytest.mark.maps_host
def test_a_change_to_another_kind_of_node_takes_effect(cuda, kind):
    start(device="16M")
    arrays, stream, word = evicted(cuda, 6), cuda.stream(), cuda.alloc(4)
    store = ctypes.CFUNCTYPE(None, ctypes.c_uint64)((seen := []).append)

    def body():
        add_to_each(arrays, stream)
        if kind == "memset":
            cuda.cuMemsetD32Async(word, 1, 1, stream)
        else:
            cuda.cuLaunchHostFunc(stream, store, 1)

    graph = cuda.capture(stream, body)
    [node] = (n for n in cuda.nodes(graph) if cuda.cuGraphNodeGetType(n, OUT) != abi.NODE_KERNEL)
    executable = cuda.instantiate(graph)
    assert launches_of(cuda, executable, stream) != 0
    if kind == "memset":
        params = cuda.cuGraphMemsetNodeGetParams(node, abi.MemsetNode)
        params.value = 2
        cuda.cuGraphExecMemsetNodeSetParams(executable, node, params, cuda.context)
    else:
        params = (OUT * 2)(ctypes.cast(store, ctypes.c_void_p).value, 2)
        cuda.cuGraphExecHostNodeSetParams(executable, node, params)
    cuda.cuGraphLaunch(executable, stream)
    check_each(arrays, 2)
    assert (cuda.download(word, 4)[0] if kind == "memset" else seen[-1]) == 2


@both_drivers
@pytest.mark.parametrize("whole", [None, "first", "second"])
@pytest.mark.maps_host
def test_launches_in_different_streams_do_not_overlap(cuda, whole):
    start(device="16M")
    arrays, mark, flag = evicted(cuda, 6), cuda.pinned(4), cuda.pinned(4)
    graph = cuda.cuGraphCreate(OUT, 0)
    nodes = [add_node(cuda, graph, [], "add", mark, 1, 1)]
    for array in arrays:
        nodes.append(add_node(cuda, graph, nodes[-1:], "add", array.pointer, array.words, 1))
    nodes.append(add_node(cuda, graph, nodes[-1:], "spin", flag, 20 * 10**9))
    executable, streams = cuda.instantiate(graph), [cuda.stream(), cuda.stream()]

    def launch(which, stream):
        cuda.cuGraphNodeSetEnabled(executable, nodes[1], int(whole != which))
        cuda.cuGraphLaunch(executable, stream)

    launch("first", streams[0])
    second = Background(cuda, lambda: launch("second", streams[1]))
    time.sleep(0.5)
    runs_begun = cuda.flag(mark)
    cuda.set_flag(flag)
    second.result()
    assert runs_begun == 1
    check_each(arrays[1:], 2)


@both_drivers
@pytest.mark.parametrize("way", ["built", "uploaded"])
def test_one_segment_may_make_a_table_for_a_later_one(cuda, way):
    start(device="16M", torture=True)
    (target, *arrays), stream = evicted(cuda, 7), cuda.stream()
    table, staged = cuda.alloc(8), cuda.pinned(8)
    OUT.from_address(staged).value = target.pointer

    def body():
        if way == "built":
            cuda.launch("set_entry", table, 0, target.pointer, stream=stream)
        else:
            cuda.cuMemcpyHtoDAsync_v2(table, staged, 8, stream)
        add_to_each(arrays, stream)
        through = "add_through_table", table, 1, target.words, 1
        cuda.launch(*through, stream=stream, grid=Arrays.GRID)

    executable = cuda.instantiate(cuda.capture(stream, body))
    for _ in range(2):
        assert launches_of(cuda, executable, stream) != 0
        check_each([target, *arrays], 1)


def test_one_segment_may_leave_a_pointer_in_a_variable_for_a_later_one(cuda):
    start(device="16M", torture=True)
    (target, *arrays), stream = evicted(cuda, 7), cuda.stream()

    def body():
        cuda.launch("remember", target.pointer, target.words, grid=1, block=1, stream=stream)
        add_to_each(arrays, stream)
        cuda.launch("add_to_remembered", stream=stream)

    executable = cuda.instantiate(cuda.capture(stream, body))
    cuda.launch("remember", arrays[0].pointer, 1, grid=1, block=1)
    cuda.synchronize()
    assert launches_of(cuda, executable, stream) > 1
    check_each([target, *arrays], 1)


@pytest.mark.maps_host
def test_graphs_stay_whole_once_a_kernel_could_launch_one(cuda):
    start(device="16M")
    arrays, device_launch = evicted(cuda, 6), 4
    executable = cuda.instantiate(chain(cuda, arrays)[0])
    cuda.cuGraphInstantiateWithFlags(OUT, chain(cuda, arrays[:1])[0], device_launch)
    assert launches_of(cuda, executable) == 0


@pytest.mark.parametrize("call", ["cuGraphClone", "cuGraphDestroyNode"])
@pytest.mark.maps_host
def test_a_graph_that_the_driver_will_not_cut_is_launched_whole(cuda, call):
    start(device="16M")
    arrays = evicted(cuda, 6)
    cuda.fail(call, Status.INVALID_VALUE)
    executable = cuda.instantiate(chain(cuda, arrays)[0])
    assert [launches_of(cuda, executable) for _ in range(2)] == [0, 0]
    check_each(arrays, 2)


def test_a_segment_that_fails_ends_the_programs_gpu_work(cuda):
    start(device="16M")
    executable = cuda.instantiate(chain(cuda, evicted(cuda, 6))[0])
    cuda.fail("cuGraphLaunch", Status.OUT_OF_MEMORY, nth=3)
    assert cuda.status.cuGraphLaunch(executable, 0) == Status.OUT_OF_MEMORY
    assert cuda.status.cuCtxSynchronize() == Status.OUT_OF_MEMORY
    assert "in segments" in said()


def test_segments_end_with_their_graph_or_their_context(cuda):
    start(device="16M")
    graph, _ = chain(cuda, evicted(cuda, 6))
    first, second = cuda.instantiate(graph), cuda.instantiate(graph)
    assert launches_of(cuda, first) == launches_of(cuda, second) == 6
    cuda.cuGraphExecDestroy(first)
    assert cuda.counter("cuGraphExecDestroy") == 1 + 6
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert cuda.counter("cuGraphExecDestroy") == 1 + 6 + 6


@both_drivers
def test_segments_take_xlas_updates_without_being_cut_again(cuda):
    """It gives kernels and captured child graphs the addresses of each step's new arrays."""
    start(device="16M", torture=True)
    pointers = [cuda.cuMemAllocAsync(OUT, 4 * MiB, 0) for _ in range(12)]
    sets = [[Array(cuda, pointer=pointer) for pointer in pointers[first::2]] for first in range(2)]
    stream = cuda.stream()
    cuda.synchronize()

    def clear_end_and_add(array):
        def body():
            cuda.cuMemsetD32Async(array.pointer + array.size - 4, 7, 1, stream)
            cuda.launch("add", array.pointer, array.words - 1, 1, stream=stream)

        return cuda.capture(stream, body)

    graph, kernels = chain(cuda, sets[0][:3])
    children = []
    for array in sets[0][3:]:
        after = OUT((children or kernels)[-1])
        children.append(
            cuda.cuGraphAddChildGraphNode(OUT, graph, after, 1, clear_end_and_add(array))
        )
    executable = cuda.instantiate(graph)
    for arrays in sets * 2:
        for node, array in zip(kernels, arrays[:3], strict=True):
            params = cuda.kernel_node("add", array.pointer, array.words, 1)
            cuda.cuGraphExecKernelNodeSetParams_v2(executable, node, params)
        for node, array in zip(children, arrays[3:], strict=True):
            cuda.cuGraphExecChildGraphNodeSetParams(executable, node, clear_end_and_add(array))
        before = settle().moved.to_device
        cuda.cuGraphLaunch(executable, stream)
        assert settle().moved.to_device - before >= 5 * arrays[0].size
    cuda.synchronize()
    for arrays in sets:
        for array in arrays[3:]:
            assert cuda.download(array.pointer + array.size - 4, 4) == b"\7\0\0\0"
            array.words -= 1
        check_each(arrays, 2)
    assert not cuda.simulated or cuda.counter("cuGraphInstantiateWithFlags") == 1 + 6


def test_a_graph_is_cut_by_the_addresses_that_it_is_launched_with(cuda):
    start(device="16M")
    placeholder, *arrays = evicted(cuda, 9)
    graph, nodes = chain(cuda, [Array(cuda, 6 * MiB)] + [placeholder] * 7)
    executable = cuda.instantiate(graph)
    for node, array in zip(nodes, arrays, strict=True):
        params = cuda.kernel_node("add", array.pointer, array.words, 1)
        cuda.cuGraphExecKernelNodeSetParams_v2(executable, node, params)
    assert launches_of(cuda, executable) == 8
    check_each(arrays, 1)
