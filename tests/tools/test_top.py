"""`oversub top` against real processes in each state, on the simulated driver."""

import contextlib
import ctypes
import dataclasses
import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest
from support import paging, processes
from support.cuda import OUT, Cuda, MiB

import oversub
from oversub._native import gpu
from oversub.runtime.shared_folder import user_folder
from oversub.tools.top import jobs, pages

OVERSUB = [sys.executable, "-m", "oversub"]
SLEEP = "import time; time.sleep(100)"
COMPILED = """
extern "C" int cuInit(int), cuCtxCreate_v2(void*, int, int), cuMemAlloc_v2(void*, long), sleep(int);
int main() {
  long context, array;
  return cuInit(0) || cuCtxCreate_v2(&context, 0, 0) || cuMemAlloc_v2(&array, 4 << 20) || sleep(99);
}
"""


@pytest.fixture(autouse=True)
def env(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSUB_SHARED_DIR", str(tmp_path))
    return processes.environment("sim", {"OVERSUB_SHARED_DIR": tmp_path, "TERM": "xterm"})


@pytest.fixture
def start(env, tmp_path):
    """Starts a function of this file, or Python text under `oversub run`."""
    with contextlib.ExitStack() as stack:

        def start_job(program, *arguments, flags=(), **variables):
            command = [*OVERSUB, "run", *flags, "-c", program, *arguments]
            if callable(program):
                call = f"import runpy; runpy.run_path({__file__!r})[{program.__name__!r}]()"
                command = [sys.executable, "-c", call]
            job = processes.Process(command, env=env | variables, cwd=tmp_path)
            return stack.enter_context(job).popen

        yield start_job


def watch_until(condition):
    """The jobs, once `condition` holds of the list of all their processes."""
    reports, deadline = [], time.monotonic() + 40
    while True:
        before, now = reports, time.monotonic()
        reports, _ = pages.read_all(user_folder())
        found = jobs.assess(before, reports, now)
        if condition([process for job in found for process in job.processes]):
            return found
        assert now < deadline, found
        time.sleep(0.3)


def seen(pid, state):
    def matching(found):
        return [each for each in found if (each.report.pid, each.state.name) == (pid, state)]

    return matching(each for job in watch_until(matching) for each in job.processes)[0]


def page_files():
    return list(user_folder().glob("status-*"))


def pages_arrays():
    paging.start(device="16M")
    arrays = paging.Arrays(Cuda().start(), 8, 4 * MiB)
    while True:
        arrays.update_all()
        time.sleep(0.05)


def stops_using_two_gpus():
    paging.start(device="32M")
    for device in (0, 1):
        Cuda().start(device).alloc(4 * MiB << device)
    time.sleep(100)


def waits_for_a_kernel_with_the_gil():
    paging.start(device="16M")
    cuda = Cuda().start()
    cuda.launch("hold", cuda.alloc(4 * MiB), cuda.pinned(8))
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()


def waits_for_memory():
    paging.start(device="16M", host_room=40 * MiB)
    cuda = Cuda().start()
    array = paging.Array(cuda, 24 * MiB)
    victim = paging.Array(cuda, gpu.operand_capacity() - 8 * MiB)
    cuda.synchronize()
    cuda.launch("hold", victim.pointer, cuda.pinned(8), stream=cuda.stream(), grid=256)
    array.add(stream=cuda.stream())


def closes_a_context_that_is_busy():
    paging.start(device="16M")
    cuda = Cuda()
    cuda.cuInit(0)
    context = cuda.cuCtxCreate_v2(OUT, 0, 0)
    cuda.launch("hold", cuda.alloc(4 * MiB), cuda.pinned(8), stream=cuda.stream())
    cuda.cuCtxDestroy_v2(context)


def closes_every_descriptor():
    oversub.start()
    time.sleep(1)
    os.closerange(3, 256)
    with open("mine", "w") as mine:
        time.sleep(100)
        mine.close()


def test_it_tells_slow_from_hung(start):
    pager = start(pages_arrays)
    on_the_cpu = start(stops_using_two_gpus, SIM_DEVICE_COUNT="2")
    in_a_call = start(waits_for_a_kernel_with_the_gil)
    starved = start(waits_for_memory)
    stuck = start(closes_a_context_that_is_busy)

    assert seen(starved.pid, "waiting").state_text.startswith("waiting for memory for ")
    assert seen(in_a_call.pid, "in_call").state_text.startswith("in cuCtxSynchronize for ")
    closing = seen(stuck.pid, "in_call")
    assert closing.state_text.startswith("in cuCtxDestroy")
    last_report = dataclasses.replace(closing.report, asking_pager=True)
    (later,) = jobs.assess([], [last_report], last_report.at + 10)
    assert later.processes[0].state_text.startswith("pager locked for ")
    gpus = seen(on_the_cpu.pid, "no_gpu_call").report.gpus
    assert gpus[0].limit == gpus[1].limit == 32 * MiB
    assert gpus[1].used - gpus[0].used == 4 * MiB
    watch_until(
        lambda found: any(
            (each.report.pid, each.state.name) == (pager.pid, "paging") and each.rates.to_device > 0
            for each in found
        )
    )


def test_a_host_job_works_stops_and_vanishes_when_killed(start):
    job = start("import itertools; sum(itertools.repeat(0))")  # It never lets go of the GIL.
    seen(job.pid, "working")
    job.send_signal(signal.SIGSTOP)
    seen(job.pid, "stopped")
    job.kill()
    job.wait()
    assert len(page_files()) == 1
    assert pages.read_all(user_folder()) == ([], [])
    assert page_files() == []


def test_a_job_that_sleeps_at_its_limit_is_idle(start):
    fill = "x = []\ntry:\n  while True: x.append(str(len(x)))\nexcept MemoryError: pass"
    job = start(
        f"import time\n{fill}\n{SLEEP}", flags=["--host-budget", "80M", "--spill-budget", "0"]
    )
    assert seen(job.pid, "idle").report.host > 70 * MiB


def test_processes_are_grouped_by_the_budget_that_they_share(start):
    named = ["--budget-name", "sweep", "--host-budget", "400M"]
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SLEEP!r}])"
    first, second = start(SLEEP, flags=named), start(f"x = b'1' * (99 << 20); {SLEEP}", flags=named)
    parent = start(child)
    found = watch_until(
        lambda found: len(found) == 4 and any(each.report.host > 99 * MiB for each in found)
    )
    tree, sweep = sorted(found, key=lambda job: job.budget.name or "")
    held = {each.report.pid: each.report.host for each in sweep.processes}
    assert (sweep.budget.name, sweep.budget.host.limit) == ("sweep", 400 * MiB)
    assert held[first.pid] < 99 * MiB < held[second.pid]
    assert [each.report.pid == parent.pid for each in tree.processes] == [True, False]


