"""oversub starts once, and a program begins and ends as it would without it."""

import os
import sys

import pytest

RUN = [sys.executable, "-m", "oversub", "run"]
STRICT = ["-X", "dev", "-X", "warn_default_encoding", "-W", "error", "-bb"]

INTERPRETERS = """
import os, sys
interpreters = __import__("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
def in_subinterpreter(code):
    interpreter = interpreters.create()
    assert interpreters.run_string(interpreter, code) is None
    interpreters.destroy(interpreter)
"""


@pytest.mark.parametrize("start", [False, True], ids=["run", "start"])
def test_a_subinterpreter_is_plain_also_in_a_child(like_python, start):
    code = """
START
assert os.environ.get("BEGAN_AS") != str(os.getpid())
os.environ["BEGAN_AS"] = str(os.getpid())
in_subinterpreter("import sys; print('oversub' in sys.modules, sys.path, flush=True)")
if sys.argv[1:] == []:
    os.system(f"{sys.executable} main.py child")
"""
    assert like_python(INTERPRETERS + code, start=start).count("False [") == 2


def test_a_subinterpreter_cannot_start_oversub_again(run):
    code = """in_subinterpreter('''
import oversub
try:
    oversub.start()
except ImportError as error:
    print(error, flush=True)
''')
import oversub
print(oversub.stats().host.limit > 0)
"""
    outcome = run([*RUN, "-c", INTERPRETERS + code])
    refusal, still_running = outcome.stdout.splitlines()
    assert "interpreter" in refusal and (still_running, outcome.stderr) == ("True", "")


def test_running_site_again_starts_nothing(like_python):
    code = """
        import os, site, sys
        print("began", flush=True)
        site.main()
        print(sys.path, flush=True)
        if sys.argv[1:] == []:
            os.system(f"{sys.executable} -S main.py child")
    """
    assert like_python(code).count("began") == 2


@pytest.mark.parametrize("way", ["run", "start", "observe", "shell"])
def test_the_strictest_options_bring_no_warning(run, tmp_path, way):
    (tmp_path / "job.yaml").write_text("extends: desktop\ntrace: job.trace\nquiet: true")
    (tmp_path / "main.py").write_text(
        "import os, subprocess, sys, oversub\n"
        "oversub.start()\n"
        "str(oversub.stats())\n"
        "if os.fork():\n"
        "    os.wait()\n"
        f"    subprocess.run([sys.executable, *{STRICT}, '-c', ''], check=True)\n"
    )
    words = {
        "run": [*RUN[1:], "main.py"],
        "start": ["main.py"],
        "observe": [*RUN[1:], "--observe", "main.py"],
        "shell": [*RUN[1:], "--", "true"],
    }
    outcome = run([sys.executable, *STRICT, *words[way]], env={"OVERSUB_PROFILE": "job.yaml"})
    assert outcome.stderr == ""


@pytest.mark.parametrize("start", [False, True], ids=["run", "start"])
def test_nothing_is_said_of_objects_that_are_alive_at_exit(like_python, start):
    code = """
        import ctypes, os, sys
        START
        if "oversub" in sys.modules:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.modules["oversub._native.host"].usage()))
        if os.fork():
            os.wait()
    """
    like_python(code, start=start)


def test_the_programs_exit_handlers_run_in_order_and_its_random_state_stays(like_python):
    code = """
        import atexit, random
        random.seed(1)
        atexit.register(print, "last")
        START
        atexit.register(print, random.random())
    """
    assert like_python(code, start=True).endswith("last\n")


def test_ignored_and_blocked_signals_are_inherited(run):
    code = (
        "import signal\n"
        "print([signal.getsignal(each) for each in sorted(signal.valid_signals())])\n"
        "print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))"
    )
    parent = (
        "import os, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    assert run(parent, *RUN, "-c", code).stdout == run(parent, sys.executable, "-c", code).stdout


@pytest.mark.parametrize("setting", ["exec <&-", "exec >&-", "exec 2>&-", "rmdir $PWD"])
def test_a_closed_stream_or_a_deleted_folder_at_the_start(run, tmp_path, setting):
    (tmp_path / "main.py").write_text(
        "import os, sys\n"
        "streams = [each is None for each in (sys.stdin, sys.stdout, sys.stderr)]\n"
        "state = f'{streams} {\"oversub.launch.lifecycle\" in sys.modules}'\n"
        "with open(sys.argv[1], 'a') as log:\n"
        "    print(state, file=log)\n"
        "if sys.argv[2:] == []:\n"
        "    os.system(f'{sys.executable} {__file__} {sys.argv[1]} child')\n"
    )
    log, script = tmp_path / "log", f'mkdir -p here; cd here; {setting}; exec "$@"'
    command = ["sh", "-c", script, "sh"]
    plain = run([*command, sys.executable, tmp_path / "main.py", log])
    expected = log.read_text().replace("] False", "] True")
    os.remove(log)
    ours = run([*command, *RUN, tmp_path / "main.py", log])
    assert (log.read_text(), ours.stderr) == (expected, plain.stderr)
