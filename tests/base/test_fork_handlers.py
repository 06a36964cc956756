import ctypes
import os
from pathlib import Path

import pytest
from support import libraries, simulator


@pytest.mark.own_process
def test_handlers_run_in_the_order_of_their_stages(tmp_path):
    """One that is registered during a fork has no part in it."""
    source = Path(__file__).parent / "native/fork_order.cpp"
    built = libraries.build(source, tmp_path / "order.so", f"-I{simulator.ROOT}/native")
    library = ctypes.CDLL(built)
    library.handlers_run.restype = ctypes.c_char_p
    library.register_handlers()
    if (child := os.fork()) == 0:
        os._exit(library.handlers_run() != b"HGT210")
    assert library.handlers_run() == b"HGTth"
    assert os.waitpid(child, 0)[1] == 0