def test_a_compiled_program_is_shown(env, sim_folder, tmp_path):
    build = ["c++", "-xc++", "-", "-xnone", sim_folder / "libcuda.so", "-o", tmp_path / "program"]
    subprocess.run(build, input=COMPILED, text=True, check=True)
    command = [*OVERSUB, "run", "--device-budget", "16M", "--", "./program"]
    with processes.Process(command, env=env, cwd=tmp_path):
        [job] = watch_until(lambda found: any(each.report.gpus for each in found))
    [program] = [each.report for each in job.processes if each.report.gpus]
    assert (program.command, program.gpus[0].limit) == (("./program",), 16 * MiB)


def test_dead_pages_go_even_if_nobody_looks(start):
    start("import os; os.kill(os.getpid(), 9)").wait()
    [dead] = page_files()
    assert (
        start(f"import os, time\nwhile os.path.exists({str(dead)!r}): time.sleep(0.01)").wait() == 0
    )
    assert page_files() == []


def test_a_fork_does_not_keep_its_dead_parent_alive(start):
    parent = start(f"import os; os.fork(); {SLEEP}")
    try:
        watch_until(lambda found: len(found) == 2)
        parent.kill()
        watch_until(lambda found: len(found) == 1 and found[0].report.pid != parent.pid)
    finally:
        os.killpg(parent.pid, signal.SIGKILL)


def test_a_page_comes_back_and_spares_the_programs_files(start, tmp_path):
    job = start(closes_every_descriptor)
    paging.wait_until((tmp_path / "mine").exists)
    seen(job.pid, "idle")
    assert (tmp_path / "mine").read_bytes() == b""
    assert str(tmp_path / "mine") in map(os.path.realpath, os.scandir(f"/proc/{job.pid}/fd"))


def test_a_page_of_another_version_is_named(start):
    job = start(SLEEP)
    watch_until(bool)
    with open(page_files()[0], "r+b") as page:
        os.pwrite(page.fileno(), struct.pack("I", 2), 8)
    reports, [problem] = pages.read_all(user_folder())
    assert reports == []
    assert f"process {job.pid} has a status page of version 2" in problem


def test_piped_it_prints_once_and_commands_stay_text(start, env):
    words = ["[bold red]x[/]", "\x1b[2J", "caf\udce9 é"]
    job = start(SLEEP, *words, flags=["--host-budget", "300M"])
    watch_until(bool)
    text = subprocess.check_output([*OVERSUB, "top"], env=env, text=True)
    assert r"'[bold red]x[/]' '\x1b[2J' 'caf\udce9 é'" in text
    assert "/300M" in text
    assert all(line.isprintable() for line in text.splitlines())

    [found] = json.loads(subprocess.check_output([*OVERSUB, "top", "--json"], env=env))["jobs"]
    assert found["host"]["limit"] == 300 * MiB
    assert [(each["pid"], each["command"][-3:]) for each in found["processes"]] == [
        (job.pid, words)
    ]


class Terminal:
    def __init__(self):
        self.fd, self.device = os.openpty()

    def resize(self, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def expect(self, text):
        shown = b""
        while text not in shown:
            assert select.select([self.fd], [], [], 30)[0], shown
            shown += os.read(self.fd, 65536)


@pytest.mark.parametrize("key", [b"q", b"\x03"])
def test_live_it_follows_a_resize_and_leaves_the_terminal_as_it_was(start, env, key):
    start(SLEEP)
    terminal = Terminal()
    terminal.resize(140)
    modes = termios.tcgetattr(terminal.device)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    command = ["env", "--default-signal=INT", "setsid", "--ctty", *OVERSUB, "top"]
    top = subprocess.Popen(command, env=env, **streams)
    try:
        terminal.expect(b"TO GPU")
        terminal.resize(40)
        terminal.expect(b"CPU\x1b[0m ")
        os.write(terminal.fd, key)
        terminal.expect(b"\x1b[?1049l")
        assert top.wait(30) == 0
        assert termios.tcgetattr(terminal.device) == modes
    finally:
        top.kill()
        os.close(terminal.fd)
        os.close(terminal.device)
