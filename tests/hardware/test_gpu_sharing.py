"""Tensors that go to another process, or to NCCL."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

BUDGETS = ("--device-budget", "256M", "--host-budget", "8G")

SEND_TENSORS = """
    import torch
    import torch.multiprocessing as multiprocessing
    import oversub

    def double(inbox, outbox):
        for tensor in iter(inbox.get, None):
            tensor *= 2
            torch.cuda.synchronize()
            del tensor
            outbox.put(True)

    if __name__ == "__main__":
        context = multiprocessing.get_context("spawn")
        inbox, outbox = context.SimpleQueue(), context.Queue()
        child = context.Process(target=double, args=(inbox, outbox), daemon=True)
        child.start()
        sent = [torch.arange(count, device="cuda") for count in (10, 5 * 2**20)]
        others = [torch.full((2**23,), 1.0, device="cuda") for _ in range({others})]
        for factor in (2, 4):
            for tensor in sent:
                torch.cuda.synchronize()
                inbox.put(tensor)
                assert outbox.get(timeout=40)
                for other in others:
                    other += 1
                assert torch.equal(tensor.cpu(), factor * torch.arange(len(tensor)))
        assert all(other.eq(5).all() for other in others)
        inbox.put(None)
        child.join()
        print(child.exitcode, oversub.stats().moved.to_host > 0)
"""


@pytest.mark.parametrize(("ipc", "others"), [("paged", 12), ("driver", 2)])
def test_torch_multiprocessing_shares_a_tensor(run_program, ipc, others):
    source = SEND_TENSORS.format(others=others)
    stdout, stderr = run_program(source, *BUDGETS, variables={"OVERSUB_IPC": ipc})
    assert stdout.split()[0] == "0", stderr
    if ipc == "driver":
        assert stdout.split()[1] == "False", stderr


def test_cupy_opens_the_handle_of_an_array_that_was_off_the_gpu(run_program):
    run_program(
        """
        import multiprocessing
        import cupy as cp
        import oversub

        def double(handle, count):
            address = cp.cuda.runtime.ipcOpenMemHandle(handle)
            memory = cp.cuda.UnownedMemory(address, 4 * count, None, 0)
            array = cp.ndarray(count, cp.int32, cp.cuda.MemoryPointer(memory, 0))
            array *= 2
            cp.cuda.runtime.ipcCloseMemHandle(address)

        if __name__ == "__main__":
            array = cp.arange(10 * 2**20, dtype=cp.int32)
            oversub.evict(array)
            handle = cp.cuda.runtime.ipcGetMemHandle(array.data.ptr)
            context = multiprocessing.get_context("spawn")
            child = context.Process(target=double, args=(handle, array.size))
            child.start()
            child.join()
            assert child.exitcode == 0
            assert (array == 2 * cp.arange(array.size)).all()
        """,
        *BUDGETS,
    )


def test_nccl_moves_tensors_that_were_off_the_gpu(run_program):
    """One rank sends to itself. A long list of work goes through NCCL's queue in pinned memory."""
    _, stderr = run_program(
        """
        import ctypes
        from ctypes import c_size_t, c_void_p
        import torch
        import oversub

        torch.zeros(1, device="cuda")
        nccl, communicator, float32 = ctypes.CDLL("libnccl.so.2"), c_void_p(), 7
        assert nccl.ncclCommInitAll(ctypes.byref(communicator), 1, None) == 0

        for pieces in (1, 64):
            sources = [torch.full((6 * 2**20,), index + 1.0, device="cuda") for index in range(3)]
            targets = [torch.zeros_like(source) for source in sources]
            unrelated = torch.zeros(8, device="cuda")
            for _ in range(20):  # So that no recent launch holds them.
                unrelated += 1
            for tensor in sources + targets:
                oversub.evict(tensor)
            assert nccl.ncclGroupStart() == 0
            for source, target in zip(sources, targets):
                for pair in zip(source.chunk(pieces), target.chunk(pieces)):
                    for call, piece in zip((nccl.ncclSend, nccl.ncclRecv), pair):
                        address, count = c_void_p(piece.data_ptr()), c_size_t(len(piece))
                        assert call(address, count, float32, 0, communicator, None) == 0
            before = oversub.stats().moved.to_device
            assert nccl.ncclGroupEnd() == 0
            torch.cuda.synchronize()
            moved = oversub.stats().moved.to_device - before
            assert moved >= 6 * sources[0].nbytes, (pieces, moved)
            assert all(map(torch.equal, sources, targets)), pieces
        assert nccl.ncclCommDestroy(communicator) == 0
        """,
        *("--device-budget", "768M", "--host-budget", "8G"),  # NCCL's buffers take half.
        variables={"OVERSUB_TORTURE": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
    )
    assert "cannot see" not in stderr
