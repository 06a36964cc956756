import contextlib
import dataclasses
import re
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support.hosted import hosted, library, start  # noqa: F401

MIB = 1 << 20
_SHARE_OF_DELETED = re.compile(r" \(deleted\)\n(?:.*\n)+?Pss: +(\d+)")


def held_by(process):
    """Its share of anonymous pages and of spill files, and all that its joblib has in /dev/shm."""
    smaps = Path(f"/proc/{process.pid}/smaps").read_text()
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    kib = sum(map(int, re.findall(r"Pss_Anon: +(\d+)", rollup)))
    kib += sum(map(int, _SHARE_OF_DELETED.findall(smaps)))
    copies = Path("/dev/shm").glob(f"joblib_memmapping_folder_{process.pid}_*/*")
    return 1024 * kib + sum(512 * file.lstat().st_blocks for file in copies)


@dataclasses.dataclass
class Watched:
    stdout: str
    stderr: str
    peak_mib: float


@pytest.fixture
def watched(start):  # noqa: F811
    """Like `hosted`, with the peak of the whole process tree as seen from outside."""

    def watch(*arguments, status=0, **options):
        samples = [0, 0]
        with start(*arguments, **options) as program:
            while program.popen.poll() is None:
                with contextlib.suppress(OSError, psutil.Error):
                    tree = psutil.Process(program.popen.pid).children(recursive=True)
                    samples.append(sum(map(held_by, tree)))
                time.sleep(0.08)
            outcome = program.outcome(status)
        # One sample alone counts twice what changes hands as it is taken.
        return Watched(outcome.stdout, outcome.stderr, max(map(min, samples, samples[1:])) / MIB)

    return watch


@pytest.fixture
def only_counts(start):  # noqa: F811
    """Returns the advice that the program fails with."""

    def check(code, **options):
        with start(code, **options) as program:
            outcome = program.finish(60, check=False)
        # An error of the program's own, if it is refused memory before it is asked to end.
        assert outcome.returncode == (75 if "Sending SIG" in outcome.stderr else 1), outcome.stderr
        return outcome.stderr

    return check


@pytest.fixture
def ram_folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder
