"""oversub's imports and the program's never get in each other's way."""

import sys

import pytest

RUN = [sys.executable, "-m", "oversub", "run"]
NAMES = ["json", "random", "copy", "token", "typing", "signal", "dataclasses", "yaml", "cuda"]


def write_modules(folder, names, body="IS_MINE = True"):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.py").write_text(body)


@pytest.mark.parametrize("start", [False, True], ids=["run", "start"])
def test_the_program_begins_with_pythons_own_modules(like_python, start):
    code = """
        import os, sys
        START
        print(sorted(name for name in sys.modules if not name.startswith("oversub")), flush=True)
        if sys.argv[1:] == []:
            os.system(f"{sys.executable} main.py child")
    """
    assert "'json'" not in like_python(code, start=start)


def test_no_folder_seems_to_have_been_searched(like_python):
    like_python("import sys; print(sorted(sys.path_importer_cache))")


@pytest.mark.parametrize("start", [False, True], ids=["run", "start"])
@pytest.mark.parametrize(
    "change",
    [
        "sys.path.insert(0, 'own')",
        "sys.path[:] = ['own']",
        "sys.path.insert(0, ''); os.chdir('own')",
        "sys.meta_path.insert(-1, Finder)",
    ],
)
def test_the_programs_modules_win_however_it_adds_them(like_python, tmp_path, change, start):
    write_modules(tmp_path / "own", NAMES)
    code = f"""
        import os, sys
        START
        class Finder:
            def find_spec(name, path, target):
                return sys.meta_path[-1].find_spec(name, path or ["own"])
        {change}
        print(all(__import__(name).IS_MINE for name in {NAMES}))
    """
    assert like_python(code, start=start, env={"OVERSUB_PROFILE": "desktop"}) == "True\n"


def test_the_standard_library_uses_the_programs_module_as_it_would(like_python, tmp_path):
    write_modules(tmp_path, ["random"], "class Random: IS_MINE = True")
    assert like_python("import tempfile; print(tempfile._Random.IS_MINE)") == "True\n"


@pytest.mark.parametrize("place", ["run", "PYTHONPATH", "start", "start, once imported"])
def test_no_module_of_the_programs_is_taken_for_ours(run, tmp_path, place):
    """It has one by every name, but for those that Python needs before oversub can begin."""
    needed = run("import sys; print(*sys.modules)").stdout.split()
    names = sorted({*sys.stdlib_module_names, "yaml", "psutil", "cuda"} - set(needed))
    write_modules(tmp_path, names, "import sys; sys.own.append(__name__)")
    (tmp_path / "job.yaml").write_text("host_budget: 2G")
    (tmp_path / "main.py").write_text(f"""
import os, sys
sys.own = []
if {"once" in place}:
    theirs = [__import__(name) for name in {NAMES}]
    sys.own.clear()
import oversub
oversub.start(profile="job.yaml", trace="job.trace")
try:
    oversub.start(host_bugdet="1G")
except oversub.SettingError as error:
    assert "did you mean host_budget" in str(error)
stats = oversub.stats()
assert stats.host.limit == 2 << 30 and "2.00 GiB" in str(stats) and "host" in stats._repr_html_()
try:
    oversub.keep(None)
except TypeError as error:
    assert "expected an array" in str(error)
assert not {"once" in place} or theirs == [sys.modules[name] for name in {NAMES}]
print(sys.own, flush=True)
if sys.argv[1:] == []:
    os.system(f"{{sys.executable}} main.py child")
""")
    # Not `-m`, for which Python itself would import from the current folder.
    launcher = ["-c", "from oversub.cli import main; main()", "run", "--profile", "job.yaml"]
    command = [sys.executable, *([] if "start" in place else launcher), "main.py"]
    outcome = run(command, env={"PYTHONPATH": tmp_path} if place == "PYTHONPATH" else {})
    assert (outcome.stdout, outcome.stderr) == ("[]\n[]\n", "")


def test_the_search_for_cupti_is_not_misled_by_the_programs_cuda_module(run, tmp_path):
    write_modules(tmp_path, ["cuda"])
    code = (
        "import oversub\n"
        "from oversub.runtime import gpu_setup\n"
        "gpu_setup._CUPTI_WHEELS.clear()\n"
        "oversub.start()\n"
        "import cuda\n"
        "print(cuda.IS_MINE)"
    )
    assert run(code, env={"OVERSUB_CUPTI_LIBRARY": None}).stdout == "True\n"


def test_a_framework_that_oversub_imports_first_gets_the_programs_modules(run, tmp_path):
    write_modules(tmp_path, ["json"])
    write_modules(tmp_path, ["numpy"], "import json, shlex")
    code = (
        "import sys, oversub.outofcore.printing\n"
        "print(sys.modules['numpy'].json.IS_MINE, 'shlex' in sys.modules)"
    )
    assert run(code).stdout == "True True\n"


def test_a_module_that_a_warning_option_names_is_the_programs(like_python, tmp_path):
    write_modules(tmp_path / "own", ["alarms"], "import threading\nclass Alarm(Warning): pass")
    code = "import sys; print('threading' in sys.modules)"
    env = {"PYTHONPATH": tmp_path / "own"}
    assert like_python(code, "-W", "ignore::alarms.Alarm", env=env) == "True\n"


def test_a_module_that_both_import_is_loaded_once(run):
    code = """
import sys
executed = []
sys.addaudithook(lambda event, arguments: event == "exec" and executed.append(arguments[0]))
import dataclasses, decimal, json, numbers, pathlib, pickle, oversub
files = [each.co_filename for each in executed]
assert pickle.__file__ in files and not {dataclasses.__file__, json.__file__} & set(files)
stats = oversub.stats()
assert dataclasses.asdict(stats)["host"]["limit"] == stats.host.limit
assert pickle.loads(pickle.dumps(stats)) == stats
folder = sys.modules["oversub.launch.lifecycle"]._running._gpu.spill_dir
assert isinstance(folder, pathlib.Path) and pickle.loads(pickle.dumps(folder)) == folder
assert isinstance(decimal.Decimal(1), numbers.Number)
"""
    run([*RUN, "-c", code])


def test_such_a_module_is_as_the_programs_own_import_would_leave_it(like_python):
    code = """
        import sys, json
        print(sorted(name for name in sys.modules if name.startswith(("json", "re", "enum"))))
        print(type(json.__spec__.loader), json.__spec__.submodule_search_locations, json.__path__)
        import importlib, importlib.util
        spec = importlib.util.find_spec("bisect")
        copy = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(copy)
        import bisect
        print(type(spec.loader), copy is bisect, importlib.reload(bisect) is bisect)
        del sys.modules["bisect"]
        print(importlib.import_module("bisect") is bisect)
    """
    assert like_python(code).endswith("False True\nFalse\n")


def test_threads_that_import_at_once_get_the_same_modules(like_python):
    code = """
        import _thread, sys, time
        names = ["dataclasses", "tempfile", "typing", "json", "re", "enum", "inspect", "random"]
        got, go = [], []
        def work(name):
            while not go:
                pass
            got.append(__import__(name))
        sys.setswitchinterval(1e-6)
        for name in names:
            _thread.start_new_thread(work, (name,))
        go.append(True)
        while len(got) < len(names):
            time.sleep(0.01)
        import enum, inspect, json, re
        print(all(each is sys.modules[each.__name__] for each in got))
        print(re.enum is enum, inspect.re is re, json.decoder.re is re)
    """
    assert like_python(code) == "True\nTrue True True\n"
