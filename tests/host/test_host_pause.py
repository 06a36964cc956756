"""A program cannot tell that its threads were held while its arrays moved."""

import os
import textwrap

import pytest
from support.hosted import IO_URING

# Moves three arrays, one after another, while the main thread is in the body of `with moves():`.
MOVES = """
import select, socket, struct, threading

@contextlib.contextmanager
def moves(then=lambda: None):
    def work():
        for _ in range(3):
            time.sleep(0.1)
            x = array(24, 5)
            squeeze()
            moved.append(is_in_file(x) and is_all(x, 5))
        then()
    moved, mover = [], threading.Thread(target=work)
    mover.start()
    yield
    mover.join()
    assert moved == [True] * 3, moved

def timespec(seconds):
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))

def signals(*numbers):
    return (ctypes.c_ulong * 16)(sum(1 << number - 1 for number in numbers))
"""


@pytest.fixture
def paused(hosted):
    return lambda code, **options: hosted(MOVES + textwrap.dedent(code), **options)


@pytest.mark.parametrize("submits", [0, 1])
@pytest.mark.parametrize("masked", [False, True])
def test_a_wait_for_io_uring_lasts_its_whole_time(paused, submits, masked):
    code = f"""
        if not parameters[5] & 1 << 8:
            sys.exit(print("no timeouts"))
        # An entry of zeros completes at once, so only one of the two awaited completions comes.
        struct.pack_into("I", queues, parameters[11], 1)
        assert libc.syscall(426, ring, 1 - {submits}, 0, 0, None, ctypes.c_long(0)) >= 0
        mask, timeout = signals(signal.SIGUSR2), timespec(2)
        wait = (ctypes.c_long * 3)(ctypes.addressof(mask) * {masked}, 8, ctypes.addressof(timeout))
        outcomes = []
        def enter():
            start = time.monotonic()
            result = libc.syscall(426, ring, {submits}, 2, 1 | 8, wait, ctypes.c_long(24))
            outcomes.append((result, time.monotonic() - start > 1.99, list(timeout)))
        threading.Thread(target=enter, daemon=True).start()
        while not outcomes:
            x = array(24)
            squeeze()
            assert is_in_file(x)
        assert outcomes == [({submits}, True, [2, 0])], outcomes
    """
    if paused(IO_URING + textwrap.dedent(code)).stdout:
        pytest.skip("needs io_uring with timeouts")


@pytest.mark.parametrize("late", [None, ""], ids=["run", "start"])
def test_sleeps_and_timeouts_last_their_whole_time(paused, late):
    code = """
        import errno
        poller, semaphore = select.epoll(), ctypes.create_string_buffer(64)
        events, (quiet, _) = ctypes.create_string_buffer(64), socket.socketpair()
        quiet.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timespec(2))
        libc.sem_init(semaphore, 0, 0)
        word = ctypes.c_int()
        waits = {
            "sleep": (lambda: libc.sleep(2), 0),
            "usleep": (lambda: libc.usleep(2_000_000), 0),
            "nanosleep": (lambda: libc.nanosleep(timespec(2), None), 0),
            "the bare call": (lambda: libc.syscall(35, timespec(2), None), 0),
            "poll": (lambda: libc.poll(None, 0, 2000), 0),
            "ppoll": (lambda: libc.ppoll(None, 0, timespec(2), signals(signal.SIGINT)), 0),
            "select": (lambda: libc.select(0, None, None, None, (ctypes.c_long * 2)(2, 0)), 0),
            "epoll_wait": (lambda: libc.epoll_wait(poller.fileno(), events, 1, 2000), 0),
            "sigtimedwait": (
                lambda: libc.sigtimedwait(signals(signal.SIGUSR2), None, timespec(2)), errno.EAGAIN
            ),
            "sem_timedwait": (
                lambda: libc.sem_timedwait(semaphore, timespec(time.time() + 2)), errno.ETIMEDOUT
            ),
            "futex": (
                lambda: libc.syscall(202, ctypes.byref(word), 0, 0, timespec(2)), errno.ETIMEDOUT
            ),
            "recv": (lambda: libc.recv(quiet.fileno(), events, 1, 0), errno.EAGAIN),
        }
        outcomes = {}
        def wait(name):
            start = time.monotonic()
            result = waits[name][0]()
            outcomes[name] = result and ctypes.get_errno(), time.monotonic() - start > 1.99
        waiters = [threading.Thread(target=wait, args=[name]) for name in waits]
        with moves():
            for each in waiters:
                each.start()
            for each in waiters:
                each.join()
        assert outcomes == {name: (error, True) for name, (_, error) in waits.items()}, outcomes
    """
    paused(code, late=late)


