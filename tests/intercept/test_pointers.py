"""Finding a call's operands, however their addresses travel. Under torture, a miss is a fault."""

import ctypes
import struct
import time

import pytest
from support import abi
from support.abi import Status
from support.cuda import BLOCK, OUT, OUT_INT, MiB, arguments, pattern, pointers_to, ptx
from support.paging import Array, Arrays, evicted, said, settle, start, wait_until

import oversub

GRID = Arrays.GRID
WORDS = MiB  # Of an array of the usual size.


def table_of(*pointers):
    return struct.pack(f"{len(pointers)}Q", *pointers)


def add_through(cuda, table, entries, stream=0):
    cuda.launch("add_through_table", table, entries, WORDS, 1, grid=GRID, stream=stream)


@pytest.mark.both_drivers
def test_queries_say_device_memory_and_page_nothing_in(cuda):
    start(device="16M", torture=True)
    [array] = evicted(cuda, size=4 * MiB + 12)
    inside = array.pointer + 3 * MiB
    expected = {
        abi.POINTER_MEMORY_TYPE: abi.MEMORY_DEVICE,
        abi.POINTER_DEVICE_POINTER: inside,
        abi.POINTER_IS_MANAGED: 0,
        abi.POINTER_ORDINAL: 0,
    }
    assert {each: cuda.cuPointerGetAttribute(OUT, each, inside) for each in expected} == expected
    answers = [OUT() for _ in expected]
    cuda.cuPointerGetAttributes(4, (OUT_INT * 4)(*expected), pointers_to(answers), inside)
    assert [answer.value for answer in answers] == list(expected.values())
    assert cuda.cuMemGetAddressRange_v2(OUT, OUT, inside) == (array.pointer, array.size)
    assert settle().moved.to_device == 0
    array.free()
    status = cuda.status.cuPointerGetAttribute(OUT, abi.POINTER_MEMORY_TYPE, inside)
    assert status == Status.INVALID_VALUE


def test_any_address_in_or_just_past_an_allocation_names_all_of_it(cuda):
    start(device="16M", torture=True)
    array, neighbour = evicted(cuda, 2)
    for offset in (0, array.size - 4, array.size):
        before = settle().moved.to_device
        cuda.launch("add", array.pointer + offset, 0, 1, grid=GRID)
        assert settle().moved.to_device - before == array.size
        oversub.evict(array)
    neighbour.check()


@pytest.mark.both_drivers
def test_a_stale_pointer_is_harmless(cuda):
    start(device="16M", torture=True)
    stale, live = evicted(cuda, 2)
    table = cuda.alloc(8)
    cuda.upload(table, table_of(stale.pointer))
    stale.free()
    cuda.launch("add", stale.pointer, 0, 1)
    add_through(cuda, table, entries=0)
    live.check()


@pytest.mark.parametrize("way", ["struct", "packed", "configured", "library"])
def test_arguments_are_found_in_every_kind_of_launch(cuda, way):
    start(device="16M", torture=True)
    source, target = evicted(cuda, 2)
    operands = abi.AddOperands(5, target.pointer, source.pointer, WORDS)
    kernel = cuda.kernel("add_struct")
    if way == "library":
        library = cuda.cuLibraryLoadData(OUT, ptx(), None, None, 0, None, None, 0)
        kernel = cuda.cuLibraryGetKernel(OUT, library, b"add_struct")
    if way == "packed":
        size = OUT(ctypes.sizeof(operands))
        extra = (OUT * 5)(1, ctypes.addressof(operands), 2, ctypes.addressof(size), 0)
        cuda.cuLaunchKernel(kernel, GRID, 1, 1, BLOCK, 1, 1, 0, 0, None, extra)
    elif way == "configured":
        config = abi.LaunchConfig(GRID, 1, 1, BLOCK, 1, 1)
        cuda.cuLaunchKernelEx(config, kernel, arguments(operands), None)
    else:
        cuda.launch(kernel, operands, grid=GRID)
    target.seed = source.seed + 5
    target.check()


