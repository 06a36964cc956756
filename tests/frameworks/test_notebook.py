"""oversub in real IPython kernels, over IPC."""

import contextlib
import dataclasses
import re
import sys
import tempfile
from pathlib import Path

import pytest
from support import processes

jupyter = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

KERNEL = ["-m", "ipykernel_launcher", "-f", "{connection_file}", "--colors=nocolor"]
RUN = [sys.executable, "-m", "oversub", "run", "--host-budget", "300M"]
# As Jupyter's server starts a kernel.
SERVER = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])"
SET_UP = "import numpy as np\nMIB = 1 << 20\nkept = np.arange(1_000_000)"
INTACT = "assert kept.sum() == 499999500000"


@dataclasses.dataclass
class Cell:
    error: str | None = None
    text: str = ""
    html: str = ""
    result: str = ""


class Kernel(contextlib.ExitStack):
    def __init__(self, command, folder, driver="sim", **variables):
        super().__init__()
        # A socket's path is short, and pytest's folders are not.
        sockets = Path(self.enter_context(tempfile.TemporaryDirectory()))
        file, _ = jupyter.write_connection_file(
            str(sockets / "kernel.json"), transport="ipc", ip=str(sockets / "k"), key=b"test"
        )
        env = processes.environment(driver, {"IPYTHONDIR": folder, **variables})
        words = [word.replace("{connection_file}", file) for word in command]
        self.process = self.enter_context(processes.Process(words, env=env, cwd=folder))
        self.client = jupyter.BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        self.callback(self.client.stop_channels)

    def __enter__(self):
        try:
            self.client.wait_for_ready(60)
        except RuntimeError:
            with self.pop_all():
                self.process.fail("the kernel did not start")
        return self

    def execute(self, code):
        cell = Cell()

        def collect(message):
            content = message["content"]
            data = content.get("data", {})
            cell.text += content.get("text", "") + data.get("text/plain", "")
            cell.text += "\n".join(content.get("traceback", []))
            cell.result = data.get("text/plain", cell.result)
            cell.html += data.get("text/html", "")

        try:
            reply = self.client.execute_interactive(code, output_hook=collect, timeout=50)
        except TimeoutError:
            self.process.fail(f"no answer to {code!r}; status {self.process.popen.poll()}")
        cell.error = reply["content"].get("ename")
        return cell

    def run(self, code):
        cell = self.execute(code)
        assert cell.error is None, cell.text
        return cell

    def value(self, expression):
        return eval(self.run(expression).result)


def started(how, folder):
    if how == "run":
        return Kernel([*RUN, "--spill-budget", "0", *KERNEL], folder)
    return Kernel([sys.executable, *KERNEL], folder)


@pytest.fixture(scope="module", params=["magic", "run"])
def kernel(request, tmp_path_factory):
    """Under a host budget of 300M, with no disk for host arrays."""
    first_cell = {
        "magic": "%load_ext oversub\n%oversub host_budget=300M spill_budget=0",
        "run": "pass",
    }
    with started(request.param, tmp_path_factory.mktemp("kernel")) as running:
        running.run(first_cell[request.param])
        running.run(SET_UP)
        yield running


HOGS = {
    "objects": "hog = []\nwhile True: hog.append({len(hog): str(len(hog))})",
    "one call": "hog = list(map(str, range(10**9)))",
    "one array": "hog = np.ones(2000 * MIB, 'u1')",
    "arrays": "hog = []\nwhile True: hog.append(np.ones(8 * MIB, 'u1'))",
    "small arrays": "hog = []\nwhile True: hog.append(np.ones(1000))",
    "untouched": "hog = [np.empty(150 * MIB, 'u1') for _ in range(20)]",
    "locals": "def f():\n  x = []\n  while True: x.append(bytes(999) + b'x')\nf()",
    "mmap": "import mmap\nhog = []\nwhile True:\n"
    "  hog.append(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE)); hog[-1].write(b'x' * MIB)",
    "thread": "from concurrent.futures import ThreadPoolExecutor\n"
    "ThreadPoolExecutor().submit(lambda: list(map(str, range(10**9)))).result()",
}


@pytest.mark.parametrize("hog", HOGS)
def test_a_cell_fails_and_the_kernel_lives(kernel, hog):
    try:
        cell = kernel.execute(HOGS[hog])
        assert cell.error == "MemoryError", cell.text
        assert "of the 300 MiB that --host-budget allows" in cell.text
        assert "variables are intact" in cell.text
        assert "cells.py" not in cell.text
        kernel.run(INTACT)
    finally:
        kernel.run("hog = None")
    kernel.run("assert np.ones(100 * MIB, 'u1').all()")


def test_a_full_kernel_may_run_the_failing_cell_again_and_again(kernel):
    kernel.run("hog = []")
    for _ in range(5):
        assert kernel.execute("while True: hog.append([len(hog)])").error == "MemoryError"
    assert kernel.value("__import__('oversub').stats().host.used") < 380 << 20
    kernel.run(f"del hog; {INTACT}")


