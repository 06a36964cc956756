"""`oversub run` against plain `python`: the same words must give the same outcome."""

import os
import py_compile
import signal
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import oversub

PACKAGE_PARENT = str(Path(oversub.__file__).parent.parent)

SELF_PORTRAIT = """
import os, signal, sys, warnings
print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions, sep="\\n")
print(__name__, __package__, __spec__ and __spec__.name, globals().get("__file__"))
print(sorted(globals()), sys.modules["__main__"].__dict__ is globals(), not sys._getframe().f_back)
print(sys.modules.get("sitecustomize"), sys.stdout.encoding, signal.getsignal(signal.SIGINT))
print([os.environ.get(name) for name in ("LD_PRELOAD", "LC_CTYPE", "_OVERSUB_LAUNCH")])
print(os.environ.get("PYTHONPATH", "").rpartition("/_boot")[2].removeprefix(":"))
"""

SHOW_BUDGET = "from oversub.config.resolution import resolve; print(resolve().host_budget)"


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PACKAGE_PARENT)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("script.py", "extensionless", "-odd.py", "app/__main__.py", "sub/real.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(SELF_PORTRAIT)
    Path("link.py").symlink_to("sub/real.py")
    py_compile.compile("script.py", "compiled.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", SELF_PORTRAIT)


def python(*words, stdin="", **options):
    done = subprocess.run(
        [sys.executable, *words], input=stdin, capture_output=True, text=True, **options
    )
    return done.returncode, done.stdout, done.stderr


def oversub_run(*words, **options):
    return python("-m", "oversub", "run", *words, **options)


def assert_like_python(*words, **options):
    plain = python(*words, **options)
    assert oversub_run("--quiet", *words, **options) == plain
    return plain


@pytest.mark.parametrize(
    "words",
    [
        ["script.py", "--quiet", "--host-budget", "x", "-h", "--help", "--", "", "a b", "-c"],
        ["extensionless"],
        ["link.py"],
        ["compiled.pyc"],
        ["app", "x"],
        ["app.zip", "x"],
        ["--", "-odd.py", "--"],
        ["-m", "script", "--profile", "x"],
        ["-mapp", "--help"],
        ["-c", SELF_PORTRAIT, "-c", "--quiet"],
        ["-", "--quiet"],
        [],
        ["-uOO", "-X", "utf8", "-Werror::BytesWarning", "-W", "ignore::ImportWarning", "script.py"],
        ["--check-hash-based-pycs", "never", "script.py"],
    ],
    ids=lambda words: " ".join(words)[:24].strip(),
)
def test_the_program_sees_what_it_would_under_python(words):
    status, output, _ = assert_like_python(*words, stdin=SELF_PORTRAIT)
    assert status == 0 and "__main__" in output


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('farewell')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("def f(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("import atexit, sys; atexit.register(print, sys.stdin.read())", 0),
        ("import threading; threading.Timer(0.05, print, ['late']).start()", 0),
    ],
)
def test_the_program_ends_as_it_would_under_python(code, status):
    Path("ending.py").write_text(code)
    assert assert_like_python("ending.py", stdin="some\ninput")[0] == status


@pytest.mark.parametrize("words", [["missing.py"], ["missing"], ["-m", "missing"], ["-c"], ["-Z"]])
def test_python_reports_its_own_errors(words):
    assert assert_like_python(*words)[0] != 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_from_outside(number):
    def outcome(*prefix):
        # One line, so that the traceback is the same wherever in it the signal lands.
        code = "import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(60)"
        with subprocess.Popen(
            [sys.executable, *prefix, "-c", code],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        ) as process:
            assert int(process.stdout.readline()) == process.pid
            process.send_signal(number)
            errors = process.stderr.read().splitlines()
            return process.wait(), errors[:2], errors[-1:]

    assert outcome("-m", "oversub", "run", "--quiet") == outcome()


