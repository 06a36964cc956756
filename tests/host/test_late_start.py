"""After `oversub.start()`, host arrays page as they do under `oversub run`."""

import importlib.util

import pytest


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def test_arrays_of_any_thread_page_and_older_ones_stay_intact(hosted):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        x, text = array(768, 2), b"ab" * (200 * MIB)
        with ThreadPoolExecutor(1) as pool:
            y = pool.submit(array, 512, 3).result()
        older.resize(40 * MIB, refcheck=False)
        assert is_all(x, 2) and is_all(y, 3) and text.count(b"b") == 200 * MIB
        assert is_all(older[:MIB], 7) and is_in_file(older)
    """
    assert hosted(code, late="older = array(8, 7)").peak_rss_mib < 1.05 * 256


@pytest.mark.parametrize("imported", ["before", "after"])
@pytest.mark.parametrize(
    ("module", "work"),
    [
        pytest.param(
            "torch",
            "x = torch.ones(512 * MIB).mul_(2); assert x.min() == x.max() == 2",
            marks=needs("torch"),
            id="torch",
        ),
        pytest.param(
            "pyarrow.compute as pc",
            "ys = [pc.add(array(128), i) for i in range(12)]; assert pc.max(ys[5]).as_py() == 6",
            marks=needs("pyarrow"),
            id="arrow",
        ),
    ],
)
def test_libraries(hosted, module, work, imported):
    late = f"import {module}" if imported == "before" else ""
    outcome = hosted(f"import {module}\n{work}", budget="1G", late=late)
    assert outcome.peak_rss_mib < 1.05 * 1024


@pytest.mark.parametrize("growth", ["array(1024)", "[str(i) for i in range(10**9)]"])
def test_what_cannot_page_is_an_error_that_can_be_caught(hosted, growth):
    code = f"""
        try:
            {growth}
        except MemoryError:
            print("caught")
        finally:
            print("saved")
    """
    outcome = hosted(code, late="", env={"OVERSUB_SPILL_BUDGET": "0"})
    assert outcome.stdout == "caught\nsaved\n"
    assert "--host-budget" in outcome.stderr


def test_forked_and_spawned_children_page_too(hosted):
    code = """
        import subprocess
        x = array(384)
        if os.fork() == 0:
            x += 1
            os._exit(not is_all(x, 2))
        assert os.wait()[1] == 0 and is_all(x, 1)
        subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"], check=True)
    """
    hosted(code, late="")
