"""Sending GPU arrays to another process through CUDA IPC."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
from ctypes import c_uint64

import pytest
from support import processes
from support.abi import Status
from support.attribution import would_fit
from support.cuda import Cuda, MiB
from support.paging import Array, Arrays, evicted, said, settle, start

import oversub
from oversub._native import gpu
from oversub.runtime.shared_folder import user_folder

_BEFORE_START = dict(os.environ)  # With which a child does not inherit oversub.


class Handle(ctypes.Structure):
    _fields_ = (("words", c_uint64 * 8),)


def handle_of(cuda, pointer):
    return bytes(cuda.cuIpcGetMemHandle(Handle, pointer))


def try_to_open(cuda, handle):
    pointer = c_uint64()
    opening = cuda.library.cuIpcOpenMemHandle_v2
    return opening(ctypes.byref(pointer), Handle.from_buffer_copy(handle), 1), pointer.value


# The receiver's side. Each runs in the other process.


def join(under_oversub):
    if under_oversub:
        start(device="16M")
    Cuda.receiver = Cuda().start()


def receive(handle):
    status, pointer = try_to_open(Cuda.receiver, handle)
    return status, pointer, said()


def check_and_add(pointer, size, seed):
    wrong = Cuda.receiver.mismatches(pointer, size, seed)
    Cuda.receiver.add(pointer, size, 1)
    Cuda.receiver.synchronize()
    return wrong


def close(pointer):
    return Cuda.receiver.status.cuIpcCloseMemHandle(pointer)


@contextlib.contextmanager
def receiver(under_oversub=True):
    """Gives a function that calls one of the above in another process."""
    with processes.Interpreter(env=_BEFORE_START, cwd=os.getcwd()) as other:

        def call(function, *arguments):
            return other.call(function, arguments=arguments)

        call(join, under_oversub)
        yield call


@pytest.mark.both_drivers
def test_a_paged_array_is_shared_and_stays_put_while_others_page(cuda):
    start(device="32M", chunk_size="2M")
    [array] = evicted(cuda, size=10 * MiB)
    handle = handle_of(cuda, array.pointer + MiB)
    assert handle_of(cuda, array.pointer) == handle
    with receiver() as there:
        status, pointer, told = there(receive, handle)
        assert status == Status.SUCCESS, told
        assert there(receive, handle)[:2] == (status, pointer)
        for _ in range(2):
            Arrays(cuda, count=10, size=4 * MiB).check_all()
            oversub.evict(array)
            assert there(check_and_add, pointer, array.size, array.seed) == 0
            array.check(added=1)
        assert there(close, pointer) == Status.SUCCESS
        assert there(check_and_add, pointer, array.size, array.seed) == 0
        assert there(close, pointer) == Status.SUCCESS
        assert there(close, pointer) != Status.SUCCESS
    settle()


def test_a_release_meant_for_an_earlier_array_at_its_address_does_not_move_a_shared_one(cuda):
    start(device="32M")
    array = Array(cuda)
    cuda.synchronize()
    with receiver() as there:
        pointer = there(receive, handle_of(cuda, array.pointer))[1]
        gpu.unkeep(array.pointer, array.size)
        oversub.evict(array)
        others = Arrays(cuda, count=10, size=4 * MiB)
        cuda.synchronize()
        assert there(check_and_add, pointer, array.size, array.seed) == 0
    array.check(added=1)
    others.check_all()


def test_a_receiver_of_an_array_that_was_freed_never_touches_another(cuda):
    start(device="32M")
    others = Arrays(cuda, count=10, size=4 * MiB)
    array = Array(cuda)
    cuda.synchronize()
    handle = handle_of(cuda, array.pointer)
    with receiver() as there:
        pointer = there(receive, handle)[1]
        array.free()
        for _ in range(2):
            others.update_all()
        cuda.synchronize()
        assert there(check_and_add, pointer, array.size, array.seed) == 0
        others.check_all()
        there(close, pointer)
        status, _, told = there(receive, handle)
    assert status == Status.INVALID_HANDLE
    assert "it has been freed" in told


@pytest.mark.both_drivers
def test_a_receiver_without_oversub_needs_the_drivers_memory(cuda):
    start(device="32M")
    paged = Array(cuda)
    with receiver(under_oversub=False) as there:
        assert there(receive, handle_of(cuda, paged.pointer))[0] != Status.SUCCESS
        start(device="32M", ipc="driver")
        array = Array(cuda)
        cuda.synchronize()
        status, pointer, _ = there(receive, handle_of(cuda, array.pointer))
        assert status == Status.SUCCESS
        assert there(check_and_add, pointer, array.size, array.seed) == 0
        array.check(added=1)


def test_the_drivers_memory_is_kept_within_the_device_budget(cuda):
    start(device="32M", ipc="driver")
    first = cuda.alloc(20 * MiB)
    assert cuda.status.cuMemAlloc_v2(c_uint64, 20 * MiB) == Status.OUT_OF_MEMORY
    refusal = gpu.take_refusal()
    assert "OVERSUB_IPC=driver nothing is paged" in refusal
    assert "The largest holders" in refusal
    assert would_fit(refusal) >= 8 * MiB
    cuda.free(cuda.alloc(would_fit(refusal)))
    cuda.free(first)
    cuda.alloc(20 * MiB)
    assert (settle().allocated, settle().device.used >= 20 * MiB) == (0, True)


@pytest.mark.maps_host
def test_an_array_too_large_to_hold_on_the_gpu_is_refused_and_unharmed(cuda):
    start(device="16M")
    [array] = evicted(cuda, size=14 * MiB)
    assert cuda.status.cuIpcGetMemHandle(Handle, array.pointer) == Status.OUT_OF_MEMORY
    refusal = said()
    assert "Raise --device-budget" in refusal
    assert "The largest holders" in refusal
    assert would_fit(refusal) >= 8 * MiB
    Arrays(cuda, count=4, size=8 * MiB).check_all()
    array.check()
    handle_of(cuda, cuda.alloc(would_fit(refusal)))


@pytest.mark.environment(SIM_EXPORTS=0)
def test_a_driver_that_cannot_export_gets_the_setting_named(cuda):
    start(device="16M")
    assert cuda.status.cuIpcGetMemHandle(Handle, Array(cuda).pointer) == Status.NOT_SUPPORTED
    assert "OVERSUB_IPC=driver" in said()


def send_and_exit(cuda):
    start(device="16M")
    return handle_of(cuda, cuda.alloc(4 * MiB))


def open_each(handles, cuda):
    start(device="16M")
    return [try_to_open(cuda, handle)[0] for handle in handles]


def test_a_handle_of_a_sender_that_has_gone_or_of_another_version_is_explained(run):
    handle = run(send_and_exit).value
    result = run(open_each, [handle, handle[:8] + b"\x09" + handle[9:]])
    assert result.value == [Status.INVALID_HANDLE] * 2
    assert "The sender must still be running" in result.stderr
    assert "its handle is of version 9" in result.stderr


def sockets():
    """This test's own sender's."""
    return list(user_folder().glob("*.ipc"))


@pytest.fixture
def in_own_folder(run, tmp_path):
    return lambda function, **options: run(
        function, env={"OVERSUB_SHARED_DIR": tmp_path}, **options
    )


def open_after_other_callers(cuda):
    start(device="32M")
    array = Array(cuda)
    cuda.synchronize()
    handle = handle_of(cuda, array.pointer)
    with contextlib.ExitStack() as silent, receiver() as there:
        [path] = sockets()
        os.chdir(path.parent)
        for index in range(4000):
            caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            caller.connect(path.name)
            silent.enter_context(caller) if index < 3 else caller.close()
        status, pointer, told = there(receive, handle)
        assert status == Status.SUCCESS, told
        assert there(check_and_add, pointer, array.size, array.seed) == 0


def test_callers_that_hang_up_or_say_nothing_hold_up_no_receiver(in_own_folder):
    in_own_folder(open_after_other_callers)


def send_and_die(cuda):
    send_and_exit(cuda)
    os.kill(os.getpid(), signal.SIGKILL)


def test_no_socket_is_left_for_long(in_own_folder, tmp_path):
    in_own_folder(send_and_die, check=False)
    assert len(list(tmp_path.glob("*/*.ipc"))) == 1
    in_own_folder(send_and_exit)
    assert list(tmp_path.glob("*/*.ipc")) == []


def send_after_the_folder_has_gone(cuda):
    send_and_exit(cuda)
    shutil.rmtree(user_folder())
    handle = handle_of(cuda, cuda.alloc(4 * MiB))
    with receiver() as there:
        status, _, told = there(receive, handle)
    assert status == Status.SUCCESS, told


def test_arrays_can_be_sent_without_a_shared_folder(in_own_folder):
    in_own_folder(send_after_the_folder_has_gone)
