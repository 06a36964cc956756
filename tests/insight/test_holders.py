"""Who holds what, by source line."""

import ctypes
import importlib
import json
import os
import sys
import threading

import pytest
from support import abi, fake_cupy
from support.cuda import OUT, MiB, Statuses
from support.insight import (
    FakeTorch,
    as_library,
    held,
    here,
    new_segment,
    treat_the_helpers_as_a_library,
)
from support.paging import Background, start

import oversub

either_mode = pytest.mark.parametrize("observing", [False, True], ids=["paging", "observing"])
DIRECT = "allocations by the program"


def begin(observing=False):
    treat_the_helpers_as_a_library()
    oversub.start(observe=True) if observing else start(device="64M")


@either_mode
def test_every_kind_of_allocation_is_held_by_its_line_until_it_is_freed(cuda, observing):
    begin(observing)
    large, at_large = [cuda.alloc(8 * MiB) for _ in range(2)], here()
    small, at_small = cuda.alloc(1000), here()
    ordered, at_ordered = cuda.cuMemAllocAsync(OUT, 6 * MiB, 0), here()
    pinned, at_pinned = cuda.pinned(3 * MiB), here()
    handle, at_handle = cuda.create(4 * MiB), here()
    managed, at_managed = cuda.cuMemAllocManaged(OUT, 2 * MiB, 1), here()
    first, *others = held()
    assert first[0].split()[0] == at_large.split()[0] and first[1:] == (DIRECT, 2, 16 * MiB)
    assert others == [
        (at_ordered, DIRECT, 1, 6 * MiB),
        (at_handle, DIRECT, 1, 4 * MiB),
        (at_pinned, "buffers pinned by the program", 1, 3 * MiB),
        (at_managed, f"managed {DIRECT}", 1, 2 * MiB),
        (at_small, DIRECT, 1, 1000),
    ]
    for pointer in (*large, small, managed):
        cuda.free(pointer)
    cuda.cuMemFreeAsync(ordered, 0)
    cuda.cuMemFreeHost(pinned)
    cuda.cuMemRelease(handle)
    assert held() == []


def test_a_handle_that_is_released_lives_while_it_is_mapped(cuda):
    begin()
    address, handle = cuda.reserve(4 * MiB), cuda.create(4 * MiB, abi.DEVICE)
    cuda.map(address, 4 * MiB, handle)
    cuda.cuMemRelease(handle)
    assert [each[3] for each in held()] == [4 * MiB]
    cuda.cuMemUnmap(address, 4 * MiB)
    assert held() == []


@either_mode
def test_a_context_takes_its_allocations_with_it(cuda, observing):
    begin(observing)
    cuda.alloc(4 * MiB), cuda.alloc(100), cuda.pinned(MiB)
    assert held()
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert held() == []


def test_the_line_is_the_users_own_and_its_callers_are_kept(cuda):
    begin()
    framework = as_library(lambda call: call())
    library = as_library(lambda call: framework(call), "/lib/site-packages/models/layer.py")

    def step():
        return library(lambda: framework(lambda: cuda.alloc(2 * MiB)))

    step()
    stack = oversub.stats().holders[0].stack
    assert [frame.function for frame in stack[:3]] == ["<lambda>", "<lambda>", "step"]
    assert stack[0].file == __file__ and stack[0].line == step.__code__.co_firstlineno + 1
    assert not any("site-packages" in frame.file for frame in stack)


def test_without_a_line_of_the_users_a_librarys_is_taken(cuda):
    begin()
    framework = as_library(lambda: (cuda.start(), cuda.library.cuMemAlloc_v2(*arguments)))
    library = as_library(lambda: framework(), "/lib/site-packages/models/layer.py")
    arguments = ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(2 * MiB)
    thread = threading.Thread(target=library)
    thread.start()
    thread.join()
    assert held()[0][0].startswith("layer.py:")


def test_each_cell_is_told_from_the_last_and_names_stay_text(cuda):
    begin()
    names = [f"<cell {index}>" for index in range(20)] + ["é\x1b[2J\x9b𝄞\udcff.py"]
    for name in names:
        exec(compile("cuda.alloc(512)", name, "exec"), {"cuda": cuda})
    holders = oversub.stats().holders
    assert sorted(each.stack[0].file for each in holders) == sorted(names)
    assert "é?[2J?𝄞\udcff.py:1" in [each.where for each in holders]


