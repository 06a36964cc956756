"""Arrays larger than the host budget, in real processes."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from oversub.runtime import host_arrays


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def test_one_array_of_eight_times_the_budget(hosted):
    outcome = hosted("""
        x = np.arange(2048 * MIB // 8)
        x += 1
        assert x.sum() == len(x) * (len(x) + 1) // 2
    """)
    assert outcome.peak_rss_mib < 1.05 * 256
    assert outcome.stderr.count("spilling") == 1


def test_ten_thousand_arrays_need_few_descriptors_and_mappings(hosted):
    code = """
        arrays = [array(1, i) for i in range(10_000)]
        del arrays[::2]
        assert all(x[0] == x[-1] == 2 * i + 1 for i, x in enumerate(arrays))
        assert len(open("/proc/self/maps").readlines()) < 2000
    """
    assert hosted(code, budget="1250M", ulimit="-n 64").peak_rss_mib < 1.05 * 1250


def test_several_writing_threads(hosted):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def work(i):
            x = array(384, i)
            x += 1
            return x
        with ThreadPoolExecutor(6) as pool:
            assert all(is_all(x, i + 1) for i, x in enumerate(list(pool.map(work, range(6)))))
    """
    assert hosted(code, budget="512M").peak_rss_mib < 1.05 * 512


def test_pages_are_not_left_in_the_cache(hosted):
    hosted("""
        x = array(1024)
        flags = np.zeros(x.nbytes // 4096, np.uint8)
        start, size = ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes)
        assert ctypes.CDLL(None).mincore(start, size, ctypes.c_void_p(flags.ctypes.data)) == 0
        assert 0 < (flags & 1).sum() * 4096 < 256 * MIB
    """)


def test_what_fits_never_touches_the_disk(hosted):
    code = """
        for i in range(20):
            assert is_all(array(120, i) + 1, i + 1)
        assert usage().spill.peak == 0
    """
    assert hosted(code, budget="512M").stderr == ""


def test_arrays_that_are_not_filled_yet_count_in_full(hosted):
    outcome = hosted("""
        arrays = [np.empty(64 * MIB, np.uint8) for _ in range(8)]
        assert usage().spill.used >= 6 * 64 * MIB
        for x in arrays:
            x.fill(3)
        assert all(is_all(x, 3) for x in arrays)
    """)
    assert outcome.peak_rss_mib < 1.05 * 256


def test_a_freed_array_gives_its_disk_back_and_is_not_written(hosted):
    hosted("""
        def io(name):
            return int(open("/proc/self/io").read().split(f"\\n{name}: ")[1].split()[0])
        x = np.empty(1024 * MIB, np.uint8)
        x[: 48 * MIB] = 1
        del x
        assert usage().spill.used == 0
        wait_until(lambda: not spill_files())
        assert io("cancelled_write_bytes") > 0
    """)


@pytest.mark.parametrize(
    "code",
    [
        "x = b'ab' * (256 * MIB); assert x.count(b'b') == 256 * MIB",
        "x = [None] * (64 * MIB); assert x.count(None) == 64 * MIB",
        "x = bytearray()\nfor i in range(512): x += bytes([i % 256]) * MIB\n"
        "assert list(x[::MIB]) == 2 * list(range(256))",
        "x = np.zeros(512 * MIB, np.uint8); x[::4096] += 1; assert x.sum() == x.size // 4096",
        "x = np.arange(48 * MIB)[::-1].copy(); x.resize(64 * MIB); assert x[0] == 48 * MIB - 1",
    ],
    ids=["bytes", "list", "growing bytearray", "zeros", "resize"],
)
def test_any_large_malloc(hosted, code):
    assert hosted(code).peak_rss_mib < 1.05 * 256


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(
            "import torch; x = torch.ones(512 * MIB); x.mul_(2); assert x.min() == x.max() == 2",
            marks=needs("torch"),
            id="torch",
        ),
        pytest.param(
            "import pandas as pd; t = pd.DataFrame({k: array(192, k) for k in range(6)})\n"
            "assert [t[k].max() for k in t] == list(range(6))",
            marks=needs("pandas"),
            id="pandas",
        ),
        pytest.param(
            "import pyarrow as pa, pyarrow.compute as pc; x = pa.array(array(128))\n"
            "ys = [pc.add(x, i) for i in range(16)]\n"
            "assert [pc.max(y).as_py() for y in ys] == list(range(1, 17))",
            marks=needs("pyarrow"),
            id="arrow",
        ),
    ],
)
def test_libraries(hosted, code):
    assert hosted(code, budget="1536M").peak_rss_mib < 1.05 * 1536


@pytest.mark.parametrize("read", ["np.fromfile(path, np.uint8)", "open(path, 'rb').read()"])
def test_one_long_read(hosted, tmp_path, read):
    path = tmp_path / "data"
    with path.open("wb") as file:
        file.seek((1 << 30) + 4)
        file.write(b"end")
    code = f"path = {str(path)!r}; x = {read}; assert bytes(x[1 << 30:]) == bytes(4) + b'end'"
    assert hosted(code).peak_rss_mib < 1.05 * 256


@pytest.mark.parametrize("forks", [False, True])
def test_seeded_churn_while_the_budget_moves(hosted, library, forks):
    seed = int(os.environ.get("CHURN_SEED", 1))
    code = f"""
        import itertools, mmap, threading
        def come_and_go():
            while True:
                with mmap.mmap(-1, 112 * MIB, mmap.MAP_PRIVATE) as unmovable:
                    np.frombuffer(unmovable, np.uint8).fill(1)
                    time.sleep(0.2)
                time.sleep(0.2)
        threading.Thread(target=come_and_go, daemon=True).start()
        assert ctypes.CDLL({library("churn")!r}).churn({seed}, 4, 200, {forks}) == 0
        assert usage().spill.peak > 0
    """
    hosted(code, budget="384M")


def test_children_run_without_the_preload(hosted):
    code = """
        import subprocess
        assert "liboversub_malloc" in open("/proc/self/maps").read()
        maps = subprocess.check_output(["cat", "/proc/self/maps"], text=True)
        assert "liboversub" not in maps and "libm.so" in maps
        assert os.environ["LD_PRELOAD"] == "libm.so.6"
    """
    hosted(code, env={"LD_PRELOAD": "libm.so.6"})


def test_the_preload_works_from_a_folder_with_a_space_and_needs_only_libc(tmp_path, monkeypatch):
    (tmp_path / "my venv").mkdir()
    copy = tmp_path / "my venv" / host_arrays._LIBRARY.name
    shutil.copy(host_arrays._LIBRARY, copy)
    monkeypatch.setattr(host_arrays, "_LIBRARY", copy)
    command = [sys.executable, "-c", "print(open('/proc/self/maps').read())"]
    maps = subprocess.check_output(command, env=host_arrays.launch_environment({}), text=True)
    assert str(copy) in maps
    assert "libstdc++" not in maps


def test_the_example(hosted):
    path = Path(__file__).parents[2] / "examples/larger_than_memory.py"
    code = f"import runpy; runpy.run_path({str(path)!r})"
    outcome = hosted(code, budget="1G", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "made 4 GiB of samples with numpy" in outcome.stdout
    assert float(outcome.stdout.split("largest error ")[1].split()[0]) < 0.002
    assert outcome.peak_rss_mib < 1.05 * 1024
