"""CUDA IPC, which the driver refuses for managed memory."""

import ctypes

from support.abi import Status
from support.cuda import MiB
from support.managed import allocate_managed, start_managed
from support.paging import said

Handle = ctypes.c_uint64 * 8


def test_an_array_that_cannot_be_sent_gets_the_cause_and_a_cure_that_works(cuda):
    start_managed(cuda)
    assert cuda.status.cuIpcGetMemHandle(Handle, cuda.alloc(4 * MiB) + MiB) != Status.SUCCESS
    assert "it is in managed memory" in said() and "OVERSUB_IPC=driver" in said()
    start_managed(cuda, ipc="driver")
    assert cuda.status.cuIpcGetMemHandle(Handle, cuda.alloc(4 * MiB)) == Status.SUCCESS


def test_the_programs_own_is_left_to_the_driver(cuda):
    start_managed(cuda)
    cuda.alloc(4 * MiB)
    assert cuda.status.cuIpcGetMemHandle(Handle, allocate_managed(cuda, 4 * MiB)) != Status.SUCCESS
    assert said() == ""