def test_a_library_is_named(cuda, cublas):
    begin()
    assert not Statuses(ctypes.CDLL(cublas)).make_workspace(OUT, 8 * MiB)
    assert held() == [(here(-1), "allocations by cuBLAS", 1, 8 * MiB)]


@pytest.fixture
def cublas(build_library):
    return build_library("native/library.cpp", "libcublas.so.13")


@either_mode
def test_cupys_blocks_are_held_by_the_line_that_took_them_last(cuda, observing):
    if not observing:
        start(device="64M")  # Before the import, so that only the pool is adapted.
    cupy = fake_cupy.install(cuda)
    treat_the_helpers_as_a_library()
    if observing:
        oversub.start(observe=True)
    else:
        importlib.import_module("oversub.frameworks.cupy.pool").install()
    allocate = cupy.cuda.get_allocator()
    allocate(8 * MiB)
    cupy.get_default_memory_pool().malloc(size=8 * MiB)
    assert held() == []
    _again, at_again = allocate(8 * MiB), here()
    assert held() == [(at_again, "CuPy arrays", 1, 8 * MiB)]

    _small, at_small = allocate(1024), here()
    what = "CuPy arrays" if observing else "segments of small CuPy arrays"
    assert held()[1] == (at_small, what, 1, 1024)


@either_mode
def test_pytorchs_blocks_are_held_by_their_lines_also_in_backward(cuda, torch_library, observing):
    torch = FakeTorch(torch_library)
    begin(observing)
    segment = new_segment(torch, 20 * MiB)
    torch.pool.report(segment, 6 * MiB)
    torch.autograd._engine_run_backward(segment + 6 * MiB, 4 * MiB)
    assert held() == [
        (here(-3), "PyTorch arrays", 1, 6 * MiB),
        (here(-3), "PyTorch arrays", 1, 4 * MiB),
    ]
    torch.pool.report(segment, -6 * MiB)
    torch.pool.report_from_a_thread(segment, 2 * MiB)
    assert held()[1] == ("an unknown line", "PyTorch arrays", 1, 2 * MiB)
    torch.pool.free_segment(segment)
    assert held() == []


def test_threads_keep_their_own_lines(cuda):
    begin()

    def churn(size):
        for _ in range(100):
            cuda.free(cuda.alloc(size))
        return cuda.alloc(size), here()

    def first():
        return churn(1024)

    def second():
        return cuda.alloc(2048), here()

    threads = [Background(cuda, work) for work in (first, first, second)]
    while any(thread.is_alive() for thread in threads):
        str(oversub.stats())
    lines = [thread.result()[1] for thread in threads]
    assert sorted(held()) == sorted([(lines[0], DIRECT, 2, 2048), (lines[2], DIRECT, 1, 2048)])


def allocate_through_the_exit(cuda):
    begin()
    started = threading.Event()

    def churn():
        while True:
            cuda.free(cuda.alloc(512))
            started.set()

    Background(cuda, churn)
    started.wait()


def test_a_thread_may_allocate_while_python_ends(run):
    run(allocate_through_the_exit)


def test_a_forked_child_holds_none_of_its_parents_gpu_memory(cuda):
    begin()
    cuda.alloc(4 * MiB)
    if not (child := os.fork()):
        os._exit(len(held()) + len(oversub.stats().breakdown) != 1)
    assert os.waitpid(child, 0)[1] == 0 and len(held()) == 1


def test_observing_changes_no_call(cuda):
    begin(observing=True)
    pointer = cuda.alloc(32 * MiB)
    cuda.fill(pointer, 32 * MiB, seed=1)
    assert cuda.mismatches(pointer, 32 * MiB, seed=1) == 0
    assert cuda.counter("cuMemAlloc_v2") == 1
    assert cuda.counter("cuMemCreate") == cuda.counter("cuMemAddressReserve") == 0


HOST_PROGRAM = """
import json, numpy, oversub
kept = numpy.ones(40 << 20, "u1")
numpy.ones(50 << 20, "u1")
grown = bytearray(3 << 20)
grown += bytes(9 << 20)
print(json.dumps([(h.where, h.what, h.size >> 20) for h in oversub.stats().holders[:2]]))
"""


def test_large_host_arrays_are_held_by_their_lines(run, tmp_path):
    (tmp_path / "job.py").write_text(HOST_PROGRAM)
    outcome = run([sys.executable, "-m", "oversub", "run", "job.py"])
    assert json.loads(outcome.stdout) == [
        ["job.py:3", "host arrays", 40],
        ["job.py:6", "host arrays", 12],
    ]
