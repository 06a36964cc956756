"""A paused thread may hold a lock, the driver's for one, that the pager needs to make room."""

import ctypes
from pathlib import Path

from support import libraries, simulator


def test_a_pager_that_stays_at_the_disk_does_not_keep_the_program_paused(tmp_path):
    source, native = Path(__file__).parent / "native/long_pause.cpp", simulator.ROOT / "native"
    flags = [native / "host/watchdog/escalation.cpp", f"-I{native}"]
    escalation = ctypes.CDLL(libraries.build(source, tmp_path / "libescalation.so", *flags))
    assert 1000 <= escalation.milliseconds_of_first_pause(False) <= 1200
    assert 3000 <= escalation.milliseconds_of_first_pause(True) <= 3200