def test_the_programs_modules_win_over_those_that_oversub_imported():
    Path("sub/json").mkdir()
    for name in ("signal.py", "json/__init__.py", "json/decoder.py"):
        Path("sub", name).write_text("print('own', __name__)")
    Path("sub/main.py").write_text("import signal, json.decoder")
    assert assert_like_python("sub/main.py")[1] == "own signal\nown json\nown json.decoder\n"


@pytest.mark.parametrize("descriptor", [0, 2])
def test_a_closed_standard_stream_stays_closed(descriptor):
    code = "import sys; print(sys.stdin is None, sys.stderr is None)"
    assert "True" in assert_like_python("-c", code, preexec_fn=lambda: os.close(descriptor))[1]


def test_a_script_in_a_pipe():
    assert assert_like_python("/dev/stdin", stdin="print('piped')")[1] == "piped\n"


def test_arguments_that_are_not_text_in_the_c_locale(monkeypatch):
    for name in ("LANG", "LC_ALL", "LC_CTYPE"):
        monkeypatch.delenv(name, raising=False)
    assert_like_python("script.py", b"\xff", "\N{SNOWMAN}".encode())


@pytest.mark.parametrize("body", ["print('customized')", "import absent", "raise ValueError('x')"])
def test_the_users_sitecustomize_still_runs(body, monkeypatch):
    Path("sub/sitecustomize.py").write_text(body)
    monkeypatch.setenv("PYTHONPATH", f"sub:{PACKAGE_PARENT}:")
    # The launcher is a Python of its own, and runs it as well.
    _, once, once_on_stderr = python("-c", "")
    status, output, errors = python("script.py")
    assert once or once_on_stderr
    ours = oversub_run("--quiet", "script.py", env=os.environ | {"PYTHONUNBUFFERED": "1"})
    assert ours == (status, once + output, once_on_stderr + errors)


