"""`oversub doctor` on good, missing and broken drivers, settings and folders."""

import ctypes.util
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import numa

from oversub.tools.doctor import findings

OVERSUB = [sys.executable, "-m", "oversub"]
# What each process of the examination asked of the simulated driver.
COUNT_AT_EXIT = """
import atexit, ctypes, os
def count():
    if "libcuda.so" in open("/proc/self/maps").read():
        counter = ctypes.CDLL("libcuda.so.1").simCounter
        with open(os.environ["COUNTS"], "a") as file:
            print(*map(counter, [b"managed_peak", b"cuMemAllocManaged", b"device_peak"]), file=file)
atexit.register(count)
"""
IN_DOCKER = {"SIM_REFUSED_NODES": 2**64 - 1}
STUB_DRIVER = """
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
extern "C" int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
extern "C" int cuInit(int) { %s; }
extern "C" int cuGetProcAddress_v2(const char* name, void** call) {
  *call = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}
"""
TOOLKITS_STUB = """
extern "C" int cuInit() { return 34; }
extern "C" int cuGetProcAddress_v2() { return 34; }
"""
CUDA_11_DRIVER = 'extern "C" int cuInit() { return 0; }'


class Report:
    def __init__(self, outcome):
        self.status, self.text = outcome.returncode, outcome.stdout
        self.checks = json.loads(outcome.stdout)["checks"]
        assert outcome.stderr == ""
        assert all(bool(each["cure"]) == (each["status"] != "ok") for each in self.checks)
        assert self.status == bool(self.problems)
        assert {"Host", "Spill"} <= {each["section"] for each in self.checks}

    def __getitem__(self, name):
        return [each for each in self.checks if each["name"] == name][-1]

    @property
    def problems(self):
        return [each["name"] for each in self.checks if each["status"] == "problem"]


@pytest.fixture
def doctor(run, tmp_path):
    def examine(*flags, before=(), **env):
        command = [*before, *OVERSUB, "doctor", "--json", *flags]
        usual = {"OVERSUB_SPILL_BUDGET": "16M", "OVERSUB_SHARED_DIR": tmp_path}
        return Report(run(command, env=usual | env, check=False, timeout=100))

    return examine


@pytest.fixture
def stub_driver(tmp_path):
    def build(source):
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path

    return build


def test_a_healthy_machine_has_every_gpu_tried(doctor):
    report = doctor("--device-budget", "96M", "--host-budget", "300M", SIM_DEVICE_COUNT=2)
    assert report.problems == []
    for section in ("GPU 0", "GPU 1"):
        found = {each["name"]: each for each in report.checks if each["section"] == section}
        assert list(found) == [
            "device",
            "features",
            "bus",
            "hook",
            "kernels",
            "host tier",
            "paging",
            "device budget",
        ]
        assert found["device"]["values"]["memory"] == 1 << 30
        assert found["device budget"]["values"]["limit"] == 96 << 20
    assert report["host budget"]["values"] == {"limit": 300 << 20, "cause": "--host-budget"}
    assert report["host_budget"]["text"] == "300M, from --host-budget"
    assert report["kind of memory"]["values"] == {"kind": "paged"}


