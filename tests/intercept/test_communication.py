"""The program's arrays in the hands of NCCL, MPI and UCX."""

import ctypes
import struct
from ctypes import byref, c_void_p

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB, pointers_to
from support.paging import Array, evicted, said, settle, start

import oversub

QUEUE = 64 * 1024


def forget_recent_launches(cuda, arrays):
    for _ in range(20):
        cuda.fill(cuda.pinned(4), 4, 0)
    for array in arrays:
        oversub.evict(array)


def write(address, layout, *values):
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def launch_batch(cuda, queue, offset, entries):
    header = struct.pack("QQBIQIIQ", 0, 1, 1, QUEUE - 1, queue, 0, offset, entries)
    arguments, size = ctypes.create_string_buffer(header, 4096), OUT(4096)
    extra = (OUT * 5)(1, ctypes.addressof(arguments), 2, ctypes.addressof(size), 0)
    cuda.cuLaunchKernel(cuda.kernel("ncclDevKernel_Generic"), 1, 1, 1, 64, 1, 1, 64, 0, None, extra)


@pytest.mark.parametrize("offset", [0, QUEUE - 16, 2**32 - 16])
def test_nccl_names_the_arrays_in_its_part_of_the_queue_and_only_while_it_runs(cuda, offset):
    start(device="16M", torture=True)
    *arrays, stale = evicted(cuda, 3)
    forget_recent_launches(cuda, [*arrays, stale])
    queue = cuda.pinned(QUEUE)
    write(queue + QUEUE // 2, "QQ", stale.pointer, stale.words)
    for index, array in enumerate(arrays):
        write(queue + (offset + 16 * index) % QUEUE, "QQ", array.pointer, array.words)
    before = settle().moved.to_device
    launch_batch(cuda, queue, offset, entries=0b11)
    cuda.synchronize()
    assert settle().moved.to_device - before == 8 * MiB
    oversub.evict(arrays[0])
    assert settle().device.used <= 8 * MiB
    for array in arrays:
        array.check(added=1)


def test_older_nccl_names_the_arrays_along_its_chain(cuda):
    start(device="16M", torture=True)
    first, last = evicted(cuda, 2)
    forget_recent_launches(cuda, [first, last])
    head = cuda.pinned(QUEUE) + QUEUE - 512
    write(head, "iHBBQQ", -127, 0, 0, 0, first.pointer, first.words)
    write(head - 127 * 512, "iHBBQQ", 0, 0, 1, 0, last.pointer, last.words)
    arguments = pointers_to([OUT(0), OUT(1), OUT(head)])
    cuda.cuLaunchKernel(cuda.kernel("ncclKernel_SendRecv"), 1, 1, 1, 64, 1, 1, 64, 0, arguments, 0)
    first.check(added=1)
    last.check(added=1)


def test_a_queue_that_cannot_be_read_is_explained(cuda):
    start(device="16M")
    Array(cuda)
    launch_batch(cuda, cuda.alloc(QUEUE), offset=0, entries=0)
    assert "NCCL_GDRCOPY_FIFO_ENABLE=0" in said()


def ask_from(cuda, library, question, pointer):
    answer = byref(OUT())
    function, *arguments = {
        "type": (cuda.library.cuPointerGetAttribute, answer, OUT(abi.POINTER_MEMORY_TYPE)),
        "range": (cuda.library.cuMemGetAddressRange_v2, answer, None),
    }[question]
    return ctypes.CDLL(library).call_from_here(function, *arguments, c_void_p(pointer))


def stays_after(library, question, cuda):
    start(device="16M")
    [array] = evicted(cuda)
    assert ask_from(cuda, library, question, array.pointer + 8) == Status.SUCCESS
    array.check()
    oversub.evict(array)
    stays = settle().device.used >= 6 * MiB
    array.free()
    assert settle().device.used < 6 * MiB
    return stays


@pytest.mark.parametrize(
    ("file", "question", "held"),
    [
        ("libuct_cuda.so.0", "type", True),
        ("libmpi.so.40", "range", True),
        ("libnccl.so.2", "range", True),
        ("libother.so", "type", False),
        ("libother.so", "range", False),
    ],
)
def test_what_a_communication_library_asks_about_is_held_until_freed(
    run, stand_in, sim_folder, file, question, held
):
    library = stand_in("allocating_library", file, sim_folder / "libcuda.so")
    assert run(stays_after, library, question).value == held


def ask_about_too_much(library, cuda):
    start(device="16M", host_room=32 * MiB, stall_timeout=6)
    pointers = [cuda.alloc(16 * MiB) for _ in range(5)]
    statuses = [ask_from(cuda, library, "type", pointer) for pointer in pointers]
    return statuses[0], statuses[-1], cuda.status.cuCtxSynchronize()


@pytest.mark.maps_host
def test_if_it_cannot_be_held_nothing_further_runs(run, stand_in, sim_folder):
    library = stand_in("allocating_library", "libmpi.so.40", sim_folder / "libcuda.so")
    result = run(ask_about_too_much, library)
    assert result.value == (Status.SUCCESS, Status.OUT_OF_MEMORY, Status.OUT_OF_MEMORY)
    assert "communication library" in result.stderr


@pytest.mark.both_drivers
def test_one_chunks_handle_is_never_given_for_an_array(cuda):
    before = cuda.alloc(8 * MiB)
    start(device="16M")
    statuses = [
        cuda.status.cuMemRetainAllocationHandle(OUT, each) for each in (before, Array(cuda).pointer)
    ]
    assert statuses[0] == statuses[1] != Status.SUCCESS
