"""Initialisation and contexts."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, OUT_INT, MiB

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]


def test_a_context_is_made_on_demand_and_a_reset_spares_vmm_memory(bare_cuda):
    cuda = bare_cuda
    assert cuda.cuDriverGetVersion(OUT) >= 12050
    assert cuda.status.cuDeviceGetCount(OUT) == Status.NOT_INITIALIZED
    cuda.cuInit(0)
    assert cuda.cuCtxGetCurrent(OUT) == 0
    assert cuda.cuDevicePrimaryCtxGetState(0, OUT, OUT)[1] == 0

    context = cuda.start().context
    plain, base = cuda.alloc(MiB), cuda.reserve(2 * MiB)
    cuda.map(base, 2 * MiB, cuda.create(2 * MiB))
    cuda.upload(base, b"kept")
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert cuda.cuDevicePrimaryCtxGetState(0, OUT, OUT)[1] == 0

    assert cuda.start().context == context
    assert cuda.status.cuMemGetAddressRange_v2(OUT, OUT, plain) == Status.NOT_FOUND
    assert cuda.download(base, 4) == b"kept"


def test_statuses_have_names(cuda):
    assert cuda.cuGetErrorName(2, ctypes.c_char_p) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert cuda.cuGetErrorString(2, ctypes.c_char_p) == b"out of memory"
    assert cuda.status.cuGetErrorName(12345, OUT) == Status.INVALID_VALUE


def test_the_device_has_virtual_memory_management(cuda):
    vmm_supported = 102
    assert cuda.cuDeviceGetAttribute(OUT, vmm_supported, cuda.cuDeviceGet(OUT, 0)) == 1
    assert cuda.status.cuDeviceGet(OUT, cuda.cuDeviceGetCount(OUT)) == Status.INVALID_DEVICE


def test_a_new_thread_has_no_context_until_it_pushes_one(cuda):
    def in_thread():
        assert cuda.status.cuMemAlloc_v2(OUT, MiB) == Status.INVALID_CONTEXT
        assert cuda.status.cuCtxGetDevice(OUT) == Status.INVALID_CONTEXT
        cuda.cuCtxPushCurrent_v2(cuda.context)
        assert cuda.cuCtxGetDevice(OUT) == 0
        cuda.free(cuda.alloc(MiB))
        assert cuda.cuCtxPopCurrent_v2(OUT) == cuda.context
        assert cuda.cuCtxGetCurrent(OUT) == 0

    with ThreadPoolExecutor(1) as pool:
        pool.submit(in_thread).result()


def test_a_second_context_stacks_on_the_first_and_shares_vmm_memory(cuda):
    base = cuda.reserve(2 * MiB)
    cuda.map(base, 2 * MiB, cuda.create(2 * MiB, abi.DEVICE))
    second = cuda.cuCtxCreate_v2(OUT, 0, 0)
    assert cuda.cuCtxGetCurrent(OUT) == second != cuda.context
    cuda.upload(base, b"shared")
    cuda.cuCtxDestroy_v2(second)
    assert cuda.cuCtxGetCurrent(OUT) == cuda.context
    assert cuda.download(base, 6) == b"shared"


def test_a_lower_number_is_a_higher_priority(cuda):
    least, greatest = cuda.cuCtxGetStreamPriorityRange(OUT_INT, OUT_INT)
    assert greatest < least
    cuda.cuStreamDestroy_v2(cuda.cuStreamCreateWithPriority(OUT, 1, greatest))