@pytest.mark.parametrize(
    ("flags", "env", "launch"),
    [
        (["--memory", "managed"], {}, []),
        ([], {"OVERSUB_PROFILE": "managed"}, []),
        ([], {"SIM_DRIVER_VERSION": 11080}, []),
        ([], {"OVERSUB_MEMORY": "managed"}, [*OVERSUB, "run", "--quiet", "--"]),
    ],
)
def test_it_tells_of_managed_memory_and_allocates_none(doctor, tmp_path, flags, env, launch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(COUNT_AT_EXIT)
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    env = {"OVERSUB_MEMORY": None, "PYTHONPATH": path, "COUNTS": tmp_path / "counts"} | env
    report = doctor(*flags, before=launch, **env)
    assert report["kind of memory"]["values"] == {"kind": "managed"}
    assert report.problems == []
    counts = [list(map(int, line.split())) for line in Path(env["COUNTS"]).read_text().splitlines()]
    managed_bytes, managed_calls, device_bytes = map(sum, zip(*counts, strict=True))
    assert (managed_bytes, managed_calls) == (0, 0)
    assert device_bytes >= 64 << 20


@pytest.mark.parametrize(
    ("env", "name", "cause", "cure"),
    [
        ({"SIM_IGNORE_CALLBACK_CHANGES": 1}, "hook", "does not let CUPTI answer", "another driver"),
        ({"SIM_CUPTI_TAKEN": 1}, "hook", "a profiler holds CUPTI", "without the profiler"),
        ({"OVERSUB_CUPTI_LIBRARY": "gone.so"}, "hook", "CUPTI does not load", "pip install"),
        ({"SIM_VMM": 0}, "paging", "no virtual memory management", "newer GPU"),
        (
            {"SIM_HOST_NUMA": 0, "SIM_FAIL": "cuMemHostRegister_v2:1:801"},
            "paging",
            "no host memory",
            "newer",
        ),
        ({"SIM_FAIL": "cuInit:1:803"}, "GPUs", "cuInit failed", "reboot after an upgrade"),
        ({"SIM_DEVICE_MEMORY": "32M"}, "device", "OUT_OF_MEMORY", "whether it is full"),
        ({"OVERSUB_HOST_BUDGET": "8M"}, "host budget", "too small", "raise --host-budget"),
        ({"OVERSUB_SPILL_DIR": "/dev/shm"}, "folder", "keeps its files in RAM", "on a disk"),
        ({"OVERSUB_SHARED_DIR": "/dev/null"}, "shared folder", "cannot create", "SHARED_DIR"),
    ],
)
def test_a_problem_comes_with_its_cure(doctor, env, name, cause, cure):
    report = doctor(**env)
    assert report.problems == [name]
    assert cause in report[name]["text"]
    assert cure in report[name]["cure"]


def test_a_container_without_numa_calls_is_healthy_on_cuda_13(doctor):
    report = doctor(**IN_DOCKER)
    assert report.problems == [] and "moved off the GPU intact" in report["paging"]["text"]


def test_a_driver_from_before_cuda_12_cannot_page(doctor):
    found = doctor(SIM_DRIVER_VERSION=11080)["kind of memory"]
    assert found["status"] == "problem" and "driver 535" in found["cure"]


@pytest.mark.parametrize(
    ("env", "source", "mapped"),
    [
        ({}, "driver", True),
        ({"SIM_DRIVER_VERSION": 12020}, "cubin", True),
        (IN_DOCKER | {"SIM_DRIVER_VERSION": 12080}, "driver", False),
        ({"OVERSUB_HIDE": "both"}, "cubin", False),
    ],
)
def test_it_says_which_way_the_machine_pages_and_what_that_costs(doctor, env, source, mapped):
    report = doctor(**env)
    assert report.problems == [] and "moved off the GPU intact" in report["paging"]["text"]
    assert report["kernels"]["values"] == {"source": source}
    assert report["host tier"]["values"] == {"mapped": mapped}
    assert ("operands must fit on the GPU" in report["host tier"]["text"]) != mapped


def test_a_node_that_is_out_of_reach_is_named(doctor, tmp_path):
    two_sockets = numa.machine(tmp_path, numa.ROOMY, numa.ROOMY)
    report = doctor(**two_sockets, SIM_REFUSED_NODES=0b10, SIM_DRIVER_VERSION=12080)
    assert (report.problems, report["NUMA"]["status"]) == ([], "warning")
    assert report["NUMA"]["values"] == {"unreachable": [1], "room": numa.ROOMY}


def test_no_gpu_is_only_a_warning(doctor):
    report = doctor(SIM_DEVICE_COUNT=0)
    assert (report.status, report["GPUs"]["status"]) == (0, "warning")


def test_a_broken_profile_does_not_stop_the_checks(doctor, tmp_path):
    (tmp_path / "bad.yaml").write_text("host_budget: lots\n")
    report = doctor("--profile", "bad.yaml", "--host-budget", "300M", "--spill-budget", "0")
    assert report.problems == ["settings"]
    assert "bad.yaml" in report["settings"]["text"]
    assert report["host budget"]["values"]["limit"] == 300 << 20


def test_a_driver_that_crashes(doctor, stub_driver):
    crash = 'fputs("dying", stderr); return raise(SIGSEGV)'
    report = doctor(LD_LIBRARY_PATH=stub_driver(STUB_DRIVER % crash))
    assert report.problems == ["driver"]
    assert report["driver"]["text"] == "the check crashed (Segmentation fault): dying"


def test_a_driver_that_hangs_is_left_behind(doctor, stub_driver):
    hang = 'fprintf(stderr, "%d", getpid()); for (;;) pause()'
    report = doctor("--timeout", "5", LD_LIBRARY_PATH=stub_driver(STUB_DRIVER % hang))
    text, _, pid = report["driver"]["text"].partition(": ")
    assert text == "the check did not finish in 5 s"
    assert not psutil.pid_exists(int(pid))


@pytest.mark.parametrize(
    ("source", "cure"),
    [(TOOLKITS_STUB, "stubs folder"), (CUDA_11_DRIVER, "older than CUDA 12")],
    ids=["stub", "CUDA 11"],
)
def test_a_driver_that_offers_no_calls(doctor, stub_driver, source, cure):
    report = doctor(LD_LIBRARY_PATH=stub_driver(source))
    assert report.problems == ["driver"]
    assert cure in report["driver"]["cure"]


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="a driver is installed")
def test_no_driver_is_only_a_warning(doctor):
    report = doctor(LD_LIBRARY_PATH=None)
    assert (report.status, report["driver"]["status"]) == (0, "warning")
    assert "none is installed" in report["driver"]["text"]


