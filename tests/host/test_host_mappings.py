"""Memory keeps the meaning that the program gave it, in RAM and in a file."""

import os
import textwrap

import pytest
from support.hosted import IO_URING

# `x` is in a file once `settle()` has been called.
KINDS = {
    "moved": "x, settle = array(64), squeeze",
    "born in a file": "x, settle = array(320), squeeze",
    "forked": "x, settle = array(320), squeeze\nos.fork() or os._exit(0)\nos.wait()",
}

C_HEAP = """
import mmap
for name in ("malloc", "realloc"):
    getattr(libc, name).restype = ctypes.c_void_p
libc.malloc_usable_size.restype = ctypes.c_size_t

def malloc(size, value=1):
    block = ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size)))
    ctypes.memset(block, value, min(size, 100 * MIB))
    return block

def later_arrays_are_intact():
    maps = [mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE) for _ in range(12)]
    arrays = [np.frombuffer(each, np.int64) for each in maps] + [array(20) for _ in range(20)]
    for each in arrays:
        each.fill(9)
    squeeze()
    return all(is_all(each, 9) for each in 2 * arrays)
"""


@pytest.fixture(params=KINDS)
def with_array(request, hosted):
    setup = f"import mmap\n{KINDS[request.param]}\npages = whole_pages(x)[4096 : 40 * MIB]\n"
    return lambda code: hosted(setup + textwrap.dedent(code))


@pytest.mark.parametrize("size", [96 << 20, 600 << 20], ids=["moved", "born in a file"])
@pytest.mark.parametrize("free", ["libc.free", "libc['__libc_free']", "unseen_free"])
def test_a_block_can_be_freed_by_any_route(hosted, size, free):
    code = f"""
block = malloc({size})
squeeze()
assert usage().spill.used > 0
{free}(block)
assert later_arrays_are_intact()
y = array(300)
wait_until(lambda: usage().spill.used < 340 * MIB)
"""
    hosted(C_HEAP + code, late="unseen_free = libc['free']" if free == "unseen_free" else None)


def test_a_small_block_in_a_file_can_be_freed_through_an_address_taken_before_start(hosted):
    code = """
blocks = [malloc(MIB, index % 100) for index in range(400)]
assert mapping_of(blocks[-1].value)[1]
for block in blocks[-100::2]:
    unseen_free(block)
assert later_arrays_are_intact()
for index in range(301, 400, 2):
    assert ctypes.string_at(blocks[index], MIB) == bytes([index % 100]) * MIB
"""
    hosted(C_HEAP + code, late="unseen_free = libc['free']")


@pytest.mark.parametrize("size", [200_001, 96_000_001, 600_000_001])
def test_realloc_keeps_every_usable_byte(hosted, size):
    code = f"""
block = malloc({size})
usable = libc.malloc_usable_size(block)
ctypes.memset(block.value + usable - 8192, 3, 8192)
squeeze()
assert libc.malloc_usable_size(block) == usable
larger = libc.realloc(block, ctypes.c_size_t(usable + 20 * MIB))
assert ctypes.string_at(larger + usable - 8192, 8192) == b"\\3" * 8192
"""
    hosted(C_HEAP + code)


@pytest.mark.parametrize("call", ["libc.madvise(", "libc.syscall(28, "])
def test_discarded_pages_read_as_zeros(with_array, call):
    with_array(f"""
        settle()
        assert is_in_file(x) and {call}*span(pages), mmap.MADV_DONTNEED) == 0
        assert not pages.any() and x[0] == x[-1] == 1
        pages[::4096] = 2
        assert libc.madvise(*span(pages[-4096:]), mmap.MADV_FREE) == 0
        squeeze()
        assert is_all(array(320), 1) and pages[:-4096].sum() == 2 * (pages.size // 4096 - 1)
    """)


