"""A program finds no thread but its own, and none of its code runs on oversub's."""

import functools
import sys

import pytest

# Returns once the governor has been round that many more times, or in a moment if there is none.
TICKS = """
        import sys, time
        def ticks(count, meanwhile=lambda: time.sleep(0.001)):
            lifecycle = sys.modules.get("oversub.launch.lifecycle")
            for _ in range(count):
                last = lifecycle and lifecycle._running._governor._read_at
                meanwhile()
                while lifecycle and lifecycle._running._governor._read_at == last:
                    meanwhile()
"""


@pytest.fixture(params=["run", "start"])
def like_python(request, like_python):
    return functools.partial(like_python, start=request.param == "start")


def test_blocked_signals_wait_for_the_program_also_in_a_fork(like_python):
    code = """
        import os, signal
        START
        numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        numbers -= {signal.SIGCONT}  # It cancels those that stop a process.
        def check():
            print(signal.pthread_sigmask(signal.SIG_BLOCK, numbers))
            for number in numbers:
                os.kill(os.getpid(), number)
            ticks(1)
            print(all(signal.sigtimedwait([number], 0) for number in numbers), flush=True)
        if os.fork():
            os.wait()
        check()
    """
    assert like_python(TICKS + code) == "set()\nTrue\n" * 2


def test_threading_knows_only_the_programs_threads(like_python):
    code = """
        import _thread, os, threading
        START
        if os.fork():
            os.wait()
        ticks(2)
        names = [each.name for each in threading.enumerate()]
        frames = min(time.sleep(0.01) or len(sys._current_frames()) for _ in range(20))
        print(names, threading.active_count(), _thread._count(), frames, threading.stack_size())
        print(threading.Thread().name, flush=True)
    """
    assert like_python(TICKS + code) == "['MainThread'] 1 0 1 0\nThread-1\n" * 2


def test_the_programs_hooks_and_mocks_are_called_on_its_own_threads_only(like_python):
    code = """
        import os, threading
        threads = set()
        def hook(*_):
            threads.add(threading.get_ident())
        def mocked(function):
            return lambda *arguments: hook() or function(*arguments)
        threading.settrace(hook)
        threading.setprofile(hook)
        START
        if sys.version_info >= (3, 12):
            threading.setprofile_all_threads(hook)
            sys.monitoring.use_tool_id(2, "test")
            sys.monitoring.register_callback(2, sys.monitoring.events.PY_START, hook)
            sys.monitoring.set_events(2, sys.monitoring.events.PY_START)
        sys.addaudithook(hook)
        time.monotonic, time.thread_time = mocked(time.monotonic), mocked(time.thread_time)
        os.statvfs = mocked(os.statvfs)
        ticks(6)
        print(threads - {threading.get_ident()})
    """
    assert like_python(TICKS + code) == "set()\n"


def test_garbage_is_collected_on_the_programs_threads_and_by_its_settings(like_python):
    code = """
        import gc, threading
        START
        threads, settings = set(), set()
        gc.callbacks.append(lambda *_: threads.add(threading.current_thread().name))
        def change_settings():
            for first in (2, 1):
                gc.set_threshold(first)
                gc.disable()
                time.sleep(0)
                settings.add((first, gc.isenabled(), gc.get_threshold()))
                gc.enable()
        gc.set_threshold(1, 7)
        ticks(2)
        sys.setswitchinterval(1e-6)
        ticks(2, change_settings)
        print(sorted((first, enabled, each[:2]) for first, enabled, each in settings))
        before = gc.get_stats()[0]["collections"]
        while gc.get_stats()[0]["collections"] == before:
            kept = [[] for _ in range(1000)]
        print(threads)
    """
    expected = "[(1, False, (1, 7)), (2, False, (2, 7))]\n{'MainThread'}\n"
    assert like_python(TICKS + code) == expected


@pytest.mark.skipif(sys.version_info < (3, 12), reason="os.fork() never warns")
def test_a_fork_warns_of_the_programs_own_threads_only(like_python):
    code = """
        import ctypes, os, pathlib, threading, warnings
        from os import fork
        START
        def warned(fork):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                filters = list(warnings.filters)
                if fork() == 0:
                    os._exit(warnings.filters != filters)
                assert os.wait()[1] == 0 and warnings.filters == filters
            return [os.path.basename(each.filename) for each in caught]
        print(warned(fork), warned(lambda: os.forkpty()[0]), flush=True)
        if fork() == 0:
            print(warned(fork), flush=True)
            libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
            libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
            for task in set(os.listdir("/proc/self/task")):
                # A new thread has every signal blocked until it runs.
                path = pathlib.Path(f"/proc/self/task/{task}/status")
                while "State:\\tR" in path.read_text() and int(task) != os.getpid():
                    pass
            print(warned(fork), flush=True)
            os._exit(0)
        os.wait()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(warned(fork))
    """
    assert like_python(code) == "[] []\n[]\n['main.py']\n['main.py']\n"


def test_the_governor_goes_on_quietly_after_the_program_gives_up_root(like_python):
    code = """
        import os
        START
        if os.fork():
            os.wait()
        if os.getuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        ticks(5)
        print("done")
    """
    assert like_python(TICKS + code) == "done\n" * 2


def test_the_governors_stack_is_small_whatever_the_limit(run):
    code = """
import ctypes, oversub, threading
from oversub.launch import lifecycle
libc, sizes = ctypes.CDLL(None), []
libc.pthread_self.restype = ctypes.c_void_p
def measure():
    attributes, size = ctypes.create_string_buffer(128), ctypes.c_size_t()
    libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    sizes.append(size.value)
threading.stack_size(64 << 20)
oversub.start()
lifecycle._running._governor.tick = measure
while not sizes:
    libc.usleep(1000)
print(sizes[0] <= 2 << 20, threading.stack_size() >> 20)
"""
    assert run(code).stdout == "True 64\n"


def test_an_exit_without_the_exit_handlers_is_clean(like_python):
    code = """
        import atexit
        START
        atexit._clear()
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.6)
        slow = Slow()
    """
    like_python(TICKS + code)
