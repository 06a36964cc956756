"""Children run under oversub with their parent's settings, and none is the worse for it."""

import json
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import processes
from support.paging import wait_until

import oversub

PACKAGE = Path(oversub.__file__).parent
RUN = [sys.executable, "-m", "oversub", "run"]

# It knows nothing of oversub until its work is done.
WORKER = """
import json, os, sys
from support.cuda import Cuda, MiB

def work():
    cuda = Cuda().start()
    size, arrays = 4 * MiB, [cuda.alloc(4 * MiB) for _ in range(8)]
    for array in arrays:
        cuda.launch("fill", array, size // 4, 1, grid=256)
    assert not any(cuda.mismatches(array, size, 1) for array in arrays)
    import oversub
    stats = oversub.stats()
    os.write(1, b"%d %d\\n" % (stats.device.limit // MiB, stats.moved.to_host > 0))

if __name__ == "__main__":
    work()
"""

PARENT = """
import multiprocessing, os, subprocess, sys
import worker

if __name__ == "__main__":
    if len(sys.argv) > 1:
        import oversub
        oversub.start(device_budget=sys.argv[1])
    command = [sys.executable, "worker.py"]
    for method in ("fork", "spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=worker.work)
        child.start()
        child.join()
    subprocess.run(command, env=os.environ.copy())
    os.system(f"{sys.executable} worker.py; true")
    if os.fork() == 0:
        os.execv(sys.executable, command)
    os.wait()
"""

STATE = """
import json, sys
state = {"started": "oversub.launch.lifecycle" in sys.modules}
if state["started"]:
    from oversub.launch import lifecycle
    state |= {name: str(value) for name, value in vars(lifecycle._running.settings).items()}
    state["preloaded"] = "liboversub_malloc" in open("/proc/self/maps").read()
print(json.dumps(state))
"""


@pytest.fixture(autouse=True)
def programs(tmp_path):
    for name, text in {"worker": WORKER, "parent": PARENT, "state": STATE}.items():
        (tmp_path / f"{name}.py").write_text(text)


@pytest.fixture
def in_child(run):
    """Runs shell commands as a child of a Python program under `oversub run`."""

    def in_child(commands, *flags, **options):
        code = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1], shell=True))"
        return run([*RUN, *flags, "-c", code, commands.replace("PY", sys.executable)], **options)

    return in_child


def states(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


@pytest.mark.parametrize(
    "command",
    [[*RUN, "--device-budget", "16M", "parent.py"], [sys.executable, "parent.py", "16M"]],
    ids=["run", "start"],
)
def test_every_kind_of_child_pages_and_one_voice_reports(run, command):
    outcome = run(command)
    assert outcome.stdout == "16 1\n" * 6
    notice, summary = outcome.stderr.splitlines()
    assert notice == "oversub: spilling GPU data to host memory"
    assert summary.startswith("oversub: peak use: GPU 16 MiB of 16 MiB, host ")
    assert summary.endswith("any of 6 processes)")


def test_a_program_that_replaces_itself_keeps_oversub(run):
    code = "import os, sys; os.execv(sys.executable, [sys.executable, 'worker.py'])"
    outcome = run([*RUN, "--device-budget", "16M", "-c", code])
    assert outcome.stdout == "16 1\n" and outcome.stderr.count("peak use: GPU 16 MiB") == 1


def test_a_child_whose_stderr_goes_elsewhere_gets_the_notices_too(in_child, tmp_path):
    outcome = in_child("PY worker.py; PY worker.py 2>log", "--device-budget", "16M")
    assert outcome.stderr.count("spilling") == (tmp_path / "log").read_text().count("spilling") == 1


def test_a_childs_own_settings_beat_all_of_its_parents_but_the_flags(in_child, tmp_path):
    (tmp_path / "job.yaml").write_text("grace_period: 3\nprefetch: off")
    outcome = in_child(
        "rm job.yaml; mkdir sub; cd sub; PY ../state.py;"
        "OVERSUB_STALL_TIMEOUT=9 OVERSUB_PREFETCH=on OVERSUB_DEVICE_BUDGET=1G PY ../state.py",
        *("--device-budget", "16M", "--profile", "job.yaml"),
        env={"OVERSUB_SPILL_DIR": "a&b %26", "OVERSUB_STALL_TIMEOUT": "7"},
    )
    same, own = states(outcome)
    names = ("device_budget", "grace_period", "stall_timeout", "prefetch", "spill_dir", "preloaded")
    folder = str(tmp_path / "a&b %26")
    assert [same[name] for name in names] == ["16M", "3.0", "7.0", "False", folder, True]
    assert [own[name] for name in names] == ["16M", "3.0", "9.0", "True", folder, True]


def test_a_childs_own_start_may_set_what_is_fixed_at_the_start(in_child, tmp_path):
    (tmp_path / "own.py").write_text(
        "import oversub; oversub.start(chunk_size='4M', spill_dir='own'); import state"
    )
    [state] = states(in_child("PY own.py", "--device-budget", "16M"))
    assert (state["chunk_size"], state["device_budget"]) == (str(4 << 20), "16M")


def test_a_child_sees_what_it_would_without_oversub(in_child, run, tmp_path):
    tool = tmp_path / "tool"
    tool.write_text(
        f"#!{sys.executable} -u\nimport os, signal, sys\n"
        "print(sys.argv, sys.orig_argv, sys.path, sys.flags, input(), sys.stdout.encoding)\n"
        "print(open('/proc/self/comm').read(), os.getenv('LD_PRELOAD'), os.getenv('LC_CTYPE'))\n"
        "print(sys.modules.get('sitecustomize'), signal.getsignal(signal.SIGINT))"
    )
    tool.chmod(0o755)
    commands = "echo typed | env -u LANG -u LC_ALL -u LC_CTYPE ./tool -c ''"
    plain, ours = run(["sh", "-c", commands]), in_child(commands)
    assert (ours.stdout, ours.stderr) == (plain.stdout, "") and "typed" in plain.stdout


def test_children_that_cannot_or_should_not_inherit_run_plain(in_child, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "other"}))
    (own / "sitecustomize.py").write_text("")
    pythons = ["PY -S", "PY -I", "PY -E", "env -i PY", "OVERSUB_INHERIT=0 PY", "other/bin/python"]
    outcome = in_child("; ".join(f"{python} state.py" for python in pythons))
    assert states(outcome) == [{"started": False}] * len(pythons) and outcome.stderr == ""


