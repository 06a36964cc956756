import re
import subprocess
import sys
import textwrap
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


@pytest.fixture
def like_python(run, tmp_path):
    """Runs a program plain and under oversub, requires the same outcome, and returns its output.

    With `start`, the program's line `START` calls oversub.start(), in place of `oversub run`.
    """

    def like_python(code, *options, start=False, **keywords):
        def outcome(prefix, starting):
            (tmp_path / "main.py").write_text(re.sub(r"\bSTART\b", starting, textwrap.dedent(code)))
            done = run([sys.executable, *prefix, *options, "main.py"], check=False, **keywords)
            return done.returncode, done.stdout, done.stderr

        plain = outcome([], "pass")
        assert plain[0] == 0, plain
        if start:
            assert outcome([], "__import__('oversub').start()") == plain
        else:
            assert outcome(["-m", "oversub", "run"], "pass") == plain
        return plain[1]

    return like_python