@pytest.mark.parametrize(("protection", "rights"), [(0, "---"), (1, "r--")])
def test_protection_lasts(with_array, protection, rights):
    with_array(f"""
        part = pages[: 3 * MIB]
        assert libc.mprotect(*span(part), {protection}) == 0
        x[4 * MIB :] += 0
        for step in (settle, lambda: os.fork() or os._exit(0), squeeze):
            step()
            assert mapping_of(part.ctypes.data)[0].startswith({rights!r})
        assert is_in_file(x)
        assert libc.mprotect(*span(part), 3) == 0 and is_all(x, 1)
    """)


def test_locked_pages_stay_locked_and_the_rest_moves(with_array):
    with_array("""
        def locked():
            return Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0]
        assert libc.mlock(*span(pages[:8192])) == 0
        pages[:8192].view(np.int64)[:] = 1
        for step in (settle, lambda: os.fork() or os._exit(0), squeeze):
            step()
            assert locked() == "8" and mapping_of(pages.ctypes.data)[0] == "rw-p"
        assert is_in_file(x) and is_all(x, 1)
    """)


def test_scattered_locks_do_not_hold_an_array_in_the_cache(hosted):
    outcome = hosted("""
        x = np.empty(768 * MIB, np.uint8)
        for at in range(0, x.size, 3 * MIB):
            assert libc.mlock(*span(x[at : at + 1])) == 0
            x[at : at + 3 * MIB] = 1
        flags = np.zeros(x.size // 4096, np.uint8)
        assert libc.mincore(*span(x), span(flags)[0]) == 0
        assert (flags & 1).sum() * 4096 < 256 * MIB and is_all(x, 1)
    """)
    assert outcome.peak_rss_mib < 1.05 * 256


@pytest.mark.parametrize("x", ["array(512)", "np.zeros(512 * MIB, np.uint8)"])
@pytest.mark.parametrize("lock", ["libc.mlock(*span(x))", "libc.mlockall(1)"])
def test_locking_more_than_the_budget_fails(hosted, lock, x):
    outcome = hosted(f"x = {x}; assert {lock} == -1 and ctypes.get_errno() == 12")
    assert "cannot lock" in outcome.stderr
    assert outcome.peak_rss_mib < 1.05 * 256


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to lock memory")
def test_a_refusal_under_mlockall_names_it(hosted):
    code = """
        assert libc.mlockall(2) == 0
        with contextlib.suppress(MemoryError):
            sys.exit(array(512).size)
    """
    assert "mlockall keeps all new memory locked" in hosted(code).stderr


def test_advice_on_forks_lasts(with_array):
    with_array("""
        left_out, wiped = pages[:MIB], pages[MIB : 2 * MIB]
        assert libc.madvise(*span(left_out), mmap.MADV_DONTFORK) == 0
        assert libc.madvise(*span(wiped), 18) == 0  # MADV_WIPEONFORK
        settle()
        if os.fork() == 0:
            is_there = mapping_of(left_out.ctypes.data + MIB - 1) == ("rw-p", True)
            os._exit(is_there or bool(wiped.any()))
        assert os.wait()[1] == 0 and is_in_file(x) and is_all(x, 1)
    """)


@pytest.mark.parametrize(
    "fork", ["syscall(57)", "syscall(56, ctypes.c_long(17), None, None, None, None)", "_Fork()"]
)
def test_a_fork_that_runs_no_handlers_has_its_own_copy(with_array, fork):
    with_array(f"""
        settle()
        holding_the_gil, middle = ctypes.PyDLL(None), x.size // 2
        if holding_the_gil.{fork} == 0:
            x[middle] += 1
            os._exit(int(x[middle]))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 2 and x[middle] == 1
    """)


