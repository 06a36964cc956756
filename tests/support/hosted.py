"""Runs programs under `oversub run`, and measures them from outside."""

import dataclasses
import functools
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from oversub import _native
from support import processes, simulator

PACKAGE = Path(_native.__file__).parent
NATIVE = simulator.ROOT / "native"

PRELUDE = '''
import contextlib, ctypes, os, signal, sys, time
from pathlib import Path
import numpy as np
from oversub._native.host import make_room, usage
MIB = 1 << 20
libc = ctypes.CDLL("libc.so.6", use_errno=True)

def array(mib, value=1):
    return np.full(mib * MIB // 8, value, dtype=np.int64)

def is_all(x, value):
    return x.min() == x.max() == value

def spill_files():
    tasks = Path("/proc/self/task").iterdir()
    (table,) = (task for task in tasks if name_of(task) == "oversub-files")
    links = []
    for link in (table / "fd").iterdir():
        # Our threads open and close files of /proc meanwhile.
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(link)
            if target.endswith(" (deleted)") and not target.startswith("/memfd:"):
                links.append(link)
    return links

def name_of(task):
    return (task / "comm").read_text().strip()

def mapping_of(address):
    """Its rights, and whether it is of a file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, inode = line.split()[:5]
        start, end = (int(word, 16) for word in span.split("-"))
        if start <= address < end:
            return rights, inode != "0"

def is_in_file(x):
    return mapping_of(x.ctypes.data + x.nbytes // 2)[1]

def squeeze():
    """Has ordinary arrays move to a file, as far as they can."""
    make_room(usage().host.limit - 8 * MIB)

def whole_pages(x):
    x = x.view(np.uint8)[-x.ctypes.data % 4096 :]
    return x[: x.size // 4096 * 4096]

def span(x):
    return ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes)

def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
'''

# Makes a ring, or prints why the test must be skipped.
IO_URING = """
import mmap, struct
parameters = (ctypes.c_uint32 * 30)()
if (ring := libc.syscall(425, 4, parameters)) < 0:
    sys.exit(print("no io_uring"))
queues, entries = mmap.mmap(ring, 4096), mmap.mmap(ring, 256, offset=0x10000000)
"""


@dataclasses.dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    peak_rss_mib: float
    written_mib: float


# Peak RSS outlasts exec, so pytest's own child would report pytest's. This measures a grandchild.
MEASURE = """
import os, signal, sys
report, *command = sys.argv[1:]
# Python ignores the first two, and a shell's background job the third.
restored = [signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT]
child = os.posix_spawnp(command[0], command, os.environ, setsigdef=restored)
_, ended, usage = os.wait4(child, 0)
with open(report, "w") as file:
    print(usage.ru_maxrss / 1024, usage.ru_oublock / 2048, file=file)
status = os.waitstatus_to_exitcode(ended)
sys.exit(status if status >= 0 else 128 - status)
"""


class Hosted(processes.Process):
    def __init__(self, command, report, **options):
        self._report = report
        super().__init__([sys.executable, "-IS", "-c", MEASURE, report, *command], **options)

    def outcome(self, status=0):
        if self.popen.wait() != status:
            self.fail(f"the exit status was {self.popen.returncode}, not {status}")
        return Outcome(status, *self.output(), *map(float, self._report.read_text().split()))


@pytest.fixture
def start(tmp_path_factory):
    def start_program(code, *flags, budget="256M", env=None, ulimit=None, late=None):
        """With `late`, plain Python runs that code, then `oversub.start()`, and then `code`."""
        launcher = ["-m", "oversub", "run", "--host-budget", budget, *flags]
        code = textwrap.dedent(code)
        if late is not None:
            starting = f"import oversub; oversub.start(host_budget={budget!r})"
            launcher, code = [], "\n".join([textwrap.dedent(late), starting, code])
        command = [sys.executable, *launcher, "-c", PRELUDE + code]
        limit = f"ulimit {ulimit}; " if ulimit else ""
        command = ["sh", "-c", f'{limit}exec "$@"', "sh", *command]
        report = tmp_path_factory.mktemp("usage") / "usage"
        return Hosted(command, report, env=processes.environment("real", env))

    return start_program


@pytest.fixture
def hosted(start):
    def run_program(*arguments, status=0, **options):
        with start(*arguments, **options) as program:
            return program.outcome(status)

    return run_program


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Builds tests/host/native/NAME.cpp into a shared library."""
    folder = tmp_path_factory.mktemp("libraries")

    @functools.cache
    def build(name):
        source, target = simulator.ROOT / f"tests/host/native/{name}.cpp", folder / f"lib{name}.so"
        flags = ["-std=c++20", "-O1", "-fno-builtin", "-Wall", "-Werror", "-shared", "-fPIC"]
        core = [
            f"-I{NATIVE}",
            "-Wl,--as-needed",
            PACKAGE / "liboversub.so",
            f"-Wl,-rpath,{PACKAGE}",
        ]
        subprocess.run(["c++", *flags, "-pthread", source, *core, "-o", target], check=True)
        return str(target)

    return build
