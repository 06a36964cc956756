"""PyTorch's adapter, on stand-ins for its library and its module."""

import ctypes
import importlib.util
import os
import sys
import types

import pytest
from support.abi import Status
from support.cuda import OUT, MiB, Statuses
from support.paging import Array, Arrays, said, settle, start

from oversub._native import gpu
from oversub.frameworks import import_hooks
from oversub.frameworks.torch import pool as torch_pool


@pytest.fixture(params=["-Wl,-z,lazy", "-Wl,-z,now,-z,relro"], ids=["lazy", "read-only"])
def library(request, stand_in, sim_folder):
    imports = stand_in("torch_imports", "libimports.so", sim_folder / "libcuda.so")
    return stand_in("torch_pool", "libc10_cuda.so", imports, request.param)


def watch(library):
    assert not gpu.watch_torch_pool()
    # Unlike ctypes, which binds every slot as it loads.
    handle = ctypes.CDLL(None).dlopen
    handle.restype = ctypes.c_void_p
    loaded = ctypes.CDLL(library, handle=handle(library.encode(), os.RTLD_LAZY))
    assert gpu.watch_torch_pool() and gpu.watch_torch_pool()
    return loaded


def test_the_pools_reports_reach_both_the_pager_and_pytorch(cuda, library):
    start(device="16M")
    loaded = watch(library)
    pool, pointer = Statuses(loaded), OUT()
    assert pool.new_segment(pointer, 12 * MiB) == Status.SUCCESS
    array, small = Array(cuda, 12 * MiB, pointer=pointer.value), Array(cuda, 2 * MiB)
    pool.report(array.pointer, -array.size)
    for _ in range(3):
        small.add()
    Array(cuda, 12 * MiB).check()
    assert settle().moved.to_host <= small.size  # The freed block was dropped.

    pool.report(array.pointer, array.size)
    array.fill(seed=4)
    Arrays(cuda, count=4, size=4 * MiB).check_all()
    array.check()
    assert ctypes.c_int.in_dll(loaded, "reports_received").value == 2
    assert pool.free_segment(array.pointer) == Status.SUCCESS
    assert gpu.allocation_size(array.pointer) == 0


