"""Where joblib's copies of arrays go, who can read them, and that they go away."""

import os
import shutil
import signal
import textwrap
from pathlib import Path

import pytest
from support.puppets import wait_until

JOB = """
from joblib import Parallel, delayed
def look(x):
    return os.path.realpath(x.filename), os.stat(x.filename).st_mode & 0o777, int(x.sum())
def place_of(x, **options):
    ((place, mode, total),) = Parallel(2, **options)([delayed(look)(x)])
    assert mode == 0o600 and total == x.sum()
    return place
"""

pytestmark = pytest.mark.skipif(
    shutil.disk_usage("/dev/shm").free < 3e9, reason="joblib does not use so small a /dev/shm"
)


def test_only_a_copy_that_does_not_fit_goes_to_disk(hosted, tmp_path):
    code = f"""
        x = array(200)
        squeeze()
        spilled = usage().spill.used
        for backend in "multiprocessing", "loky":
            assert place_of(array(8), backend=backend).startswith("/dev/shm/joblib")
            assert place_of(x, backend=backend).startswith({str(tmp_path)!r})
            assert usage().spill.used == spilled
    """
    flags = "--spill-dir", tmp_path, "--quiet"
    assert hosted(JOB + textwrap.dedent(code), *flags, budget="384M").stderr == ""


def test_the_users_folder_is_used(hosted, tmp_path, ram_folder):
    code = f"""
        x = array(120)
        assert place_of(x, temp_folder={ram_folder!r}, backend="multiprocessing").startswith(
            {ram_folder!r}
        )
        os.environ["JOBLIB_TEMP_FOLDER"] = {str(tmp_path)!r}
        assert place_of(x, backend="multiprocessing").startswith({str(tmp_path)!r} + "/joblib")
    """
    hosted(JOB + textwrap.dedent(code), budget="320M")


def test_more_arguments_than_descriptors(hosted):
    code = """
        def describe(x):
            return isinstance(x, np.memmap), int(x.max())
        arrays = [array(2, value) for value in range(80)]
        found = Parallel(2, backend="multiprocessing")(map(delayed(describe), arrays))
        are_mapped, values = zip(*found)
        assert values == tuple(range(80)) and 32 <= sum(are_mapped) < 80
        assert usage().host.peak < 320 * MIB
    """
    hosted(JOB + textwrap.dedent(code), budget="320M", ulimit="-n 64")


def test_a_killed_job_leaves_no_data(start, tmp_path):
    code = """
        def hold(x):
            print(x.filename, flush=True)
            time.sleep(60)
        Parallel(2)([delayed(hold)(array(140))])
    """
    with start(JOB + textwrap.dedent(code), "--spill-dir", tmp_path) as program:
        wait_until(lambda: program.output()[0].endswith("\n"), program.output)
        link = Path(program.output()[0].strip())
        assert link.stat().st_size > 140 << 20
        assert (link.stat().st_nlink, link.stat().st_mode & 0o077) == (0, 0)
        os.killpg(program.popen.pid, signal.SIGKILL)
    wait_until(lambda: not link.exists(), lambda: link)
    assert list(tmp_path.iterdir()) == []
    # What joblib itself leaves after SIGKILL.
    parent = link.name.split("-")[0]
    for folder in Path("/dev/shm").glob(f"joblib_memmapping_folder_{parent}_*"):
        shutil.rmtree(folder)
    for semaphore in Path("/dev/shm").glob(f"sem.loky-{parent}-*"):
        semaphore.unlink()
