"""PyTorch's profiler shares CUPTI with the hook."""

import ctypes
import struct

import pytest
from support.cuda import MiB
from support.paging import Arrays, settle, start

from oversub._native import gpu

RUNTIME_CALL, KERNEL = 5, 10


@pytest.fixture(scope="module")
def profiler(stand_in, sim_folder):
    records = stand_in("torch_profiler", "librecords.so", "-DRECORDS")
    return stand_in("torch_profiler", "libtorch_cpu.so", records, sim_folder / "libcupti.so")


def profile_then_page(path, cuda):
    start(device="16M", host_room=32 * MiB)
    library = ctypes.CDLL(path)
    arrays = Arrays(cuda, 8, 4 * MiB)
    assert library.subscribe_and_leave() != 0
    gpu.share_cupti_with_torch()
    assert library.subscribe_and_leave() == 0
    moved = settle().moved.to_device
    arrays.update_all()
    arrays.check_all()
    assert settle().moved.to_device > moved


def test_it_may_subscribe_and_leave_while_paging_goes_on(run, profiler):
    run(profile_then_page, profiler)


def read_twice(path, records):
    library = ctypes.CDLL(path)
    gpu.share_cupti_with_torch()
    buffer = b"".join(
        struct.pack("IIQQIII4x", kind, 0, time, time + 1, 0, 0, correlation)
        for time, (kind, correlation) in enumerate(records, start=1)
    )
    return [library.read_records(buffer, ctypes.c_size_t(len(buffer))) for _ in range(2)]


def test_only_a_second_call_with_one_correlation_is_left_out(run, profiler):
    records = [(RUNTIME_CALL, 7), (KERNEL, 7), (RUNTIME_CALL, 7), (RUNTIME_CALL, 8)]
    assert run(read_twice, profiler, records).value == [0b1011, 0b1011]
