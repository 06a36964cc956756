import os
from pathlib import Path

import pytest
from support import simulator

from oversub import _native


@pytest.fixture(scope="session")
def native_programs():
    """Their folder. They use the installed library, or with SIM_SANITIZE a sanitized build."""
    sanitize = os.environ.get("SIM_SANITIZE", "")
    installed = "" if sanitize else Path(_native.__file__).with_name("liboversub.so")
    settings = (f"-DSIM_FOLDER={simulator.build(sanitize)}", f"-DCORE_LIBRARY={installed}")
    return simulator.build(sanitize, project="gpu", extra=settings)
