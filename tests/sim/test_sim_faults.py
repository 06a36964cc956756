"""The simulated driver catches what would be a fault or a wrong answer on a GPU."""

import ctypes
import os
import signal
import time

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB

CHUNK = 2 * MiB


def chunk(cuda, location=abi.DEVICE):
    base = cuda.reserve(2 * CHUNK)
    handle = cuda.create(CHUNK, location)
    cuda.map(base, CHUNK, handle)
    return base, handle


def assert_faulted(cuda):
    assert cuda.status.cuCtxSynchronize() == Status.ILLEGAL_ADDRESS
    assert cuda.status.cuMemAlloc_v2(OUT, 4) == Status.ILLEGAL_ADDRESS
    assert cuda.counter("faults") == 1


@pytest.mark.parametrize("work", ["kernel", "copy", "memset"])
@pytest.mark.parametrize("problem", ["unmapped", "past the end", "no access", "read only"])
def test_a_bad_address_is_a_sticky_fault(cuda, work, problem):
    (base, _), source = chunk(cuda), cuda.alloc(CHUNK)
    if problem == "unmapped":
        cuda.cuMemUnmap(base, CHUNK)
    elif problem == "past the end":
        base += 4
    else:
        cuda.set_access(base, CHUNK, flags=1 if problem == "read only" else 0)
    if work == "kernel":
        cuda.fill(base, CHUNK, 1)
    elif work == "copy":
        cuda.cuMemcpyAsync(base, source, CHUNK, 0)
    else:
        cuda.cuMemsetD8Async(base, 0, CHUNK, 0)
    assert_faulted(cuda)


def test_a_kernel_cannot_touch_pageable_memory_and_a_reset_clears_the_fault(cuda):
    pageable = ctypes.create_string_buffer(64)
    cuda.fill(ctypes.addressof(pageable), 64, 1)
    assert_faulted(cuda)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    data = cuda.start().alloc(64)
    cuda.fill(data, 64, 1)
    assert cuda.mismatches(data, 64, 1) == 0


def test_remapping_under_a_running_kernel_is_a_fault(cuda):
    (base, handle), flags = chunk(cuda), cuda.pinned(8)
    cuda.launch("hold", base, flags)
    while not cuda.flag(flags + 4):
        time.sleep(0.001)
    cuda.cuMemUnmap(base, CHUNK)
    cuda.map(base, CHUNK, handle)
    cuda.set_flag(flags)
    assert_faulted(cuda)


def test_unmapping_under_queued_work_is_a_fault(cuda):
    base, _ = chunk(cuda)
    with cuda.blocked(0):
        cuda.fill(base, CHUNK, 1)
        cuda.cuMemUnmap(base, CHUNK)
    assert_faulted(cuda)


@pytest.mark.parametrize("opaque", ["tensor map", "texture"])
def test_an_opaque_operand_hides_its_address_but_needs_its_memory(cuda, opaque):
    (base, _), result = chunk(cuda), cuda.pinned(8)
    cuda.cuMemsetD32_v2(base, 1, CHUNK // 4)
    if opaque == "tensor map":
        operand = cuda.tensor_map(cuda.alloc(CHUNK), CHUNK)
        cuda.cuTensorMapReplaceAddress(operand, base)
        launch, total = ("add_through_tensor_map", operand, 2), 3 * CHUNK // 4
        cuda.launch(*launch)
        cuda.launch("sum", base, CHUNK // 4, result)
    else:
        operand = OUT(cuda.texture(base, CHUNK))
        launch, total = ("sum_texture", operand, result), CHUNK // 4
        cuda.launch(*launch)
    cuda.synchronize()
    assert OUT.from_address(result).value == total
    assert base.to_bytes(8, "little") not in bytes(operand)
    cuda.cuMemUnmap(base, CHUNK)
    cuda.launch(*launch)
    assert_faulted(cuda)


def read_host_chunk_without_access(cuda):
    base, _ = chunk(cuda, abi.HOST_NUMA)
    assert cuda.status.cuMemcpyHtoD_v2(cuda.alloc(4), base, 4) == Status.INVALID_VALUE
    return ctypes.string_at(base, 4)


def test_the_cpu_cannot_use_a_host_chunk_without_access(run):
    assert run(read_host_chunk_without_access, check=False).returncode == -signal.SIGSEGV


def test_new_memory_holds_garbage(cuda):
    first, second = (cuda.download(chunk(cuda)[0], CHUNK) for _ in range(2))
    assert first != second
    assert first.count(0) < CHUNK // 100


def test_streams_finish_out_of_order(cuda):
    streams, word, last_writers = [cuda.stream(), cuda.stream()], cuda.alloc(4), set()
    for _ in range(300):
        for index, stream in enumerate(streams):
            cuda.fill(word, 4, index, stream)
        cuda.synchronize()
        last_writers.add(cuda.download(word, 4)[0])
    assert last_writers == {0, 1}


def test_a_forked_child_cannot_use_the_driver(cuda):
    if not (child := os.fork()):
        os._exit(cuda.status.cuMemAlloc_v2(OUT, 4))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == Status.NOT_INITIALIZED


def test_a_host_function_cannot_use_the_driver(cuda):
    seen = []
    function = ctypes.CFUNCTYPE(None, OUT)(lambda _: seen.append(cuda.status.cuCtxSynchronize()))
    cuda.cuLaunchHostFunc(0, function, None)
    cuda.synchronize()
    assert seen == [Status.NOT_PERMITTED]


def test_what_is_not_modelled_is_refused(cuda):
    unknown = b".version 8.0 .visible .entry unknown() { ret; }"
    assert cuda.status.cuModuleLoadData(OUT, unknown) == Status.NOT_SUPPORTED
    assert not hasattr(cuda.library, "cuMemPrefetchBatchAsync")
    stream = cuda.stream()
    cuda.cuStreamDestroy_v2(stream)
    assert cuda.status.cuStreamQuery(stream) == Status.INVALID_HANDLE
