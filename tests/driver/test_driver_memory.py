"""Plain allocations, copies and memsets."""

import ctypes
import time

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB, pattern, pointers_to

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]


def test_calls_of_size_zero_are_harmless(cuda):
    data, host = cuda.alloc(4), ctypes.create_string_buffer(4)
    assert cuda.status.cuMemAlloc_v2(OUT, 0) == Status.INVALID_VALUE
    assert cuda.status.cuMemAllocPitch_v2(OUT, OUT, 0, 4, 4) == Status.INVALID_VALUE
    assert cuda.cuMemAllocAsync(OUT, 0, 0) == 0
    cuda.cuMemFree_v2(0)
    cuda.cuMemFreeAsync(0, 0)
    cuda.cuMemcpyHtoD_v2(data, host, 0)
    cuda.cuMemcpyDtoHAsync_v2(host, data, 0, 0)
    cuda.cuMemcpy(data, data, 0)
    cuda.cuMemsetD8Async(data, 1, 0, 0)


def test_more_than_the_device_has_is_refused_and_not_sticky(cuda):
    free, total = cuda.cuMemGetInfo_v2(OUT, OUT)
    assert 0 < free <= total
    assert cuda.status.cuMemAlloc_v2(OUT, 2 * total) == Status.OUT_OF_MEMORY
    cuda.free(cuda.alloc(MiB))


def test_an_allocation_is_freed_once(cuda):
    data = cuda.alloc(4 * MiB)
    cuda.free(data)
    assert cuda.status.cuMemFree_v2(data) == Status.INVALID_VALUE


def test_a_free_waits_for_every_stream(cuda):
    data, stream, flag = cuda.alloc(4 * MiB), cuda.stream(), cuda.pinned(4)
    cuda.kernel("spin")
    start = time.monotonic()
    cuda.launch("spin", flag, 100 * 10**6, stream=stream, grid=1, block=1)
    cuda.free(data)
    assert time.monotonic() - start > 0.09


def test_a_stream_ordered_free_follows_queued_work(cuda):
    stream, kept = cuda.stream(), cuda.alloc(MiB)
    data = cuda.cuMemAllocAsync(OUT, MiB, stream)
    with cuda.blocked(stream):
        cuda.fill(data, MiB, 3, stream)
        cuda.cuMemcpyDtoDAsync_v2(kept, data, MiB, stream)
        cuda.cuMemFreeAsync(data, stream)
    assert cuda.mismatches(kept, MiB, 3, stream) == 0


def test_an_inner_address_finds_its_allocation(cuda):
    data = cuda.alloc(4 * MiB)
    assert cuda.cuMemGetAddressRange_v2(OUT, OUT, data + 77) == (data, 4 * MiB)
    assert cuda.cuPointerGetAttribute(OUT, abi.POINTER_DEVICE_POINTER, data + 77) == data + 77
    assert cuda.cuPointerGetAttribute(OUT, abi.POINTER_IS_MANAGED, data) == 0


def test_attributes_tell_device_pinned_and_pageable_memory_apart(cuda):
    def memory_type(address):
        value = ctypes.c_uint(99)
        asked = (ctypes.c_int * 1)(abi.POINTER_MEMORY_TYPE)
        cuda.cuPointerGetAttributes(1, asked, pointers_to([value]), address)
        return value.value

    pageable = ctypes.create_string_buffer(8)
    assert memory_type(cuda.alloc(8)) == abi.MEMORY_DEVICE
    assert memory_type(cuda.pinned(8)) == abi.MEMORY_HOST
    assert memory_type(ctypes.addressof(pageable)) == 0


def test_pinned_memory_has_one_address_for_both_sides(cuda):
    host = cuda.cuMemAllocHost_v2(OUT, 4096)
    assert cuda.cuMemHostGetDevicePointer_v2(OUT, host, 0) == host
    cuda.fill(host, 4096, 2)
    cuda.synchronize()
    assert ctypes.string_at(host, 4096) == pattern(1024, 2)
    cuda.cuMemFreeHost(host)


