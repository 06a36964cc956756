"""One warning for a job that fetches far more than it uses, and none for one that streams."""

import time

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
