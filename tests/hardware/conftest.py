import os
import signal
import subprocess
import sys
import textwrap

import pytest
from batches import Outcomes, environment


@pytest.fixture(scope="session")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    wanted = {}
    for item in request.session.items:
        if "case_outcomes" in item.fixturenames:
            case, batches = item.callspec.params["case_outcomes"]
            for batch in batches:
                wanted.setdefault(batch, []).append(case)
    return Outcomes(folder, wanted)


@pytest.fixture
def case_outcomes(request, outcomes):
    """Returns a function that gives one case's outcome in each of its batches, if all passed."""
    case, batches = request.param

    def get():
        found = []
        for batch in batches:
            outcome = outcomes.get(batch, case)
            if "skip" in outcome:
                pytest.skip(outcome["skip"])
            if "error" in outcome:
                pytest.fail(f"{batch.name}: {outcome['error']}", pytrace=False)
            found.append(outcome)
        return found

    return get


@pytest.fixture
def start_program(tmp_path):
    """Starts source text as a script: under `oversub run` if there are flags, else plain."""
    processes = []

    def start(source, *flags, variables=()):
        script = tmp_path / f"program{len(processes)}.py"
        script.write_text(textwrap.dedent(source))
        launcher = ["-m", "oversub", "run", *flags] if flags else []
        process = subprocess.Popen(
            [sys.executable, *launcher, str(script)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=environment(variables),
            start_new_session=True,
            # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            print(*process.communicate())


@pytest.fixture
def run_program(start_program):
    """Runs a script that must succeed, and returns its stdout and stderr."""

    def run(source, *flags, variables=()):
        process = start_program(source, *flags, variables=variables)
        stdout, stderr = process.communicate(timeout=75)
        if process.returncode:
            pytest.fail(f"exit status {process.returncode}\n{stderr[-3000:]}", pytrace=False)
        return stdout, stderr

    return run
