"""Memory counts as the pages that it takes, and each of those once."""

from pathlib import Path

import pytest

SMALL_PAGES = {"NUMPY_MADVISE_HUGEPAGE": 0}


@pytest.mark.alone
@pytest.mark.parametrize(("count", "mib"), [(1, 2048), (3, 150), (1000, 1)])
def test_untouched_zeros_cost_no_disk_and_take_no_room_from_other_arrays(hosted, count, mib):
    code = f"""
        tables = [np.zeros({mib} * MIB, np.uint8) for _ in range({count})]
        for table in tables:
            table[MIB // 2 :: 2 * MIB] = 1
        x = array(64)
        assert all(table[MIB // 2] == 1 and table[-1] == 0 for table in tables)
        assert usage().spill.peak == 0
    """
    assert hosted(code, env=SMALL_PAGES).stderr == ""


def test_a_sparse_table_stays_in_ram_while_full_arrays_move(hosted):
    code = """
        table, x = np.zeros(2048 * MIB, np.uint8), array(128)
        table[:: 2 * MIB] = 1
        assert make_room(140 * MIB)
        # The room is there once about half of x has moved, from its start on.
        assert is_in_file(x[: x.size // 4]) and not is_in_file(table)
        squeeze()
        assert table[:: 2 * MIB].all() and table.sum() == 1024
    """
    assert hosted(code, env=SMALL_PAGES).written_mib < 400


@pytest.mark.alone
@pytest.mark.parametrize(("count", "mib"), [(1, 1024), (8, 100), (600, 1)])
def test_zeros_that_are_then_filled_keep_the_budget(hosted, count, mib):
    outcome = hosted(f"""
        tables = [np.zeros({mib} * MIB, np.uint8) for _ in range({count})]
        for table in tables:
            table += 3
        assert all(is_all(table, 3) for table in tables)
    """)
    assert outcome.peak_rss_mib < 1.05 * 256


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
def test_under_a_small_budget_zeros_get_huge_pages_only_as_far_as_they_fit(hosted):
    """Beyond that, they could be filled faster than a thread can be paused."""
    code = """
        def in_huge_pages(x):
            total = 0
            for line in Path("/proc/self/smaps").read_text().splitlines():
                if ":" not in line.split()[0]:
                    start, end = (int(word, 16) for word in line.split()[0].split("-"))
                elif line.startswith("VmFlags:") and "hg" in line.split():
                    first = x.ctypes.data
                    total += max(min(end, first + x.nbytes) - max(start, first), 0)
            return round(total / MIB)

        filled = np.zeros(250 * MIB, np.uint8)
        filled[:] = 1
        fitting = np.zeros(250 * MIB, np.uint8)
        assert in_huge_pages(filled) == in_huge_pages(fitting) == 250
        assert in_huge_pages(np.zeros(400 * MIB, np.uint8)) == 0
        del filled, fitting
        assert 250 < in_huge_pages(np.zeros(4096 * MIB, np.uint8)) < 512
    """
    hosted(code, budget="1G")


def test_zeros_keep_the_budget_under_an_allocator_that_fills_them(hosted, library):
    code = "assert not np.zeros(768 * MIB, np.uint8)[:: 16 * MIB].any()"
    assert hosted(code, env={"LD_PRELOAD": library("eager_calloc")}).peak_rss_mib < 1.05 * 256


def test_zeros_that_could_go_nowhere_are_refused_at_once(hosted):
    code = "with contextlib.suppress(MemoryError): sys.exit(np.zeros(1024 * MIB, np.uint8).size)"
    assert "cannot allocate 1.00 GiB" in hosted(code, "--spill-budget", "512M").stderr


def test_cached_pages_that_forks_share_count_once(hosted):
    code = """
        x = np.empty(600 * MIB, np.uint8)[: 250 * MIB]
        x[:] = 1
        for _ in range(3):
            for _ in range(4):
                if os.fork() == 0:
                    is_all(x, 1)
                    time.sleep(0.3)
                    os._exit(0)
            for _ in range(4):
                os.wait()
        assert 250 * MIB < usage().host.peak < 450 * MIB, usage().host.peak / MIB
    """
    hosted(code, budget="512M")


def test_cached_pages_that_the_parent_has_let_go_count_in_one_fork(hosted):
    code = """
        x = np.empty(1200 * MIB, np.uint8)[: 200 * MIB]
        x[:] = 1
        for _ in range(3):
            if os.fork() == 0:
                while is_all(x, 1) and os.getppid() != 1:
                    time.sleep(0.1)
                os._exit(0)
        del x
        time.sleep(1)
        # Up to 128 MiB more of the array are read ahead.
        wait_until(lambda: 200 * MIB < usage().host.used < 420 * MIB)
        import psutil
        for child in psutil.Process().children():
            child.kill()
    """
    hosted(code, budget="1G")