def test_another_python_still_gets_its_own_sitecustomize(in_child, run, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom/sitecustomize.py").write_text("NAME = 'theirs'")
    show = "other/bin/python -c 'import sitecustomize, sys; print(sitecustomize.NAME, sys.path)'"
    env = {"PYTHONPATH": f"{tmp_path / 'custom'}:{PACKAGE.parent}"}
    assert in_child(show, env=env).stdout == run(["sh", "-c", show], env=env).stdout


def test_other_tools_get_nothing_preloaded(in_child):
    assert "liboversub" not in in_child("cat /proc/self/maps").stdout


@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        ("OVERSUB_HOST_BUDGET=12", "has no unit"),
        ("""_OVERSUB_SETTINGS='{"version": 2}'""", "from another version of oversub"),
    ],
)
def test_a_child_that_cannot_start_oversub_says_so_and_runs(in_child, variable, cause):
    outcome = in_child(f"{variable} PY -c 'print(42)'")
    [line] = outcome.stderr.splitlines()
    assert outcome.stdout == "42\n" and "runs without oversub" in line and cause in line


def test_a_nested_launch_builds_on_the_outer_one(in_child):
    outcome = in_child(
        "PY -m oversub run --quiet=false state.py; OVERSUB_INHERIT=0 PY -m oversub run state.py",
        *("--device-budget", "16M", "--quiet"),
    )
    inside, apart = states(outcome)
    assert (inside["device_budget"], inside["quiet"], inside["preloaded"]) == ("16M", "False", True)
    assert (apart["device_budget"], apart["quiet"]) == ("None", "False")


def test_a_daemon_pages_after_its_parent_has_gone(tmp_path):
    os.mkfifo(tmp_path / "go")
    daemon = f"cat go; {sys.executable} worker.py; echo done"
    code = f"import subprocess; subprocess.Popen({daemon!r}, shell=True)"
    command = [*RUN, "--device-budget", "16M", "-c", code]
    with processes.Process(command, env=processes.environment("sim"), cwd=tmp_path) as parent:
        parent.finish(timeout=60)
        (tmp_path / "go").write_text("")
        wait_until(lambda: "done" in parent.output()[0])
        output, errors = parent.output()
    assert output == "16 1\ndone\n" and errors.count("peak use") == 1


def install(folder):
    """Makes an environment with a copy of oversub of its own, and returns its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    copy, no_bytecode = packages / "oversub", shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, copy, copy_function=os.symlink, ignore=no_bytecode)
    (copy / "__init__.py").unlink()
    shutil.copy(PACKAGE / "__init__.py", copy)
    shutil.copy(PACKAGE / "_boot/oversub.pth", packages)
    others = [entry for entry in sys.path if entry.endswith("-packages")]
    (packages / "others.pth").write_text("\n".join(others))
    return folder / "bin/python"


def test_a_launch_inside_another_installations_runs_its_own_oversub(run, tmp_path):
    show = "import oversub; print(oversub.__file__)"
    inner = [install(tmp_path / "env"), "-m", "oversub", "run", "-c", show]
    outcome = run([*RUN, "--", "env", "-u", "PYTHONPATH", *inner])
    assert Path(outcome.stdout).is_relative_to(tmp_path / "env")


def test_once_installed_it_leaves_pythonpath_alone_and_needs_none(run, tmp_path):
    python = install(tmp_path / "env")
    commands = f"echo '\"'$PYTHONPATH'\"'; PYTHONPATH=. {python} state.py; {python} -I state.py"
    code = "import subprocess, sys; subprocess.run(sys.argv[1], shell=True)"
    outcome = run([python, "-m", "oversub", "run", "-c", code, commands], env={"PYTHONPATH": "/x"})
    seen, replaced, isolated = states(outcome)
    assert (seen, replaced["started"], isolated["started"]) == ("/x", True, False)


@pytest.mark.parametrize("option", ["-I", "-E"])
def test_an_isolated_program_stays_so_and_its_workers_inherit(run, tmp_path, option):
    python = install(tmp_path / "env")
    (tmp_path / "isolated.py").write_text(
        "import multiprocessing, sys\n"
        "def show():\n"
        "    print(sys.flags, sys.path, 'oversub.launch.lifecycle' in sys.modules, flush=True)\n"
        "if __name__ == '__main__':\n"
        "    print(sys.orig_argv[1:])\n"
        "    show()\n"
        "    multiprocessing.get_context('spawn').Process(target=show).start()\n"
    )
    plain = run([python, option, "isolated.py"], env={"PYTHONPATH": "/x"})
    ours = run([python, "-m", "oversub", "run", option, "isolated.py"], env={"PYTHONPATH": "/x"})
    assert ours.stdout == plain.stdout.replace("] False", "] True")
    assert ours.stdout.count("] True") == 2
