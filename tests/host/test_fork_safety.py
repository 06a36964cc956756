"""What oversub does in and around a fork must not disturb the program."""

import pytest
from support.puppets import MIB


@pytest.fixture
def driver():
    return "real"


@pytest.mark.parametrize("function", ["free_under_a_table_lock", "free_under_the_trace_lock"])
def test_a_free_under_our_locks_does_not_wait_for_one_that_a_fork_holds(stage, library, function):
    puppet = stage.launch("--trace", "job.trace")
    assert puppet(f"import ctypes; ctypes.CDLL({library('own_frees')!r}).{function}() & 1")


def test_a_fork_that_closes_every_descriptor_keeps_the_files_it_then_opens(stage):
    lost = stage.launch("--host-budget", "640M")("""
        def loses_a_file():
            if (pid := os.fork()) == 0:
                try:
                    os.closerange(3, 1024)
                    files = [os.open("/dev/zero", os.O_RDONLY) for _ in range(5)]
                    time.sleep(0.01)
                    os._exit(any(os.read(each, 1) != bytes(1) for each in files))
                finally:
                    os._exit(1)
            return os.waitpid(pid, 0)[1] != 0

        sum(loses_a_file() for _ in range(100))
    """)
    # A child can be kept from the processor for longer than our threads wait.
    assert lost <= 2


def test_forks_whose_page_tables_cannot_be_read_are_not_counted_in_full(stage):
    parent = stage.launch("--host-budget", "640M")
    parent("""
        import ctypes
        if os.geteuid() == 0:
            os.setuid(65534)
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE, which a change of user clears too.
        x = array(200)
        reader, writer = os.pipe()
        for _ in range(4):
            if os.fork() == 0:
                with contextlib.suppress(MemoryError):
                    os.read(reader, 1)
                    kept = objects(30)
                    signal.pause()
                os._exit(1)
    """)
    parent.wait_until("len(host.members()) > 1")
    before = parent("usage().host.used")
    parent("os.write(writer, b'four')")
    parent.wait_until(f"usage().host.used > {before} + 100 * MIB")
    assert parent("usage().host.peak") < 450 * MIB
    assert parent("(usage().spill.peak, usage().shortages)") == [0, 0]


def test_a_fork_can_read_the_holders_that_a_thread_of_its_parent_was_reading(stage):
    assert (
        stage.launch()("""
        import threading
        from oversub.runtime.attribution import breakdown

        inside, read = threading.Event(), breakdown.read_holders
        breakdown.read_holders = lambda: (inside.set(), signal.pause())
        threading.Thread(target=lambda: oversub.stats().holders, daemon=True).start()
        inside.wait()
        breakdown.read_holders = read
        if (pid := os.fork()) == 0:
            signal.alarm(20)
            oversub.stats().holders
            os._exit(0)
        os.waitpid(pid, 0)[1]
    """)
        == 0
    )