def test_programs_start_without_the_drivers_bindings(run):
    code = "import oversub; oversub.start(); print(open('/proc/self/maps').read())"
    imports = run([sys.executable, "-X", "importtime", "-m", "oversub", "run", "-c", code])
    assert "oversub.launch.lifecycle" in imports.stderr and "libcuda.so" in imports.stdout
    assert "cuda.bindings" not in imports.stderr and "cuda/bindings" not in imports.stdout


def test_a_driver_that_is_no_library(doctor, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("damaged")
    assert "does not load" in doctor(LD_LIBRARY_PATH=tmp_path)["driver"]["text"]


def test_the_disk_is_measured_and_left_as_it_was(doctor, tmp_path):
    report = doctor("--spill-dir", "new/spill", SIM_DEVICE_COUNT=0)
    assert report["folder"]["values"]["path"] == str(tmp_path / "new/spill")
    assert min(report["disk"]["values"][way] for way in ("read", "write")) > 0
    assert not (tmp_path / "new").exists()


def test_ulimits_are_named_and_kept(doctor):
    limited = ["sh", "-c", 'ulimit -f 2048; ulimit -n 200; exec "$@"', "sh"]
    report = doctor(before=limited, SIM_DEVICE_COUNT=0)
    assert report["ulimit -f"]["cure"] == "ulimit -f unlimited"
    assert report["ulimit -n"]["values"] == {"limit": 200}
    assert report.problems == []


@pytest.mark.parametrize("flags", [["--host-budget", "lots"], ["--timeout", "-1"]])
def test_a_wrong_flag_is_a_usage_error(run, flags):
    outcome = run([*OVERSUB, "doctor", *flags], check=False)
    assert (outcome.returncode, outcome.stdout) == (2, "")
    assert outcome.stderr.startswith(f"oversub: {flags[0]}: ")


def test_names_stay_text_at_any_width():
    finding = findings.problem("folder", "/a\x1b[2J\nb is on tmpfs " * 4, "choose another")
    show = functools.partial(findings.lines, finding)
    assert list(show(None))[1].strip() == "cure: choose another"
    for width in (30, 60, 100):
        assert all(line.isprintable() and len(line) <= width for line in show(width))


@pytest.mark.gpu
@pytest.mark.timeout(100)
def test_on_a_real_gpu(run, capsys):
    outcome = run([*OVERSUB, "doctor"], check=False, timeout=90)
    with capsys.disabled():
        print(f"\n{outcome.stdout}{outcome.stderr}")
    assert outcome.returncode == 0
    for line in ("paged, because", "can be answered", "moved off the GPU intact", "to the host"):
        assert line in outcome.stdout