def test_start_protects_its_own_cell_and_what_that_imports(tmp_path):
    with started("magic", tmp_path) as kernel:
        cell = kernel.execute(
            "import oversub; oversub.start(host_budget='300M', spill_budget=0)\n"
            "import numpy; numpy.ones(2**28)"
        )
        assert cell.error == "MemoryError"
        assert "cannot allocate 2.00 GiB" in cell.text
        assert "--spill-budget" in cell.text
        kernel.run("%load_ext oversub\n%oversub --host-budget 900M\nassert numpy.ones(2**26).all()")


def test_a_call_that_cannot_be_interrupted_does_not_end_the_kernel(tmp_path):
    with started("magic", tmp_path) as kernel:
        kernel.run("%load_ext oversub\n%oversub host_budget=150M\nimport mmap, ctypes")
        cell = kernel.execute(
            "x = mmap.mmap(-1, 1400 << 20, mmap.MAP_PRIVATE)\n"
            "for _ in 'ab': ctypes.memset(ctypes.byref(ctypes.c_char.from_buffer(x)), 1, len(x))"
        )
        assert cell.error == "MemoryError"
        assert kernel.value("x[-1]") == 1


@pytest.mark.parametrize(
    "launch", [RUN, [*RUN, "--", sys.executable, "-c", SERVER], [sys.executable]]
)
def test_arrays_go_to_disk(tmp_path, launch):
    with Kernel([*launch, *KERNEL], tmp_path) as kernel:
        if launch == [sys.executable]:
            kernel.run("%load_ext oversub\n%oversub host_budget=300M")
        kernel.run(SET_UP)
        assert kernel.value("x = np.ones(500 * MIB, 'u1'); int(x.sum())") == 500 << 20
        assert kernel.value("import oversub; oversub.stats().spill.used") >= 500 << 20
        assert kernel.execute(HOGS["one call"]).error == "MemoryError"
        assert kernel.value("int(x.sum())") == 500 << 20


def test_just_before_the_oom_killer_the_kernel_is_ended(tmp_path):
    with started("magic", tmp_path) as kernel:
        kernel.run("%load_ext oversub\nimport ctypes, mmap, sys; from oversub._native import host")
        # The GIL is never let go, so the governor cannot put the machine's real limits back.
        kernel.client.execute(
            "sys.setswitchinterval(100); x = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)\n"
            "fill, start = ctypes.PyDLL(None).memset, ctypes.byref(ctypes.c_char.from_buffer(x))\n"
            "host.set_host_limits(150 << 20, 200 << 20, 250 << 20, 10, b'RAM')\n"
            "fill(start, 1, len(x))"
        )
        assert kernel.process.popen.wait(50) == 75
        assert "ending the kernel before the OOM killer does" in kernel.process.output()[1]


def test_a_flag_outranks_the_magic_and_says_so(tmp_path):
    with started("run", tmp_path) as kernel:
        cell = kernel.run("%load_ext oversub\n%oversub host_budget=1G")
        assert "host_budget stays 300M, which --host-budget gave" in cell.text


def test_running_cells_again_is_harmless(tmp_path):
    first = (
        "%load_ext oversub\n%reload_ext oversub\n%oversub device_budget=16M\n"
        "import oversub; oversub.start(device_budget='16M')"
    )
    count = "len(os.listdir('/proc/self/task')), len(sys.meta_path), id(get_ipython().run_code)"
    with started("magic", tmp_path) as kernel:
        kernel.run("import os, sys; from support import fake_cupy, paging, cuda")
        kernel.run(first)
        kernel.run("cuda = cuda.Cuda().start(); cupy = fake_cupy.install(cuda)")
        first += "\ncupy.cuda.set_allocator(oversub.allocator())"
        before = kernel.value(count)
        kernel.run(first)
        assert kernel.value(count) == before
        kernel.run("arrays = paging.Arrays(cuda, 8, 4 << 20)")
        kernel.run("live = cupy.cuda.get_allocator()(4 << 20)")
        for _ in range(2):
            kernel.run(first)
            kernel.run("arrays.update_all(); arrays.check_all()")
        assert kernel.value("cupy.get_default_memory_pool().used_bytes()") == 4 << 20

        allocate = "from ctypes import *\ncuda.library.cuMemAlloc_v2(byref(c_long()), 8 << 20)"
        kernel.run(allocate)
        kernel.run(f"exec(compile({allocate!r}, '<img src=x>\\x1b.py', 'exec'))")
        shown = kernel.run("%oversub")
        for table in (shown.html, shown.result):
            assert all(text in table for text in ("16 MiB", "to the GPU", "Simulated GPU"))
            assert "\x1b" not in table
        assert "&lt;img src=x&gt;" in shown.html
        assert "<img" not in shown.html
        assert re.search(r">Cell In\[\d+\], line 2<", shown.html)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("host_budgt=1G", "did you mean host_budget?"),
        ("host_budget=lots", "'lots' is not a size"),
        ("12G", "write one as host_budget=12G"),
        ("spill_dir='x", "no closing quotation"),
    ],
)
def test_a_mistake_in_the_magic_is_one_line(plain_kernel, line, message):
    cell = plain_kernel.execute(f"%oversub {line}")
    assert cell.error == "UsageError"
    assert message in cell.text
    assert cell.text.count("\n") == 1


@pytest.fixture(scope="module")
def plain_kernel(tmp_path_factory):
    with started("magic", tmp_path_factory.mktemp("kernel")) as running:
        running.run("%load_ext oversub")
        yield running