def test_oversub_found_only_in_the_current_folder(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    Path("oversub").symlink_to(Path(PACKAGE_PARENT, "oversub"))
    assert_like_python("sub/real.py")


def test_without_inherit_the_environment_is_the_users_and_children_are_plain(monkeypatch):
    monkeypatch.setenv("OVERSUB_INHERIT", "0")
    show = "import os; print(sorted(os.environ.items()))"
    assert_like_python("-c", show)
    Path("parent.py").write_text(
        "import multiprocessing, sys\n"
        "def loaded(): return 'oversub' in sys.modules\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(loaded(), pool.apply(loaded))\n"
    )
    assert oversub_run("--quiet", "parent.py") == (0, "True False\n", "")


@pytest.mark.parametrize("option", ["-I", "-uE"])
def test_options_that_ignore_the_environment(option, monkeypatch):
    if option == "-I" and sys.version_info < (3, 11):
        pytest.skip("needs -P")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::BytesWarning")
    Path("isolated.py").write_text(
        "import os, sys\n"
        "print(sys.path, sys.warnoptions, sys.flags.no_user_site)\n"
        "print(os.environ['PYTHONPATH'].split(':')[-1], os.environ['PYTHONWARNINGS'])"
    )
    assert assert_like_python(option, "-W", "ignore::ImportWarning", "isolated.py")[0] == 0
    assert oversub_run("--host-budget=3G", option, "-c", SHOW_BUDGET)[:2] == (0, "3G\n")


def test_options_of_the_launching_python_are_passed_on():
    assert python("-OO", "-Bm", "oversub", "run", "--quiet", "script.py") == python(
        "-OO", "-B", "script.py"
    )


def test_python_and_its_tools_by_name(monkeypatch):
    tool = Path("sub/tool").absolute()
    tool.write_text(f"#!{sys.executable} -u\n{SELF_PORTRAIT}")
    tool.chmod(0o755)
    folder, name = os.path.split(sys.executable)
    monkeypatch.setenv("PATH", os.pathsep.join([folder, str(tool.parent)]))
    assert oversub_run("--quiet", "--", "tool", "-x") == python("-u", tool, "-x")
    assert oversub_run("--quiet", "--", name, "-m", "app") == python("-m", "app")
    assert oversub_run("--quiet", sys.executable, "script.py") == python("script.py")
    monkeypatch.setenv("PATH", str(tool.parent))
    assert oversub_run("--quiet", "--", name, "-m", "app") == python("-m", "app")


def test_another_environments_python_is_refused(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    other = str(tmp_path / "env" / "bin" / "python")
    status, output, errors = oversub_run("--", other, "script.py")
    assert (status, output) == (2, "") and f"use {other} -m oversub run" in errors


def test_flags_beat_the_programs_keywords_which_beat_variables_and_the_profile(monkeypatch):
    Path("job.yaml").write_text("host_budget: 1G\ndevice_budget: 1G\nspill_budget: 1G\nquiet: on")
    monkeypatch.setenv("OVERSUB_DEVICE_BUDGET", "2G")
    monkeypatch.setenv("OVERSUB_SPILL_BUDGET", "2G")
    code = (
        "import os; from oversub.config.resolution import resolve; os.chdir('/');"
        "s = resolve(host_budget='3G', device_budget='3G', profile='static');"
        "print(s.host_budget, s.device_budget, s.spill_budget, s.quiet, s.placement)"
    )
    outcome = oversub_run("--profile", "job.yaml", "-u", "--host-budget", "4G", "-c", code)
    assert outcome == (0, "4G 3G 2G True adaptive\n", "")


def test_a_profile_in_a_pipe():
    outcome = oversub_run("--profile=/dev/stdin", "-c", SHOW_BUDGET, stdin="host_budget: 5G")
    assert outcome[:2] == (0, "5G\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--host-budget", "12"], "--host-budget: '12' has no unit"),
        (["--host-budget", "-1G"], "--host-budget: '-1G' is negative"),
        (["--host-budget", "--quiet"], "--host-budget needs a value"),
        (["--device-budget=8M"], "too small to start; write 16M or more"),
        (["--host_budget", "2G"], "did you mean --host-budget?"),
        (["--host-budget", "2M"], "--host-budget"),
        (["--chunk-size", "2M"], "set OVERSUB_CHUNK_SIZE"),
        (["--quiet=maybe"], "write true or false"),
        (["--memory", "pagd"], "did you mean paged?"),
        (["--profile", "desktp"], "--profile: there is no profile 'desktp'; did you mean desktop?"),
        (["--spill-dir", "script.py/spill"], "the spill folder"),
        (["--", "absent"], "'absent' is neither a file nor a program on PATH"),
        (["-S"], "-S hides the packages"),
        (["-u", "--", "sh"], "'-u' is an option of Python's, and 'sh' is not a Python program"),
        (
            ["--observe", "--host-budget=2G"],
            "--observe moves nothing and applies no budget",
        ),
        (["--trace", "script.py"], "--trace: 'script.py' names a program"),
    ],
)
def test_a_mistake_is_one_line_and_the_program_does_not_run(words, message):
    status, output, errors = oversub_run(*words, "script.py")
    assert (status, output) == (2, "")
    assert errors.startswith("oversub: ") and errors.count("\n") == 1 and message in errors


def test_a_broken_installation_stops_the_program(monkeypatch):
    Path("sub/sitecustomize.py").write_text(
        "import sys\nif 'oversub' not in sys.orig_argv:\n"
        "    import oversub.launch.lifecycle; oversub.launch.lifecycle.start = lambda *_: 1 / 0"
    )
    monkeypatch.setenv("PYTHONPATH", f"sub:{PACKAGE_PARENT}")
    status, output, errors = oversub_run("script.py")
    assert (status, output) == (1, "") and "ZeroDivisionError" in errors


def test_an_ordinary_start_imports_nothing_heavy():
    status, _, imports = python("-X", "importtime", "-m", "oversub", "run", "-c", "")
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert status == 0 and "oversub.launch.lifecycle" in modules
    assert not modules & {"yaml", "typer", "rich", "numpy", "torch", "cupy"}


def test_help_lists_the_flags():
    status, output, _ = oversub_run("--quiet", "-h")
    assert status == 0 and "--host-budget SIZE" in output and "--profile NAME|FILE" in output