@pytest.mark.parametrize("size", [1024, 4 * MiB])
def test_pageable_memory_is_done_with_when_an_async_copy_returns(cuda, size):
    data, stream = cuda.alloc(size), cuda.stream()
    host = ctypes.create_string_buffer(pattern(size // 4, 1), size)
    cuda.cuMemcpyHtoDAsync_v2(data, host, size, stream)
    ctypes.memset(host, 0, size)
    cuda.cuMemcpyDtoHAsync_v2(host, data, size, stream)
    assert host.raw == pattern(size // 4, 1)


def test_pinned_memory_is_read_when_an_async_copy_runs(cuda):
    data, host, stream = cuda.alloc(MiB), cuda.pinned(MiB), cuda.stream()
    with cuda.blocked(stream):
        cuda.cuMemcpyHtoDAsync_v2(data, host, MiB, stream)
        ctypes.memmove(host, pattern(MiB // 4, 6), MiB)
    assert cuda.mismatches(data, MiB, 6, stream) == 0


def test_a_unified_copy_finds_its_direction(cuda):
    first, second, host = cuda.alloc(8), cuda.alloc(8), ctypes.create_string_buffer(8)
    cuda.cuMemcpy(first, b"unified!", 8)
    cuda.cuMemcpyDtoD_v2(second, first, 8)
    cuda.cuMemcpy(host, second, 8)
    assert host.raw == b"unified!"


def test_memsets_write_their_range_only(cuda):
    data, stream = cuda.alloc(16), cuda.stream(blocking=True)
    cuda.cuMemsetD8_v2(data, ord("."), 16)
    cuda.cuMemsetD32Async(data + 4, int.from_bytes(b"word", "little"), 2, stream)
    cuda.cuMemsetD8Async(data + 13, ord("b"), 2, stream)
    assert cuda.download(data, 16) == b"....wordword.bb."


@pytest.mark.parametrize("asynchronous", [False, True])
def test_two_dimensional_calls_skip_the_padding(cuda, asynchronous):
    data, pitch = cuda.cuMemAllocPitch_v2(OUT, OUT, 6, 3, 4)
    host = ctypes.create_string_buffer(b"abcdefgh")
    copy = abi.Copy2D(srcType=abi.MEMORY_HOST, srcHost=ctypes.addressof(host), srcPitch=4, srcX=1)
    copy.dstType, copy.dstDevice, copy.dstPitch = abi.MEMORY_DEVICE, data, pitch
    copy.dstY, copy.width, copy.height = 1, 2, 2
    cuda.cuMemsetD8_v2(data, ord("."), 3 * pitch)
    if asynchronous:
        cuda.cuMemsetD2D8Async(data, pitch, ord("-"), 3, 3, 0)
        cuda.cuMemcpy2DAsync_v2(copy, 0)
    else:
        cuda.cuMemsetD2D8_v2(data, pitch, ord("-"), 3, 3)
        cuda.cuMemcpy2D_v2(copy)
    assert [cuda.download(data + row * pitch, 4) for row in range(3)] == [b"---.", b"bc-.", b"fg-."]


@pytest.mark.parametrize("bits", [16, 32])
def test_a_two_dimensional_memset_counts_its_width_in_elements(cuda, bits):
    data, value = cuda.alloc(1024), b"word"[: bits // 8]
    cuda.cuMemsetD8_v2(data, 0, 1024)
    getattr(cuda, f"cuMemsetD2D{bits}Async")(data, 512, int.from_bytes(value, "little"), 3, 2, 0)
    assert cuda.download(data, 1024) == (3 * value).ljust(512, b"\0") * 2


def test_the_default_pool_serves_stream_ordered_allocations(cuda):
    data = cuda.cuMemAllocFromPoolAsync(OUT, MiB, cuda.cuDeviceGetDefaultMemPool(OUT, 0), 0)
    cuda.fill(data, MiB, 1)
    assert cuda.mismatches(data, MiB, 1) == 0
    cuda.cuMemFreeAsync(data, 0)


@pytest.mark.parametrize("peer", [False, True])
def test_a_three_dimensional_copy_takes_a_box(cuda, peer):
    source, host = cuda.alloc(64), cuda.pinned(8)
    cuda.upload(source, bytes(range(64)))
    copy = abi.Copy3D(srcType=abi.MEMORY_DEVICE, srcDevice=source, srcPitch=4, srcHeight=4)
    copy.dstType, copy.dstHost, copy.dstPitch, copy.dstHeight = abi.MEMORY_HOST, host, 2, 2
    copy.srcX = copy.srcY = copy.srcZ = 1
    copy.width = copy.height = copy.depth = 2
    if peer:
        copy.srcReserved = copy.dstReserved = cuda.context
    (cuda.cuMemcpy3DPeerAsync if peer else cuda.cuMemcpy3DAsync_v2)(copy, 0)
    cuda.synchronize()
    assert list(ctypes.string_at(host, 8)) == [21, 22, 25, 26, 37, 38, 41, 42]
