"""Runs tests on the simulated driver, the real one, or both.

A test that takes `cuda` (a support.cuda.Cuda with a current context) or `bare_cuda` (one before
cuInit) has its body run in a fresh child process; its other arguments are pickled. The fixture
`run` starts such a child by hand, for a test of its output or exit status. The driver is the
simulated one, unless the test is marked `gpu` or `both_drivers`.
"""

import contextlib
import functools
import inspect
import os
import subprocess
import sys

import pytest
from support import libraries, managed, processes, simulator

MARKERS = [
    "alone: measures the whole GPU or machine, or needs its cores, and so is skipped under xdist",
    "both_drivers: runs once on the simulated driver and once, marked gpu, on the real one",
    "environment(**variables): set in the test's child processes",
    "maps_host: needs kernels to use data in host memory, and is skipped if a whole run hides that",
    "own_process: has its body run in a fresh child, like a test that takes `cuda`",
    "shared_process: may share its child process with other tests so marked",
]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_drivers"):
        drivers = ["sim", pytest.param("real", marks=pytest.mark.gpu)]
        metafunc.parametrize("driver", drivers, indirect=True)


@functools.cache
def has_gpu():
    # In a child, so that this process stays free of CUDA and safe to fork.
    probe = (
        "import ctypes; cuda = ctypes.CDLL('libcuda.so.1');"
        "raise SystemExit(hasattr(cuda, 'simCounter') or cuda.cuInit(0) != 0)"
    )
    return not subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode


def pytest_collection_modifyitems(items):
    hides_mapping = os.getenv("OVERSUB_HIDE") in ("host_mapping", "both")
    for item in items:
        if item.get_closest_marker("maps_host") and (
            hides_mapping or os.getenv("SIM_HOST_NUMA") == "0"
        ):
            item.add_marker(pytest.mark.skip(reason="needs host memory that kernels can use"))
        if not item.get_closest_marker("gpu"):
            continue
        if "managed" in item.nodeid and not managed.allowed_on_hardware():
            item.add_marker(pytest.mark.skip(reason=f"needs {managed.CONSENT}=1"))
        elif not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the machine to itself"))


def pytest_collection_finish(session):
    """Builds the simulated driver now, so that no test's time limit has to cover that."""
    on_gpu = all(item.get_closest_marker("gpu") for item in session.items)
    if not on_gpu and not session.config.option.collectonly:
        simulator.environment()


@pytest.fixture(scope="session", autouse=True)
def away_from_the_source(tmp_path_factory):
    """In the checkout, `python -c` and `-m` would import oversub/, not the installed package."""
    with pytest.MonkeyPatch.context() as patch:
        if search := os.environ.get("PYTHONPATH"):
            folders = map(os.path.abspath, search.split(os.pathsep))
            patch.setenv("PYTHONPATH", os.pathsep.join(folders))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(autouse=True)
def ledger_is_left_alone():
    """A limit cannot be unset, and its cause would show in later tests' error messages."""

    def limits():
        native = sys.modules.get("oversub._native")
        return (native.host.usage().host.limit, native.host.usage().spill.limit) if native else None

    before = limits() or (0, 0)
    yield
    assert limits() in (None, before), "this test needs the marker own_process"


@pytest.fixture(scope="session")
def sim_folder():
    """Holds the simulated libcuda.so.1 and libcupti.so.13."""
    return simulator.build()


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """`stand_in(source, file, *flags)` builds support/stand_ins/SOURCE.cpp into that library."""

    @functools.cache
    def build(source, file, *flags):
        target = tmp_path_factory.mktemp("stand_in") / file
        return libraries.build(libraries.STAND_INS / f"{source}.cpp", target, *flags)

    return build


@pytest.fixture
def driver(request):
    return getattr(request, "param", "real" if request.node.get_closest_marker("gpu") else "sim")


@pytest.fixture
def run(request, driver, tmp_path):
    """support.processes.run, on the test's driver and in its temporary folder."""
    marked = {}
    for marker in reversed(list(request.node.iter_markers("environment"))):
        marked |= marker.kwargs

    def run_child(target, *arguments, env=None, **options):
        options = {"driver": driver, "cwd": tmp_path, "env": marked | (env or {})} | options
        return processes.run(target, *arguments, **options)

    return run_child


class SharedInterpreters(contextlib.ExitStack):
    """One child for each driver, replaced after a failure, which may have left it in any state."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._children = {}

    def call(self, driver, function, keywords):
        child = self._children.pop(driver, None) or self.enter_context(
            processes.Interpreter(env=processes.environment(driver), cwd=self._folder)
        )
        try:
            child.call(function, keywords=keywords)
        except BaseException:
            child.__exit__()
            raise
        self._children[driver] = child


@pytest.fixture(scope="session")
def shared_interpreters(tmp_path_factory):
    with SharedInterpreters(tmp_path_factory.mktemp("shared")) as interpreters:
        yield interpreters


@pytest.fixture
def bare_cuda(run):
    """Here, how to run the test's body; in the child, a Cuda."""

    def run_body(function, keywords):
        sys.stderr.write(run(function, keywords=keywords).stderr)

    return run_body


@pytest.fixture
def cuda(request, driver, bare_cuda, shared_interpreters):
    """Here, how to run the test's body; in the child, a Cuda with a current context."""
    marker = request.node.get_closest_marker
    if marker("shared_process") and not marker("environment"):
        return functools.partial(shared_interpreters.call, driver)
    return bare_cuda


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    keywords = {
        name: pyfuncitem.funcargs[name]
        for name in inspect.signature(pyfuncitem.obj).parameters
        if name in pyfuncitem.funcargs
    }
    for name in processes.CHILD_FIXTURES:
        if name in keywords:
            run_body = keywords.pop(name)
            run_body(pyfuncitem.obj, keywords)
            return True
    if pyfuncitem.get_closest_marker("own_process"):
        pyfuncitem._request.getfixturevalue("run")(pyfuncitem.obj, keywords=keywords)
        return True
    return None
