"""Each row of the table in docs/libraries.md: what pages, what only counts, and what to set."""

import re
import textwrap
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/libraries.md"
ROWS = set()


def row(name):
    ROWS.add(name)
    return lambda test: test


def test_the_table_has_the_rows_that_are_tested():
    table = re.search(r"^\| Library \|.*\n.*\n((?:\|.*\n)+)", PAGE.read_text(), re.M)[1]
    assert sorted(line.split("|")[1].strip() for line in table.splitlines()) == sorted(ROWS)


@pytest.fixture
def pages(watched):
    """The program's data is larger than its budget."""

    def check(code, mib=256):
        spilled = f"\nassert usage().spill.peak > {mib} * MIB // 2"
        outcome = watched(textwrap.dedent(code) + spilled, budget=f"{mib}M")
        assert mib / 4 < outcome.peak_mib < 1.05 * mib

    return check


@row("NumPy")
def test_numpy(pages, only_counts):
    pages("assert is_all(array(300, 3), 3)")
    objects = "x = np.empty(10**5, object)\nfor i in range(x.size): x[i] = bytes(5000)"
    assert "such as Python objects" in only_counts(objects)


@row("pandas")
def test_pandas(pages, only_counts):
    pages("""
        import pandas as pd
        words = pd.Series(["x" * 100] * 1000, dtype="string[pyarrow]").repeat(1500)
        table = pd.DataFrame({"word": words.array, "number": array(150)[: len(words)]}, copy=False)
        numbers = pd.Series(array(150, 2), copy=False)
        assert table.word.str.len().sum() == 150_000_000 and numbers.max() == 2
    """)
    objects = """
        import pandas as pd
        pd.Series(range(10**6)).map(lambda _: bytes(500))
    """
    assert "such as Python objects" in only_counts(objects)


@row("Arrow")
def test_arrow(pages, only_counts):
    code = """
        import pyarrow as pa, pyarrow.compute as pc
        column = pa.chunked_array([pa.repeat(2, 4 * MIB) for _ in range(12)])
        time.sleep(0.2)
        assert pc.sum(column).as_py() == 96 * MIB
    """
    pages(code)
    advice = only_counts(code, env={"ARROW_DEFAULT_MEMORY_POOL": "mimalloc"})
    assert re.search("Arrow holds .* ARROW_DEFAULT_MEMORY_POOL=system", advice)


@row("PyTorch on the CPU")
def test_pytorch(pages):
    pytest.importorskip("torch")
    code = """
        import oversub, torch
        x = torch.full((64 * MIB,), 2, dtype=torch.int64)
        assert x.sum() == 128 * MIB
        shared = torch.ones(16 * MIB).share_memory_()
        def counted():
            parts = {part.name: part.size for part in oversub.stats().breakdown[-1].parts}
            return parts.get("shared and driver pages", 0)
        # Pages that are mapped during a scan of shared memory count from the next one.
        wait_until(lambda: counted() >= 63 * MIB)
    """
    pages(code, mib=448)


@row("SciPy, scikit-learn")
def test_scipy_and_scikit_learn(pages):
    code = """
        from scipy import sparse
        from sklearn.dummy import DummyRegressor
        from sklearn.model_selection import cross_val_score
        x = np.ones((600, MIB // 8))
        halves = [(np.arange(start, start + 100), np.arange(8)) for start in (0, 500)]
        scores = cross_val_score(DummyRegressor(), x, np.ones(600), cv=halves, n_jobs=2)
        assert scores.tolist() == [1, 1]
        assert sparse.csr_array(np.eye(1, 600)).dot(x).sum() == MIB // 8
    """
    pages(code, mib=576)


@row("joblib")
def test_joblib(pages, only_counts, ram_folder):
    code = """
        from joblib import Parallel, delayed
        x = array(360)
        assert Parallel(2)(delayed(np.sum)(x) for _ in range(2)) == [x.size] * 2
    """
    pages(code, mib=320)
    advice = only_counts(code, env={"JOBLIB_TEMP_FOLDER": ram_folder, "OVERSUB_GRACE_PERIOD": 1})
    assert re.search(f"joblib holds .* in {ram_folder}/.* JOBLIB_TEMP_FOLDER", advice)


@row("`multiprocessing.shared_memory`")
def test_shared_memory(only_counts, hosted, tmp_path):
    advice = only_counts("""
        from multiprocessing.shared_memory import SharedMemory
        blocks = []
        try:
            for _ in range(20):
                blocks.append(block := SharedMemory(create=True, size=20 * MIB))
                np.frombuffer(block.buf, np.uint8).fill(1)
                block.close()
            time.sleep(30)
        finally:
            for block in blocks:
                block.unlink()
    """)
    assert re.search("Shared memory holds .* in /dev/shm.* numpy.memmap", advice)
    cured = hosted(f"""
        x = np.memmap({str(tmp_path / "shared")!r}, np.uint8, "w+", shape=400 * MIB)
        os.unlink(x.filename)
        x.fill(1)
        assert usage().host.peak < 64 * MIB
    """)
    assert cured.stderr == ""


@row("DuckDB")
def test_duckdb(only_counts, watched, tmp_path):
    code = f"""
        import duckdb
        db = duckdb.connect(config=dict(threads=2, temp_directory={str(tmp_path)!r}))
        db.sql("set enable_progress_bar = false")
        db.sql(os.environ["FIRST"])
        db.sql("create table t as select i, hash(i) a, hash(i + 1) b from range(15000000) r(i)")
        assert db.sql("select count(*), max(i) from t").fetchall() == [(15000000, 14999999)]
    """
    advice = only_counts(code, env={"FIRST": "select 1"})
    assert "Python objects" not in advice
    cure = re.search(r"DuckDB holds .* run (SET memory_limit = '\w+')", advice)[1]
    assert watched(code, env={"FIRST": cure}).peak_mib < 256


@row("Polars")
def test_polars(only_counts, watched, tmp_path):
    query = f"""
        import polars as pl
        source, result = {str(tmp_path / "source")!r}, {str(tmp_path / "result")!r}
        numbers = pl.LazyFrame().select(a=pl.int_range(8_000_000))
        numbers.sink_parquet(source, compression="uncompressed")
        query = pl.scan_parquet(source).with_columns(
            (pl.col("a") * factor).alias(str(factor)) for factor in range(2, 7)
        )
        total = 6 * sum(range(8_000_000))
    """
    threads = {"POLARS_MAX_THREADS": 2}
    advice = only_counts(query + "    table = query.collect(); time.sleep(30)", env=threads)
    assert re.search(r'Polars holds .* collect\(engine="streaming"\) .* sink_parquet\(\)', advice)
    cures = """
        assert query.sum().collect(engine="streaming")["6"].item() == total
        query.sink_parquet(result, compression="lz4")
        assert pl.scan_parquet(result).select(pl.sum("6")).collect().item() == total
    """
    assert watched(query + cures, env=threads).peak_mib < 256
