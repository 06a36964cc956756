"""An error names a library for the pages that it holds, wherever in the budget it holds them."""

import re

import pytest

GROW = """
    kept = []
    while True:
        kept.append(bytes(5000))
"""


def test_a_library_that_is_only_in_use_is_not_named(hosted):
    code = """
    import duckdb, mmap, polars as pl
    duckdb.sql("select sum(i) from range(1000000) r(i)").fetchall()
    pl.select(pl.int_range(1000000).sum())
    untouched, freed = mmap.mmap(-1, 1024 * MIB), mmap.mmap(-1, 100 * MIB)
    np.frombuffer(freed, np.uint8).fill(1)
    freed.close()
    """
    stderr = hosted(code + GROW, status=1).stderr
    assert "such as Python objects" in stderr
    assert "memory of its own" not in stderr


def test_a_refused_array_names_the_library_and_its_size(hosted):
    code = """
        import polars as pl
        column = pl.int_range(160 * MIB // 8, eager=True)
        array(200)
    """
    stderr = hosted(code, "--spill-budget", "0", status=1).stderr
    assert "cannot allocate 200 MiB" in stderr
    assert int(re.search(r"Polars holds (\d+) MiB", stderr)[1]) == pytest.approx(160, abs=16)


def test_a_library_in_other_processes_is_named(hosted):
    code = """
    import mmap
    ready, told = os.pipe()
    for _ in range(2):
        parent_ends, keeps_alive = os.pipe()
        if not os.fork():
            os.close(keeps_alive)
            memory = mmap.mmap(-1, 90 * MIB, mmap.MAP_PRIVATE)
            np.frombuffer(memory, np.uint8).fill(1)
            os.write(told, b".")
            os._exit(len(os.read(parent_ends, 1)))
        os.read(ready, 1)
    time.sleep(0.3)
    """
    stderr = hosted(code + GROW, status=1).stderr
    assert "Python's mmap module holds 180 MiB in 2 processes" in stderr


def test_any_other_library_is_named_by_its_file(hosted, library):
    code = f"ctypes.CDLL({library('failing_library')!r}).map_and_fill(400); time.sleep(30)"
    assert "libfailing_library.so holds" in hosted(code, status=75).stderr
