"""What the native library asks of the loader."""

import re
import subprocess
from pathlib import Path

from oversub import _native

LIBRARY = Path(_native.__file__).with_name("liboversub.so")


def readelf(option):
    command = ["readelf", "--wide", option, LIBRARY]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_it_fits_in_the_static_thread_local_block_when_it_is_loaded_late():
    """malloc's hooks need that block, of which glibc keeps about 1.6 KB for all late libraries."""
    [segment] = [line.split() for line in readelf("--segments").splitlines() if " TLS " in line]
    assert int(segment[5], 16) <= 512


def test_it_forces_no_other_library_into_that_block():
    """libstdc++ cannot be put there once PyTorch has used it."""
    static = [line for line in readelf("--relocs").splitlines() if "TPOFF64" in line]
    assert any("_TPOFF64" in line for line in static)
    assert not [line for line in static if re.search(r"_TPOFF64 .*@", line)]
