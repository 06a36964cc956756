"""Limits and failures of the disk: a clear error, and data that is intact or reported lost."""

import os
import signal
import time

import psutil
import pytest

from oversub.runtime import spill_dir

FULL, WRITE_BACK_FAILS, WRITE_FAILS, SHORT_WRITES, SLOW, STALLS_ONCE = range(1, 7)

REFUSED = """
    x = array(32, 5)
    try:
        array(1024)
    except MemoryError:
        print("caught")
    assert is_all(x, 5) and is_all(array(32, 6), 6)
"""


@pytest.fixture
def on_bad_disk(hosted, library):
    def run_program(fault, code, **options):
        prelude = f"\n    ctypes.c_int.in_dll(ctypes.CDLL(None), 'disk_fault').value = {fault}"
        return hosted(prelude + code, env={"LD_PRELOAD": library("bad_disk")}, **options)

    return run_program


@pytest.mark.parametrize(
    ("flags", "ulimit", "cause"),
    [
        (["--spill-budget", "512M"], None, "512 MiB that --spill-budget"),
        (["--spill-budget", "0"], None, "--spill-budget"),
        ([], "-f 100000", "File too large"),
        ([], "-v 1000000", "ulimit -v"),
    ],
)
def test_an_array_with_nowhere_to_go_is_a_memory_error(hosted, flags, ulimit, cause):
    outcome = hosted(REFUSED, *flags, ulimit=ulimit, env={"OPENBLAS_NUM_THREADS": 1})
    assert outcome.stdout == "caught\n"
    assert "cannot allocate 1.00 GiB" in outcome.stderr
    assert cause in outcome.stderr


def test_with_no_spilling_nearly_the_whole_budget_can_be_used(hosted):
    hosted("assert is_all(array(200), 1)", "--spill-budget", "0")


def test_past_ulimit_d_arrays_go_to_a_file(hosted):
    code = "assert is_all(array(600), 1) and usage().spill.peak > 0"
    hosted(code, budget="2G", ulimit="-d 500000", env={"OPENBLAS_NUM_THREADS": 1})


def test_a_full_disk(on_bad_disk):
    outcome = on_bad_disk(FULL, REFUSED + "    assert usage().spill.used == 0")
    assert outcome.stdout == "caught\n"
    assert "No space left on device" in outcome.stderr


def test_a_slow_disk_holds_back_even_a_copy_inside_a_driver_call(on_bad_disk, library):
    code = f"""
    x = np.empty(512 * MIB, np.uint8)
    user = ctypes.CDLL({library("ledger_user")!r})
    user.touch_inside_hook(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.size))
    assert x[0] == x[-1] == 1 and usage().paused_seconds > 0
    """
    assert on_bad_disk(SLOW, code).peak_rss_mib < 1.05 * 256


def test_a_request_for_room_outlasts_a_disk_that_stalls(on_bad_disk):
    code = f"""
    fault = ctypes.c_int.in_dll(ctypes.CDLL(None), 'disk_fault')
    x = array(96)
    assert not is_in_file(x)
    fault.value = {STALLS_ONCE}
    assert make_room(200 * MIB) and is_all(x, 1)
    assert fault.value == 0
    """
    on_bad_disk(0, code)


def test_a_failed_write_back_is_reported_as_lost_data(on_bad_disk):
    outcome = on_bad_disk(WRITE_BACK_FAILS, "\n    print(array(1024).sum())", status=74)
    assert outcome.stdout == ""
    assert "is lost: writing the spill file failed (Input/output error)" in outcome.stderr


@pytest.mark.parametrize(("fault", "moves"), [(SHORT_WRITES, True), (WRITE_FAILS, False)])
def test_an_array_survives_a_bad_write_while_it_moves(on_bad_disk, fault, moves):
    code = f"""
    x = np.arange(12 * MIB)
    assert make_room(180 * MIB) == {moves}
    assert x.sum() == len(x) * (len(x) - 1) // 2
    """
    assert ("it stays in RAM, intact" in on_bad_disk(fault, code).stderr) != moves


@pytest.mark.parametrize("setup", ["", "import faulthandler; faulthandler.enable()"])
def test_an_unreadable_spill_file_is_explained_and_is_no_sigbus(hosted, setup):
    code = f"""
        {setup}
        x = array(512)
        for file in spill_files():
            os.truncate(file, 0)
        print(x.sum())
    """
    assert "is lost: the spill file could not be read" in hosted(code, status=74).stderr


def test_a_sigbus_of_the_programs_own_stays_one(hosted, tmp_path):
    code = f"""
        x, mapped = array(512), np.memmap({str(tmp_path / "data")!r}, mode="w+", shape=MIB)
        os.truncate(mapped.filename, 0)
        print(mapped.sum())
    """
    assert "is lost" not in hosted(code, status=128 + signal.SIGBUS).stderr


def test_spill_files_are_private_and_nothing_is_left_after_sigkill(start):
    folder = spill_dir.choose(None) / f"oversub-test-{os.getpid()}"
    folder.mkdir()
    code = """
        os.umask(0)
        x = array(512)
        print(*{oct(os.stat(file).st_mode & 0o777) for file in spill_files()}, flush=True)
        time.sleep(60)
    """
    try:
        with start(code, "--spill-dir", folder) as program:
            while not program.output()[0].endswith("\n"):
                assert program.popen.poll() is None
                time.sleep(0.05)
            psutil.Process(program.popen.pid).children()[0].kill()
            assert program.outcome(128 + signal.SIGKILL).stdout == "0o600\n"
        assert os.listdir(folder) == []
    finally:
        folder.rmdir()