def test_a_fork_that_runs_no_handlers_does_not_wait_for_the_governor(hosted):
    hosted("""
        import functools, operator
        holding_the_gil = ctypes.PyDLL(None)
        # No Python runs between the two calls, so the governor has asked for the GIL by the second.
        steps = [functools.partial(holding_the_gil.usleep, 600_000), holding_the_gil._Fork]
        if list(map(operator.methodcaller("__call__"), steps))[1] == 0:
            signal.alarm(10)
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_a_mapping_that_the_program_puts_in_an_array_stays_its_own(with_array):
    with_array("""
        import tempfile
        file = tempfile.TemporaryFile(buffering=0)
        file.truncate(MIB)
        part = pages[:MIB]
        libc.mmap(*span(part), 3, mmap.MAP_SHARED | 0x10, file.fileno(), ctypes.c_long(0))
        for value, step in enumerate((settle, lambda: os.fork() or os._exit(0), squeeze)):
            step()
            part[:] = value
            assert os.pread(file.fileno(), MIB, 0) == bytes([value]) * MIB
    """)


DIRECT_FILE = """
import tempfile, threading
PIECE = 4 * MIB
with tempfile.NamedTemporaryFile(dir="/var/tmp") as source:
    source.write(bytes(PIECE) + b"\\1" * PIECE)
    source.flush()
    os.fsync(source.fileno())
    file = os.open(source.name, os.O_RDONLY | os.O_DIRECT)
long = ctypes.c_long
"""


def test_asynchronous_reads_arrive_in_an_array_that_moves(hosted):
    code = """
context = ctypes.c_ulong()
assert libc.syscall(206, 64, ctypes.byref(context)) == 0
for attempt in range(4):
    x = array(100)
    pages = whole_pages(x)[: 24 * PIECE]
    blocks, events = np.zeros((24, 8), np.uint64), np.zeros((24, 4), np.int64)
    blocks[:, 2], blocks[:, 4] = file << 32, PIECE
    blocks[:, 3] = pages.ctypes.data + PIECE * np.arange(24)
    pointers, value = blocks.ctypes.data + 64 * np.arange(24), 0
    (mover := threading.Thread(target=squeeze)).start()
    while mover.is_alive():
        blocks[:, 5] = PIECE * (value := 1 - value)
        assert libc.syscall(209, context, long(24), span(pointers)[0]) == 24
        assert libc.syscall(208, context, long(24), long(24), span(events)[0], None) == 24
        assert is_all(pages[::4096], value)
    squeeze()
    assert is_in_file(x)
"""
    hosted(DIRECT_FILE + code)


def test_a_call_that_submits_to_io_uring_and_waits_is_not_cut_short(hosted):
    code = """
table = np.zeros(2048 * MIB, np.uint8)  # Zeros that could overrun have the program throttled.
target = whole_pages(array(16))[:PIECE]
entries[:32] = struct.pack("BBHiQQII", 22, 0, 0, file, PIECE, target.ctypes.data, PIECE, 0)
for count in range(1, 2000):
    struct.pack_into("I", queues, parameters[11], count)
    assert libc.syscall(426, ring, 1, 1, 1, None, long(0)) == 1
    assert struct.unpack_from("I", queues, parameters[21]) == (count,)
    struct.pack_into("I", queues, parameters[20], count)
"""
    if hosted(DIRECT_FILE + IO_URING + code).stdout:
        pytest.skip("needs io_uring")


def test_a_buffer_that_io_uring_has_registered_gets_its_bytes_after_a_fork(hosted):
    code = """
x = array(320)
os.fork() or os._exit(0)
os.wait()
target = whole_pages(x)[:PIECE]
assert libc.syscall(427, ring, 0, (ctypes.c_size_t * 2)(target.ctypes.data, PIECE), 1) == 0
squeeze()
entries[:32] = struct.pack("BBHiQQII", 4, 0, 0, file, PIECE, target.ctypes.data, PIECE, 0)
struct.pack_into("I", queues, parameters[11], 1)
assert libc.syscall(426, ring, 1, 1, 1, None, long(0)) == 1
assert struct.unpack_from("i", queues, parameters[25] + 8)[0] == PIECE, queues[64:80]
assert is_all(target, 1)

assert libc.syscall(427, ring, 1, None, 0) == 0
wait_until(lambda: squeeze() or mapping_of(target.ctypes.data)[0] == "rw-s")
assert is_all(target, 1)
"""
    if hosted(DIRECT_FILE + IO_URING + code).stdout:
        pytest.skip("needs io_uring")
