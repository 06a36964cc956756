"""Virtual memory management, as the tiers use it."""

import ctypes
import os

import pytest
from support import abi
from support.abi import DEVICE, HOST_NUMA, Status
from support.cuda import OUT, MiB, pattern

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]

CHUNK = 2 * MiB
LOCATIONS = pytest.mark.parametrize("location", [DEVICE, HOST_NUMA], ids=["device", "host"])


def mapped(cuda, *locations):
    base = cuda.reserve(len(locations) * CHUNK)
    handles = [cuda.create(CHUNK, location) for location in locations]
    for index, handle in enumerate(handles):
        cuda.map(base + index * CHUNK, CHUNK, handle)
    return base, handles


@LOCATIONS
def test_handles_come_in_units_of_2_mib(cuda, location):
    properties = abi.AllocationProp(type=1, location=location)
    assert cuda.cuMemGetAllocationGranularity(OUT, properties, 0) == CHUNK
    assert cuda.status.cuMemCreate(OUT, CHUNK + 4096, properties, 0) == Status.INVALID_VALUE


def test_terabytes_can_be_reserved(cuda):
    # A sanitizer's shadow memory leaves less room.
    size = 256 << 30 if cuda.simulated and os.environ.get("SIM_SANITIZE") else 4 << 40
    base = cuda.reserve(size)
    assert base % CHUNK == 0
    cuda.cuMemAddressFree(base, size)


@LOCATIONS
def test_a_handle_shows_the_same_bytes_at_two_addresses(cuda, location):
    first, [handle] = mapped(cuda, location)
    second = cuda.reserve(CHUNK)
    cuda.map(second, CHUNK, handle)
    cuda.fill(first, CHUNK, 7)
    assert cuda.mismatches(second, CHUNK, 7) == 0


def test_bytes_move_to_the_host_and_back_behind_one_address(cuda):
    address, [on_device] = mapped(cuda, DEVICE)
    private, on_host = cuda.reserve(2 * CHUNK), cuda.create(CHUNK, HOST_NUMA)
    cuda.map(private, CHUNK, on_device)
    cuda.map(private + CHUNK, CHUNK, on_host)
    cuda.fill(address, CHUNK, 0)
    moves = [(on_host, private + CHUNK, private), (on_device, private, private + CHUNK)]
    for handle, to, source in moves:
        cuda.synchronize()
        cuda.cuMemUnmap(address, CHUNK)
        cuda.cuMemcpyAsync(to, source, CHUNK, 0)
        cuda.synchronize()
        cuda.map(address, CHUNK, handle)
        cuda.add(address, CHUNK, 1)
    assert cuda.mismatches(address, CHUNK, 2) == 0


def test_work_spans_device_and_host_chunks(cuda):
    base, _ = mapped(cuda, DEVICE, HOST_NUMA, DEVICE)
    size = 3 * CHUNK
    cuda.cuMemsetD8_v2(base, 9, size)
    assert cuda.download(base, size) == b"\x09" * size
    cuda.upload(base, pattern(size // 4, 1))
    cuda.add(base, size, 2)
    assert cuda.download(base, size) == pattern(size // 4, 3)


def test_a_pitched_copy_spans_mappings(cuda):
    (source, _), (target, _) = (mapped(cuda, DEVICE, DEVICE, DEVICE) for _ in range(2))
    cuda.fill(source, 3 * CHUNK, 5)
    cuda.fill(target, 3 * CHUNK, 5)
    cuda.cuMemsetD2D8_v2(target + 8, 4096, 0, 100, 1500)
    sides = {"srcType": 2, "srcDevice": source + 8, "srcPitch": 4096}
    sides |= {"dstType": 2, "dstDevice": target + 8, "dstPitch": 4096}
    assert cuda.mismatches(target, 3 * CHUNK, 5) == 25 * 1500
    cuda.cuMemcpy2D_v2(abi.Copy2D(**sides, width=100, height=1500))
    assert cuda.mismatches(target, 3 * CHUNK, 5) == 0


def test_the_cpu_shares_a_host_chunk_once_it_has_access(cuda):
    base, _ = mapped(cuda, HOST_NUMA)
    cuda.set_access(base, CHUNK, HOST_NUMA)
    ctypes.memmove(base, pattern(CHUNK // 4, 4), CHUNK)
    cuda.add(base, CHUNK, 1)
    cuda.synchronize()
    assert ctypes.string_at(base, CHUNK) == pattern(CHUNK // 4, 5)


def test_the_cpu_gets_no_access_to_a_device_chunk(cuda):
    base, _ = mapped(cuda, DEVICE)
    assert cuda.status.cuMemSetAccess(base, CHUNK, abi.AccessDesc(HOST_NUMA, 0, 3), 1)


def test_access_and_unmapping_may_span_mappings(cuda):
    base = cuda.reserve(2 * CHUNK)
    handles = [cuda.create(CHUNK), cuda.create(CHUNK)]
    for index, handle in enumerate(handles):
        cuda.map(base + index * CHUNK, CHUNK, handle, access=())
    cuda.set_access(base, 2 * CHUNK)
    cuda.fill(base, 2 * CHUNK, 3)
    cuda.synchronize()
    cuda.cuMemUnmap(base, 2 * CHUNK)
    cuda.map(base, CHUNK, handles[1])
    assert cuda.download(base, 64) == pattern(16, 3, first=CHUNK // 4)


def test_a_handle_maps_from_its_start_at_a_free_address(cuda):
    base, handle = cuda.reserve(2 * CHUNK), cuda.create(2 * CHUNK)
    assert cuda.status.cuMemMap(base, CHUNK, CHUNK, handle, 0)
    cuda.map(base, 2 * CHUNK, handle)
    assert cuda.status.cuMemMap(base, CHUNK, 0, cuda.create(CHUNK), 0)


def test_a_released_handle_lives_while_it_is_mapped(cuda):
    base, [handle] = mapped(cuda, DEVICE)
    cuda.cuMemRelease(handle)
    cuda.fill(base, CHUNK, 8)
    assert cuda.mismatches(base, CHUNK, 8) == 0


@LOCATIONS
def test_remapping_does_not_wait_for_running_kernels(cuda, location):
    base, [handle] = mapped(cuda, location)
    stream = cuda.stream()
    with cuda.blocked(stream):
        cuda.cuMemUnmap(base, CHUNK)
        cuda.map(base, CHUNK, handle)
        assert cuda.status.cuStreamQuery(stream) == Status.NOT_READY
    cuda.synchronize()


def test_pointer_attributes_follow_the_mapping(cuda):
    base, _ = mapped(cuda, DEVICE, HOST_NUMA)
    assert cuda.cuPointerGetAttribute(OUT, abi.POINTER_MEMORY_TYPE, base) == abi.MEMORY_DEVICE
    assert cuda.cuPointerGetAttribute(OUT, abi.POINTER_MEMORY_TYPE, base + CHUNK) == abi.MEMORY_HOST
    cuda.cuMemUnmap(base, CHUNK)
    status = cuda.status.cuPointerGetAttribute(OUT, abi.POINTER_MEMORY_TYPE, base)
    assert status == Status.INVALID_VALUE


def test_legacy_ipc_takes_plain_memory_only(cuda):
    handle = ctypes.create_string_buffer(64)
    cuda.cuIpcGetMemHandle(handle, cuda.alloc(CHUNK))
    assert cuda.status.cuIpcGetMemHandle(handle, mapped(cuda, DEVICE)[0])
