import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def sweeps(tmp_path_factory, sim_folder):
    """The command for native/sweeps.cpp, less its number of arrays."""
    program = tmp_path_factory.mktemp("compiled") / "sweeps"
    headers = next(filter(Path.is_dir, (Path(each, "nvidia/cu13/include") for each in sys.path)))
    source, driver = HERE / "native/sweeps.cpp", sim_folder / "libcuda.so"
    subprocess.run(["c++", "-O1", "-isystem", headers, source, driver, "-o", program], check=True)
    return [str(program), str(HERE.parent / "sim/kernels.ptx")]