def test_timeouts_end_while_arrays_go_on_moving(paused):
    paused("""
        poller, events = select.epoll(), ctypes.create_string_buffer(64)
        waiter = threading.Thread(target=libc.epoll_wait, args=[poller.fileno(), events, 1, 3000])
        waiter.start()
        while waiter.is_alive():
            x = array(24)
            squeeze()
            assert is_in_file(x)
    """)


@pytest.mark.parametrize(
    "send",
    [
        "os.write(ours.fileno(), data)",
        "os.writev(ours.fileno(), parts)",
        "ours.send(data)",
        "ours.sendmsg(parts)",
        "os.sendfile(ours.fileno(), file.fileno(), 0, len(data))",
    ],
)
def test_a_blocking_send_sends_all(paused, send):
    paused(f"""
        import tempfile
        ours, theirs = socket.socketpair()
        data = np.random.default_rng(0).bytes(3_000_000)
        parts, received = [data[:10], data[10:2_000_000], b"", data[2_000_000:]], []
        file = tempfile.TemporaryFile(buffering=0)
        file.write(data)
        with moves(then=lambda: received.append(theirs.recv(len(data), socket.MSG_WAITALL))):
            assert {send} == len(data)
        assert received == [data]
    """)


@pytest.mark.parametrize(
    "receive",
    [
        "ours.recv_into(target, 2000, socket.MSG_WAITALL)",
        "ours.recvmsg_into(np.split(target, [500, 1500]), 0, socket.MSG_WAITALL)[0]",
    ],
    ids=["recv", "recvmsg"],
)
def test_a_receive_into_an_array_that_moves_gets_all(paused, receive):
    paused(f"""
        ours, theirs = socket.socketpair()
        x = array(24)
        target = x.view(np.uint8)[12 * MIB :][:2000]
        theirs.send(b"a" * 1000)
        with moves(then=lambda: theirs.send(b"b" * 1000)):
            assert {receive} == 2000
        assert is_in_file(x) and bytes(target) == b"a" * 1000 + b"b" * 1000
    """)


@pytest.mark.parametrize(
    "wait", ["signal.pause()", "libc.sigsuspend(signals())", "libc.read(os.pipe()[0], None, 1)"]
)
def test_a_wait_ends_for_the_programs_own_signal_and_no_other(paused, wait):
    paused(f"""
        sent = []
        signal.signal(signal.SIGUSR1, lambda *_: None)
        with moves(then=lambda: (sent.append(1), os.kill(os.getpid(), signal.SIGUSR1))):
            {wait}
            assert sent
    """)


SIGNAL_WHEN_HELD = """
import os, signal, sys
sys.stdin.readline()
while "SigBlk:\\tffff" not in open(f"/proc/{os.getppid()}/status").read():
    pass
os.kill(os.getppid(), signal.SIGUSR1)
"""


@pytest.mark.parametrize("wait", ["libc.pause()", "libc.read(pipe[0], None, 1)"])
def test_a_signal_that_comes_while_threads_are_held_still_ends_the_main_threads_wait(paused, wait):
    paused(f"""
        import subprocess
        command = [sys.executable, "-IS", "-c", {SIGNAL_WHEN_HELD!r}]
        sender = subprocess.Popen(command, stdin=subprocess.PIPE)
        pipe, done = os.pipe(), threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: None)
        def keep_moving():
            time.sleep(0.2)
            os.write(sender.stdin.fileno(), b"\\n")
            while not done.is_set():
                x = array(64)
                squeeze()
        threading.Thread(target=keep_moving).start()
        assert {wait} == -1
        done.set()
        sender.stdin.close()
    """)