def test_a_copy_names_only_its_range(cuda):
    start(device="32M", torture=True, chunk_size="2M")
    [array] = evicted(cuda, size=16 * MiB)
    assert cuda.download(array.pointer + 6 * MiB - 4, 8) == pattern(2, 0, first=6 * MiB // 4 - 1)
    assert settle().moved.to_device == 4 * MiB


@pytest.mark.both_drivers
@pytest.mark.maps_host
def test_pitched_copies_and_memsets_go_in_pieces(cuda):
    import numpy as np

    start(device="16M")
    pitch, rows, planes = 4096, 1024, 5
    source, target = evicted(cuda, 2, size=pitch * rows * planes)
    old, new = (
        np.frombuffer(pattern(each.words, each.seed), np.uint8).reshape(planes, rows, pitch).copy()
        for each in (source, target)
    )
    sides = {"srcType": 2, "srcDevice": source.pointer, "srcPitch": pitch}
    sides |= {"dstType": 2, "dstDevice": target.pointer, "dstPitch": pitch}
    cuda.cuMemcpy2D_v2(abi.Copy2D(**sides, srcX=8, dstY=3, width=100, height=4000))
    new.reshape(-1, pitch)[3:4003, :100] = old.reshape(-1, pitch)[:4000, 8:108]
    sides |= {"srcHeight": rows, "dstHeight": rows}
    cuda.cuMemcpy3D_v2(abi.Copy3D(**sides, dstX=200, srcZ=1, width=50, height=1000, depth=4))
    new[:4, :1000, 200:250] = old[1:, :1000, :50]
    cuda.cuMemsetD2D16_v2(target.pointer + 400, pitch, 0x0707, 10, 5000)
    new.reshape(-1, pitch)[:5000, 400:420] = 7
    found = np.frombuffer(cuda.download(target.pointer, target.size), np.uint8)
    assert np.array_equal(found, new.ravel())


def test_a_bad_copy_gets_the_drivers_error_and_is_not_read_by_the_hook(cuda):
    start(device="16M")
    array, freed = Array(cuda), cuda.alloc(MiB)
    cuda.free(freed)
    assert cuda.status.cuMemcpyDtoD_v2(array.pointer, freed, 64) or cuda.status.cuCtxSynchronize()


@pytest.mark.both_drivers
@pytest.mark.parametrize("way", ["at once", "entry by entry", "copied on", "in paged memory"])
def test_an_uploaded_table_names_what_it_points_to(cuda, way):
    start(device="32M", torture=True)
    arrays = evicted(cuda, 3)
    table = cuda.alloc(4 * MiB) + MiB if way == "in paged memory" else cuda.alloc(64)
    if way == "entry by entry":
        for index in (2, 0, 1):
            cuda.upload(table + 8 * index, table_of(arrays[index].pointer))
    else:
        cuda.upload(table, table_of(*(array.pointer for array in arrays)))
    if way == "copied on":
        first, table = table, cuda.alloc(64)
        cuda.cuMemcpyDtoD_v2(table, first, 24)
    add_through(cuda, table, entries=3)
    for array in arrays:
        array.check(added=1)


@pytest.mark.parametrize("way", ["upload", "memset", "free"])
def test_a_table_names_nothing_once_it_is_overwritten(cuda, way):
    start(device="16M", torture=True)
    [array], table = evicted(cuda), cuda.alloc(64)
    cuda.upload(table, table_of(array.pointer))
    if way == "upload":
        cuda.upload(table, bytes(8))
    elif way == "memset":
        cuda.cuMemsetD8_v2(table, 0, 64)
    else:
        cuda.free(table)
    add_through(cuda, table, entries=0)
    assert settle().moved.to_device == 0


@pytest.mark.both_drivers
def test_a_table_that_the_cpu_writes_in_pinned_memory_is_followed(cuda):
    start(device="32M", torture=True)
    arrays, table = evicted(cuda, 2), cuda.pinned(64)
    ctypes.memmove(table, table_of(*(array.pointer for array in arrays)), 16)
    add_through(cuda, table, entries=2)
    for array in arrays:
        array.check(added=1)


@pytest.mark.environment(SIM_DEVICE_COUNT=2)
def test_a_pinned_table_is_still_followed_once_another_gpu_has_been_reset(cuda):
    start(device="32M", torture=True)
    arrays, table = evicted(cuda, 2), cuda.pinned(64)
    ctypes.memmove(table, table_of(*(array.pointer for array in arrays)), 16)
    cuda.cuDevicePrimaryCtxRetain(OUT, 1)
    cuda.cuDevicePrimaryCtxReset_v2(1)
    add_through(cuda, table, entries=2)
    for array in arrays:
        array.check(added=1)


def test_a_tensor_map_holds_its_memory_in_place(cuda):
    start(device="16M", torture=True)
    array, other = evicted(cuda, 2)
    descriptor = cuda.tensor_map(array.pointer, array.size)
    oversub.evict(array)
    cuda.launch("add_through_tensor_map", descriptor, 3)
    cuda.cuTensorMapReplaceAddress(descriptor, other.pointer)
    oversub.evict(other)
    cuda.launch("add_through_tensor_map", descriptor, 4)
    array.check(added=3)
    other.check(added=4)


def test_a_texture_holds_its_memory_until_it_is_destroyed(cuda):
    start(device="16M", torture=True)
    [array], total = evicted(cuda), cuda.pinned(8)
    texture = cuda.texture(array.pointer, array.size)
    oversub.evict(array)
    cuda.launch("sum_texture", texture, total)
    cuda.synchronize()
    expected = sum(memoryview(pattern(array.words, array.seed)).cast("I"))
    assert OUT.from_address(total).value == expected
    before = settle().device.used
    cuda.cuTexObjectDestroy(texture)
    oversub.evict(array)
    assert settle().device.used == before - array.size


def test_memory_that_is_registered_with_a_device_never_moves(cuda):
    start(device="16M", torture=True)
    [array] = evicted(cuda)
    cuda.cuPointerSetAttribute(OUT(1), abi.POINTER_SYNC_MEMOPS, array.pointer)
    oversub.evict(array)
    add_through(cuda, hide(cuda, array.pointer), entries=1)
    array.check(added=1)


@pytest.mark.both_drivers
def test_stream_memory_operations_name_their_word(cuda):
    start(device="16M", torture=True)
    [array] = evicted(cuda)
    cuda.cuStreamWriteValue32_v2(0, array.pointer + 8, 77, 0)
    assert cuda.download(array.pointer + 8, 4) == struct.pack("I", 77)


def hide(cuda, pointer):
    """A table in an upload that is too large to be scanned."""
    table = cuda.alloc(MiB)
    cuda.upload(table, table_of(pointer).ljust(MiB, b"\0"))
    return table


@pytest.mark.parametrize("state", ["evicted", "never backed"])
@pytest.mark.maps_host
def test_a_missed_pointer_faults_and_the_cures_are_named(cuda, state):
    start(device="16M", torture=True)
    pointer = evicted(cuda)[0].pointer if state == "evicted" else cuda.alloc(32 * MiB) + 28 * MiB
    add_through(cuda, hide(cuda, pointer), entries=1)
    assert cuda.status.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS
    assert cuda.status.cuStreamSynchronize(0) == Status.ILLEGAL_ADDRESS
    assert said().count("oversub.keep()") == said().count("--profile static") == 1


def test_a_programs_own_fault_is_not_blamed_on_paging(cuda):
    start(device="16M")
    Array(cuda)
    add_through(cuda, hide(cuda, 1 << 40), entries=1)
    assert cuda.status.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS
    assert "oversub" not in said()


@pytest.mark.parametrize("launches", [1, 8])
def test_a_missed_write_that_races_with_a_move_is_never_lost(cuda, launches):
    start(device="16M")
    array, stream = Array(cuda), cuda.stream()
    table = hide(cuda, array.pointer)
    cuda.synchronize()
    kernel, values = cuda.kernel("add_through_table"), arguments(table, 1, WORDS, 1)
    for _ in range(launches):
        cuda.status.cuLaunchKernel(kernel, GRID, 1, 1, BLOCK, 1, 1, 0, stream, values, None)
    oversub.evict(array)
    if cuda.status.cuCtxSynchronize() != Status.ILLEGAL_ADDRESS:
        array.check(added=launches)


@pytest.mark.maps_host
def test_a_missed_pointer_to_resting_host_memory_is_only_slow(cuda):
    start(device="16M")
    [array] = evicted(cuda)
    # The hook leaves this attribute to the driver, which knows only mapped addresses.
    ends = (array.pointer, array.pointer + array.size - 1)
    query = cuda.status.cuPointerGetAttribute
    wait_until(lambda: not any(query(OUT, abi.POINTER_SYNC_MEMOPS, address) for address in ends))
    time.sleep(0.2)  # Access is granted by a second call.
    add_through(cuda, hide(cuda, array.pointer), entries=1)
    array.check(added=1)


@pytest.mark.parametrize("cure", ["keep", "static"])
@pytest.mark.maps_host
def test_the_cures_for_a_missed_pointer_work(cuda, cure):
    start(device="16M", torture=True, placement="static" if cure == "static" else "adaptive")
    others, array = Arrays(cuda, count=5, size=4 * MiB), Array(cuda)
    if cure == "keep":
        oversub.keep(array)
    others.update_all()
    add_through(cuda, hide(cuda, array.pointer), entries=1)
    others.check_all()
    array.check(added=1)