@pytest.mark.parametrize("size_of_last", [0, MiB // 2, 4 * MiB])
@pytest.mark.parametrize("pytorchs_own", [True, False])
def test_a_split_segment_is_dropped_once_all_its_blocks_are_back(
    cuda, library, size_of_last, pytorchs_own
):
    start(device="16M")
    pool, pointer = Statuses(watch(library)), OUT()
    if pytorchs_own:
        assert pool.new_segment(pointer, 12 * MiB) == Status.SUCCESS
    segment = Array(cuda, 12 * MiB, pointer=pointer.value or None)
    small = Array(cuda, 2 * MiB)
    if size_of_last:
        pool.report(segment.pointer + 8 * MiB, size_of_last)
    for change in (4 * MiB, -4 * MiB):
        pool.report(segment.pointer, change)
        pool.report(segment.pointer + 4 * MiB, change)
    for _ in range(3):
        small.add()
    Array(cuda, 12 * MiB).check()
    dropped = settle().moved.to_host <= small.size
    assert dropped == (pytorchs_own and not size_of_last)
    if not dropped:
        segment.check()


def test_late_news_of_an_earlier_block_at_its_address_does_not_count_against_a_segment(
    cuda, library
):
    start(device="16M")
    pool, pointer = Statuses(watch(library)), OUT()
    small = Array(cuda, 2 * MiB)
    address = small.pointer + 4 * MiB
    earlier = gpu.BlockInUse(address, 4 * MiB)
    assert pool.new_segment(pointer, 12 * MiB) == Status.SUCCESS and pointer.value == address
    pool.report(address, 4 * MiB)
    tensor = Array(cuda, 4 * MiB, pointer=address)
    del earlier
    for change in (4 * MiB, -4 * MiB):
        pool.report(address + 4 * MiB, change)
    for _ in range(20):
        small.add()
    Array(cuda, 12 * MiB).check()
    tensor.check()


@pytest.mark.environment(SIM_CUPTI_TAKEN=1)
def test_without_the_hook_segments_are_placed_statically(cuda, library):
    start(device="16M", host_room=40 * MiB)
    pool, large, small = Statuses(watch(library)), OUT(), OUT()
    assert pool.new_segment(large, 32 * MiB) == pool.new_segment(small, MiB) == Status.SUCCESS
    assert settle().allocated == 32 * MiB
    Array(cuda, 32 * MiB, pointer=large.value).check()
    assert pool.new_segment(OUT, 64 * MiB) == Status.OUT_OF_MEMORY
    assert pool.free_segment(large.value) == pool.free_segment(small.value) == Status.SUCCESS
    assert settle().allocated == 0


@pytest.mark.parametrize(
    ("given", "amended"),
    [
        ("", "expandable_segments:False,max_split_size_mb:64"),
        (" max_split_size_mb : 32 ", "max_split_size_mb:32,expandable_segments:False"),
        (
            "large_segment_size_mb:256",
            "large_segment_size_mb:63,expandable_segments:False,max_split_size_mb:64",
        ),
        ("max_split_size_mb:512", "max_split_size_mb:64,expandable_segments:False"),
        (
            "roundup_power2_divisions:[256:1,>:8],expandable_segments:True",
            "roundup_power2_divisions:[256:1,>:8],expandable_segments:False,max_split_size_mb:64",
        ),
    ],
)
def test_the_users_allocator_options_are_kept_where_they_can_be(given, amended):
    assert torch_pool.amend(given, 64) == amended


def stand_in_for_torch(version, apply_settings):
    """With the list of what it would call as CUDA starts."""

    class OutOfMemoryError(RuntimeError):
        pass

    at_start = []
    torch = sys.modules["torch"] = types.SimpleNamespace(
        __name__="torch",
        __version__=version,
        version=types.SimpleNamespace(cuda="13.0"),
        cuda=types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError, _lazy_call=at_start.append),
        _C=types.SimpleNamespace(_accelerator_setAllocatorSettings=apply_settings),
    )
    return torch, at_start


@pytest.mark.parametrize(
    ("version", "notice"),
    [
        ("2.6.0+cu124", "PyTorch 2.6.0+cu124 is too old for oversub, which needs 2.7."),
        ("3.0.0", "cannot adapt to PyTorch 3.0.0"),
    ],
)
def test_a_release_that_cannot_be_tiled_is_named_at_start(cuda, version, notice):
    stand_in_for_torch(version, print)
    start(device="16M")
    assert f"{notice} " in (text := said()) and "are not tiled" in text


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("first", ["CUDA starts", "the program sets options"])
def test_pytorch_accepts_the_amended_options_with_a_large_segment_size(cuda, first):
    os.environ["PYTORCH_ALLOC_CONF"] = "large_segment_size_mb:256"
    apply = importlib.import_module("torch")._C._accelerator_setAllocatorSettings
    apply(os.environ["PYTORCH_ALLOC_CONF"])
    with pytest.raises(ValueError, match="max_split_size_mb too small"):
        apply("max_split_size_mb:128")
    torch, at_start = stand_in_for_torch("2.6.0", apply)
    start(device="16M")
    if first == "CUDA starts":
        at_start[0]()
    torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.5")
    torch._C._accelerator_setAllocatorSettings("large_segment_size_mb:512")


def test_pytorchs_settings_and_its_error_are_adapted(cuda):
    applied = []
    torch, at_start = stand_in_for_torch("2.11.0", applied.append)
    OutOfMemoryError = torch.cuda.OutOfMemoryError
    start(device="16M", host_room=32 * MiB)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    at_start[0]()
    torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.5")
    assert applied.pop(0) == "large_segment_size_mb:20" and len(applied) == 2
    assert all(each.endswith("expandable_segments:False,max_split_size_mb:21") for each in applied)
    assert said().count("expandable segments are turned off") == 1

    assert cuda.status.cuMemAlloc_v2(OUT, 1 << 40) == Status.OUT_OF_MEMORY
    text = "CUDA out of memory. If reserved but unallocated memory is large try this"
    assert str(OutOfMemoryError(text)).startswith("CUDA out of memory.\noversub: cannot allocate")
    assert str(OutOfMemoryError(text)) == text


def test_a_framework_is_adapted_once_it_has_been_imported(tmp_path, monkeypatch):
    (tmp_path / "framework.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    import_hooks.after_import("framework", lambda: seen.append(sys.modules["framework"].ready))
    assert importlib.util.find_spec("framework") and seen == []
    module = importlib.import_module("framework")
    import_hooks.after_import("framework", lambda: seen.append("at once"))
    del sys.modules["framework"]
    assert seen == [True, "at once"]
    assert type(module.__loader__).__name__ == "SourceFileLoader"
    assert sys.meta_path == finders
