"""The spill file, on a disk that misbehaves: data is intact or reported lost, never wrong."""

import ctypes
import mmap
import os
import random
import resource
import signal
import stat

import pytest
from support.abi import Status
from support.cuda import OUT, CudaError, MiB, ptx
from support.paging import Array, Arrays, Background, said, settle, spill_files, start, wait_until

from oversub._native import gpu, host

# In the order of support/stand_ins/failing_disk.cpp.
FAULTS = [
    "none",
    "full",
    "write fails",
    "write tears",
    "write is lost",
    "short transfers",
    "interruptions",
    "no direct I/O",
    "read fails",
    "read corrupts",
    "read ends early",
]


@pytest.fixture
def on_failing_disk(run, stand_in):
    env = {"LD_PRELOAD": stand_in("failing_disk", "libfailing_disk.so")}
    return lambda function, **keywords: run(function, keywords=keywords, env=env)


def disk(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


def set_fault(name):
    disk("disk_fault").value = FAULTS.index(name)


def overflow(cuda, **settings):
    start(device="16M", host_room=32 * MiB, quiet=True, **settings)
    return [Array(cuda, seed=seed) for seed in range(15)]


def die_with_a_spill_file(cuda):
    overflow(cuda)
    [file] = map(os.stat, spill_files())
    assert (stat.S_IMODE(file.st_mode), file.st_nlink) == (0o600, 0)
    assert file.st_blocks * 512 >= settle().spill.used > 0
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_file_is_private_and_reserved_and_nothing_outlasts_sigkill(run, tmp_path):
    assert run(die_with_a_spill_file, check=False).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_disk_space_is_taken_only_when_needed_and_given_back(cuda):
    start(device="16M", host_room=32 * MiB)
    arrays = [Array(cuda) for _ in range(6)]
    assert spill_files() == []
    arrays += [Array(cuda) for _ in range(10)]
    [file] = spill_files()
    for array in arrays:
        array.free()
    wait_until(lambda: os.stat(file).st_blocks * 512 < MiB)


def test_clean_chunks_are_not_written_again(cuda):
    arrays = overflow(cuda)
    for array in arrays * 2:
        array.check()
    moved = settle().moved
    assert moved.to_spill <= sum(array.size for array in arrays)
    assert moved.from_spill > 0


def change_here_and_there(cuda, arrays, changes, rounds=2):
    """Returns the share of the bytes read from the disk that was written to it meanwhile."""
    chance = random.Random(0)
    for array in arrays:
        array.check()
    before, made = settle().moved, []
    for array in arrays * rounds:
        array.launch("add", 0)
        for _ in range(changes):
            words = chance.choice([1, 1000, 40_000])
            first = chance.choice([0, array.words - words, chance.randrange(array.words - words)])
            cuda.launch("add", array.pointer + 4 * first, words, 1)
            made.append((array, first, words))
    after = settle().moved
    # A change that was lost shows once all of them are undone.
    for array, first, words in made:
        cuda.launch("add", array.pointer + 4 * first, words, 2**32 - 1)
    for array in arrays:
        array.check()
    return (after.to_spill - before.to_spill) / (after.from_spill - before.from_spill)


@pytest.mark.both_drivers
@pytest.mark.parametrize(("size", "chunk_size"), [(4, "2M"), (6, "8M"), (14, "8M")])
def test_only_what_has_changed_is_written_again(cuda, size, chunk_size):
    start(device="32M", host_room=48 * MiB, chunk_size=chunk_size)
    arrays = [Array(cuda, size * MiB, seed=seed) for seed in range(160 // size)]
    change_here_and_there(cuda, arrays, changes=1, rounds=1)
    assert 0 < change_here_and_there(cuda, arrays, changes=2) < 0.4


def test_code_is_loaded_only_once_the_host_tier_has_made_room(cuda):
    start(device="16M", host_room=128 * MiB, chunk_size="2M")
    arrays, code, taken = [Array(cuda, seed=seed) for seed in range(44)], ptx(), []
    slack = host.usage().host.limit // 32
    for _ in range(8):
        # As each of a library's loads does.
        taken.append(mmap.mmap(-1, slack // 2, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        cuda.cuModuleLoadData(OUT, code)
        host.observe()
        usage = host.usage().host
        assert usage.limit - usage.used > 0.9 * slack
    for array in arrays:
        array.check()


def fill_up(cuda):
    arrays, pointer = [], OUT()
    while cuda.status.cuMemAlloc_v2(pointer, 4 * MiB) == Status.SUCCESS:
        arrays.append(Array(cuda, seed=len(arrays), pointer=pointer.value))
        assert len(arrays) < 40
    # With every tier full to the brim, the process's own growth would leave no room to page in.
    for _ in range(2):
        arrays.pop().free()
    for array in arrays:
        array.check()
    return gpu.take_refusal()


def test_a_limit_on_file_size_is_a_refusal_and_no_signal(cuda):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    start(device="16M", host_room=32 * MiB)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MiB, 16 * MiB))
    assert "File too large" in fill_up(cuda)


def allocate_on_a_full_disk(cuda):
    start(device="16M", host_room=32 * MiB)
    set_fault("full")
    assert "No space left on device" in fill_up(cuda)
    set_fault("none")
    Arrays(cuda, count=4, size=4 * MiB).check_all()


def test_a_full_disk_is_a_refusal_at_allocation(on_failing_disk):
    on_failing_disk(allocate_on_a_full_disk)


def page_through(cuda, fault):
    set_fault(fault)
    for array in overflow(cuda):
        array.check()
    assert settle().moved.from_spill > 0
    assert disk("faults_made").value > 0 or fault == "no direct I/O"  # It may have none anyway.
    assert said() == ""


@pytest.mark.parametrize("fault", ["short transfers", "interruptions", "no direct I/O"])
def test_an_awkward_disk_goes_unnoticed(on_failing_disk, fault):
    on_failing_disk(page_through, fault=fault)


def heal():
    wait_until(lambda: disk("faults_made").value >= 3)
    set_fault("none")


def outlast(cuda, fault):
    arrays = overflow(cuda)
    for array in arrays:
        array.add()

    set_fault(fault)
    healer = Background(cuda, heal)
    for array in arrays:
        array.check()
    healer.result()
    assert "spill file" in said()
    settle()


@pytest.mark.parametrize("fault", ["write fails", "write tears", "read fails", "read corrupts"])
def test_a_passing_fault_is_reported_and_loses_nothing(on_failing_disk, fault):
    on_failing_disk(outlast, fault=fault)


def outlast_while_changing_little(cuda):
    arrays = overflow(cuda)
    for array in arrays * 2:
        array.check()

    set_fault("write tears")
    healer = Background(cuda, heal)
    change_here_and_there(cuda, arrays, changes=2)
    healer.result()


def test_a_torn_write_of_a_part_loses_nothing(on_failing_disk):
    on_failing_disk(outlast_while_changing_little)


def succumb(cuda, fault, cause):
    if fault == "write is lost":
        set_fault(fault)
    arrays = overflow(cuda, stall_timeout=3)
    set_fault(fault)
    with pytest.raises(CudaError):
        for array in arrays * 2:
            array.add()
            array.check()
    [cancellation] = [line for line in said().splitlines() if "cancelled" in line]
    assert cause in cancellation
    assert "Raise --" not in cancellation
    assert cuda.status.cuCtxSynchronize() not in (Status.SUCCESS, Status.OUT_OF_MEMORY)
    assert cuda.counter("faults") == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("write fails", "Input/output error"),
        ("write is lost", "other bytes than were written"),
        ("read fails", "Input/output error"),
        ("read corrupts", "other bytes than were written"),
        ("read ends early", "cannot read the spill file"),
    ],
)
def test_a_lasting_fault_ends_in_an_error_that_names_it(on_failing_disk, fault, cause):
    on_failing_disk(succumb, fault=fault, cause=cause)


@pytest.mark.parametrize("room_mib", [44, 48, 54])
@pytest.mark.maps_host
def test_a_call_that_takes_all_of_memory_gets_it_from_the_disk(cuda, room_mib):
    """Each small launch holds the operands of those before it, as far as they fit."""
    start(device="16M", host_room=room_mib * MiB, chunk_size="2M", stall_timeout=24)
    arrays = [Array(cuda, 22 * MiB, seed=index) for index in range(4)]
    for array in arrays * 3:
        cuda.launch("add", array.pointer, 1, 0, grid=1, block=1)
    for array in arrays:
        array.check()


@pytest.fixture
def on_overcommitted_disk(run, stand_in):
    env = {"LD_PRELOAD": stand_in("overcommitted_disk", "libovercommitted_disk.so")}
    return lambda function, **keywords: run(function, keywords=keywords, env=env)


def set_disk_size(size):
    ctypes.c_long.in_dll(ctypes.CDLL(None), "disk_size").value = size


def allocate_all_and_then_write(cuda):
    start(device="16M", host_room=32 * MiB, stall_timeout=12)
    set_disk_size(32 * MiB)
    pointers, pointer = [], OUT()
    while len(pointers) < 40 and cuda.status.cuMemAlloc_v2(pointer, 4 * MiB) == Status.SUCCESS:
        pointers.append(pointer.value)
    assert "--spill-dir with more space" in gpu.take_refusal()
    for _ in range(2):  # As in fill_up.
        cuda.free(pointers.pop())
    for array in [Array(cuda, seed=seed, pointer=at) for seed, at in enumerate(pointers)]:
        array.check()
    assert settle().moved.from_spill > 0


def test_a_disk_that_only_pretends_to_reserve_is_not_promised_twice(on_overcommitted_disk):
    on_overcommitted_disk(allocate_all_and_then_write)


def rewrite_on_a_disk_that_others_filled(cuda, whole):
    arrays = overflow(cuda, stall_timeout=12)
    for array in arrays:
        array.check()
    [file] = spill_files()
    set_disk_size(os.stat(file).st_blocks * 512)
    if whole:
        for array in arrays * 2:
            array.add()
    else:
        change_here_and_there(cuda, arrays, changes=2)
    assert disk("writes_refused").value > 0
    assert cuda.status.cuMemAlloc_v2(OUT, 28 * MiB) == Status.OUT_OF_MEMORY
    for array in arrays:
        array.check()


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "in parts"])
def test_data_can_be_rewritten_on_a_full_disk_that_copies_on_write(on_overcommitted_disk, whole):
    on_overcommitted_disk(rewrite_on_a_disk_that_others_filled, whole=whole)
