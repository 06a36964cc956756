"""One warning for a job that fetches far more than it uses, and none for one that streams."""

import ctypes
import time
from pathlib import Path

import pytest
from support import libraries, simulator
from support.cuda import MiB
from support.paging import Array, Arrays, said, settle, start

WARNING = "oversub: the job is thrashing"
# The meter's patience is a twelfth of this.
SETTINGS = {"device": "16M", "host_room": 48 * MiB, "stall_timeout": 6, "chunk_size": "2M"}


def repeat(work, until):
    deadline = time.monotonic() + 40
    while not until():
        assert time.monotonic() < deadline
        work()


def test_touching_a_few_words_of_arrays_on_the_disk_is_thrashing(cuda):
    start(**SETTINGS)
    arrays = [Array(cuda, 22 * MiB) for _ in range(4)]

    def touch_each():
        for array in arrays:
            cuda.launch("add", array.pointer, 1, 0, grid=129, block=256)

    repeat(touch_each, until=lambda: WARNING in said())
    warned_at = settle().stalled_seconds
    repeat(touch_each, until=lambda: settle().stalled_seconds > warned_at + 1.5)
    assert said().count(WARNING) == 1
    assert "from the disk to use about" in said() and "Raise --host-budget" in said()


def test_streaming_through_the_disk_is_not(cuda):
    start(**SETTINGS)
    arrays = Arrays(cuda, count=12, size=8 * MiB)
    repeat(arrays.update_all, until=lambda: settle().moved.from_spill > 5 * 96 * MiB)
    assert settle().stalled_seconds > 0 and WARNING not in said()


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    target = tmp_path_factory.mktemp("meter") / "libmeter.so"
    source = Path(__file__).parent / "native/thrash_meter.cpp"
    return ctypes.CDLL(libraries.build(source, target, f"-I{simulator.ROOT}/native"))


@pytest.mark.parametrize(
    ("waiting", "used", "to_device", "from_spill", "seconds"),
    [
        pytest.param(0, 900, 0, 0, 0, id="fits"),
        pytest.param(95, 50, 50, 0, 0, id="streams over the bus"),
        pytest.param(95, 30, 50, 0, 0, id="is badly foreseen"),
        pytest.param(20, 1, 50, 0, 0, id="wastes, but hardly waits"),
        pytest.param(95, 1, 50, 0, 10, id="wastes the bus"),
        pytest.param(95, 0, 0, 1, 20, id="wastes the disk, once it has gone round twice"),
        pytest.param(95, 1, 1, 1, 160, id="goes round the disk for ever"),
        pytest.param(60, 1, 1, 1, 0, id="goes round the disk, and computes too"),
    ],
)
def test_how_long_a_job_runs_before_the_warning(
    meter, waiting, used, to_device, from_spill, seconds
):
    """The percentage of time that it waits, and its GiB a second. It is never warned at 0."""
    assert meter.seconds_until_thrashing(waiting, used, to_device, from_spill) == seconds
