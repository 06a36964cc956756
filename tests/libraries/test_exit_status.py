"""A program that oversub ends exits with 75 by every route, and any other keeps its own status."""

import signal
import sys
import textwrap

import pytest

SMALL = "128M"
OUTGROW = """
import mmap
def outgrow(*_):
    memory = mmap.mmap(-1, 220 * MIB)
    np.frombuffer(memory, np.uint8).fill(1)
    time.sleep(60)
"""


@pytest.mark.parametrize(
    ("way_out", "late"),
    [
        ("os._exit(0)", None),
        ("os._exit(0)", ""),
        ("libc.exit(0)", None),
        ("os.abort()", None),
        ("ctypes.string_at(8)", ""),
        ("os.kill(os.getpid(), signal.SIGKILL)", None),
        ("signal.signal(15, signal.SIG_DFL); signal.raise_signal(15)", None),
        ("signal.signal(15, signal.SIG_DFL); os.setpgid(0, 0); os.killpg(0, 15)", ""),
    ],
)
def test_once_it_is_asked_to_end(hosted, way_out, late):
    code = f"def leave(*_): {way_out}\nsignal.signal(signal.SIGTERM, leave)\noutgrow()"
    outcome = hosted(OUTGROW + code, budget=SMALL, late=late, status=75)
    assert "Python's mmap module holds" in outcome.stderr


@pytest.mark.parametrize(
    ("growth", "crash", "late"),
    [
        ("grow_or_abort", "SIGABRT", None),
        ("grow_or_terminate", "SIGABRT", ""),
        ("grow_unchecked", "SIGSEGV", None),
    ],
)
def test_a_crash_after_a_refusal(hosted, library, growth, crash, late):
    code = f"ctypes.CDLL({library('failing_library')!r}).{growth}()"
    outcome = hosted(code, budget=SMALL, late=late, status=75)
    assert f"crashed with {crash} after it was refused memory" in outcome.stderr


@pytest.mark.parametrize("growth", ["grow_or_abort", "grow_unchecked"])
def test_faulthandler_still_prints_its_traceback(hosted, library, growth):
    code = f"ctypes.CDLL({library('failing_library')!r}).{growth}()"
    outcome = hosted(code, budget=SMALL, env={"PYTHONFAULTHANDLER": 1}, status=75)
    assert "Fatal Python error" in outcome.stderr


def test_a_crash_for_another_reason_keeps_its_signal(hosted):
    code = """
        def status_of(crash):
            if not (child := os.fork()):
                crash()
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(MemoryError):
            array(500)
        print(status_of(os.abort), status_of(lambda: ctypes.string_at(8)), flush=True)
        time.sleep(2.1)
        os.abort()
    """
    options = {"env": {"OVERSUB_GRACE_PERIOD": 1}, "ulimit": "-c 0"}
    outcome = hosted(code, "--spill-budget", "0", status=128 + signal.SIGABRT, **options)
    assert outcome.stdout == f"{-signal.SIGABRT} {-signal.SIGSEGV}\n"


@pytest.mark.parametrize(
    "job",
    [
        "import multiprocessing as mp\nwith mp.get_context('fork').Pool(1) as pool:\n"
        "    pool.map(outgrow, [1])",
        "from concurrent.futures import ProcessPoolExecutor\nimport multiprocessing as mp\n"
        "with ProcessPoolExecutor(1, mp.get_context('fork')) as pool:\n"
        "    pool.submit(outgrow).result()",
        "from joblib import Parallel, delayed\nParallel(2)([delayed(outgrow)()])",
    ],
    ids=["Pool", "ProcessPoolExecutor", "joblib"],
)
def test_a_job_whose_worker_is_ended(hosted, job):
    outcome = hosted(OUTGROW.replace("220", "300") + job, budget="192M", status=75)
    assert "Python's mmap module holds" in outcome.stderr


def test_a_parent_that_copes_with_it_succeeds(hosted):
    code = """
        import multiprocessing as mp
        worker = mp.get_context("fork").Process(target=outgrow)
        worker.start()
        worker.join()
        print(worker.exitcode)
    """
    assert hosted(OUTGROW + textwrap.dedent(code), budget=SMALL).stdout == "75\n"


@pytest.mark.parametrize("script", ['exec "$@"', '"$@" || exit 3'])
def test_a_command_that_runs_no_oversub(run, script):
    hog = [sys.executable, "-S", "-c", "import time; x = b'x' * (250 << 20); time.sleep(60)"]
    launcher = [sys.executable, "-m", "oversub", "run", "--host-budget", SMALL, "--"]
    outcome = run([*launcher, "sh", "-c", script, "sh", *hog], check=False)
    assert outcome.returncode == 75, outcome.stderr