@pytest.mark.parametrize(
    "setup",
    [
        "for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:\n"
        "    signal.signal(number, lambda *_: os._exit(3))",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "threading.Thread(target=lambda: os._exit(signal.sigwait(signal.valid_signals())), "
        "daemon=True).start()",
        "libc.syscall(14, 0, ctypes.byref(ctypes.c_long(-1)), None, 8)",
        "function = ctypes.cast(libc.getpid, ctypes.c_void_p).value\n"
        "event = struct.pack('PiiPP32x', 0, 0, 2, function, 0)\n"
        "assert not ctypes.CDLL('librt.so.1').timer_create(1, event, timespec(0))",
        "threading.stack_size(128 << 10)\n"
        "for _ in range(1500): threading.Thread(target=signal.pause, daemon=True).start()",
    ],
    ids=["handlers", "sigwait", "bare mask", "timer thread", "many threads"],
)
def test_arrays_move_whatever_the_program_does_with_signals_and_threads(paused, setup):
    paused(f"{setup}\nwith moves(): pass\nos._exit(0)", budget="512M")


def test_no_write_is_lost_and_no_call_is_cut_short_under_stress(hosted, library):
    hosted(f"""
        traffic = ctypes.CDLL({library("traffic")!r})
        for round in range(12):
            x = array(32, 0)
            traffic.start_traffic(*span(x))
            squeeze()
            assert traffic.stop_traffic() == 0
            assert is_in_file(x)
    """)


def test_a_thread_that_cannot_be_held_is_named_and_nothing_is_lost(hosted, library):
    code = f"""
        x = array(96, 7)
        print(ctypes.CDLL({library("traffic")!r}).start_deaf_thread())
        with contextlib.suppress(MemoryError):
            kept = [bytes(900) + b"." for _ in range(220_000)]
        assert is_all(x, 7)
    """
    outcome = hosted(code)
    assert f"thread {outcome.stdout.strip()} is in a call that cannot be paused" in outcome.stderr


def test_a_wait_outlasts_ctrl_z_and_then_moves(paused):
    paused("""
        import subprocess
        subprocess.Popen("sleep .1; kill -STOP $PPID; kill -CONT $PPID", shell=True)
        with moves():
            assert libc.poll(None, 0, 2500) == 0
    """)


def test_a_signal_gives_nobody_a_mutex_with_priority_inheritance(paused):
    paused("""
        mutex, attributes = (ctypes.create_string_buffer(64) for _ in range(2))
        libc.pthread_mutexattr_setprotocol(attributes, 1)
        libc.pthread_mutex_init(mutex, attributes)
        locked, released = threading.Event(), []
        def own_it():
            libc.pthread_mutex_lock(mutex)
            locked.set()
            with moves():
                pass
            released.append(libc.pthread_mutex_unlock(mutex))
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        threading.Thread(target=own_it).start()
        locked.wait()
        start = time.monotonic()
        assert libc.pthread_mutex_lock(mutex) == 0 and time.monotonic() - start > 0.25
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


def test_a_bad_address_in_a_bare_call_is_an_error_as_usual(hosted):
    hosted("assert libc.syscall(14, -1, ctypes.c_long(8), None, 8) == -1")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to be root")
def test_waits_last_where_linux_does_not_tell_of_a_threads_call(paused):
    paused("""
        os.setuid(65534)
        with moves():
            assert libc.poll(None, 0, 1500) == 0
    """)


def test_a_child_that_was_forked_from_a_thread_ends_with_it(hosted):
    hosted("""
        import threading
        x, forker = array(512), threading.Thread(target=os.fork)
        forker.start()
        forker.join()
        assert os.wait()[1] == 0
    """)


def test_the_cpp_library_may_read_the_clock_with_a_bare_system_call(hosted, library):
    code = "x = array(24, 5); squeeze(); assert is_in_file(x) and is_all(x, 5)"
    hosted(code, env={"LD_PRELOAD": library("old_clock")})
