"""Each rung, from moving arrays and GPU chunks to ending the program."""

import sys
import textwrap

import pytest
from support import processes

ESCAPE = """
    import mmap
    def escape(mib):
        memory = mmap.mmap(-1, mib * MIB)
        np.frombuffer(memory, np.uint8).fill(1)
        return memory
"""


def test_ordinary_arrays_make_way_for_objects(hosted):
    outcome = hosted("""
        arrays = [array(60, 5)] + [array(1, 5) for _ in range(40)]
        assert usage().spill.used == 0
        objects = None
        for i in range(160 * MIB // 1024):
            objects = (objects, bytes(900))
        assert all(is_all(x, 5) for x in arrays)
        os._exit(0)
    """)
    assert outcome.peak_rss_mib < 1.05 * 256
    assert "refusing" not in outcome.stderr


@pytest.mark.parametrize(
    "growth",
    [
        "for i in range(10**9): kept.append(str(i))",
        "for i in range(10**9): kept.append(bytes(5000))",
        "kept.extend(range(10**8))",
        "kept.append(('ab ' * 30_000_000).split())",
    ],
)
def test_growth_that_cannot_move_is_a_memory_error_to_survive(hosted, growth):
    code = f"""
        x = array(64, 7)
        for attempt in range(2):
            kept = []
            try:
                {growth}
            except MemoryError:
                del kept
                print("caught")
        assert is_all(x, 7) and len([str(i) for i in range(10**5)]) == 10**5
    """
    outcome = hosted(code, budget="512M")
    assert outcome.stdout == "caught\n" * 2
    assert "--host-budget" in outcome.stderr
    assert outcome.peak_rss_mib < 1.1 * 512


def test_a_program_that_handles_sigterm_gets_to_save_its_work(hosted):
    code = """
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("saved"), sys.exit(0)))
    memory = escape(400)
    time.sleep(60)
    """
    outcome = hosted(ESCAPE + code, "--quiet", status=75)
    assert outcome.stdout == "saved\n"
    assert "out of host memory" in outcome.stderr
    assert "SIGTERM: the program has 10 s" in outcome.stderr


def test_any_other_python_program_unwinds(hosted):
    code = """
    try:
        memory = escape(400)
        time.sleep(60)
    finally:
        print("saved")
    """
    assert hosted(ESCAPE + code, status=75).stdout == "saved\n"


def test_the_budget_alone_does_not_cut_the_grace_period_short(hosted):
    code = """
    try:
        memory = escape(1500)
        time.sleep(60)
    finally:
        print("saved")
    """
    assert hosted(ESCAPE + code, late="", status=75).stdout == "saved\n"


def test_the_grace_period_ends(hosted):
    code = """
    signal.signal(signal.SIGTERM, lambda *_: None)
    memory = escape(400)
    time.sleep(600)
    """
    outcome = hosted(ESCAPE + code, env={"OVERSUB_GRACE_PERIOD": "0.3"}, status=75)
    assert "did not end when asked" in outcome.stderr


def test_ignoring_memory_errors_leads_to_the_end(hosted):
    code = """
        kept = []
        while True:
            with contextlib.suppress(MemoryError):
                kept.append(bytes(5000))
    """
    assert hosted(code, status=75).stderr.count("refusing memory") >= 2


def test_cold_gpu_chunks_give_way_even_if_the_paused_thread_holds_a_lock(hosted, library):
    code = f"""
        user = ctypes.CDLL({library("ledger_user")!r})
        user.fill_budget_with_chunks()
        user.start_spilling_chunks()
        x = np.empty(256 * MIB, np.uint8)
        user.touch_under_driver_lock(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.size))
        assert is_all(x, 1) and usage().spill.used == 0
        wait_until(lambda: usage().host.used <= 512 * MIB)
        assert 128 * MIB < usage().host.charged < 256 * MIB

        y = array(1024)
        assert is_all(y, 1) and usage().host.charged > 32 * MIB
    """
    hosted(code, budget="512M")


def test_making_room_moves_gpu_chunks_and_arrays(hosted, library):
    code = f"""
        x = array(128)
        user = ctypes.CDLL({library("ledger_user")!r})
        user.fill_budget_with_chunks()
        user.start_spilling_chunks()
        assert make_room(400 * MIB)
        assert usage().host.used <= 112 * MIB
        assert not make_room(510 * MIB)
        assert is_all(x, 1)
    """
    hosted(code, budget="512M")


def test_memory_that_a_device_pins_stays_in_ram(hosted, library):
    code = f"""
        user = ctypes.CDLL({library("ledger_user")!r})
        user.pin.restype = ctypes.c_bool
        def pin(x):
            return user.pin(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes))
        def is_private(x):
            for line in open("/proc/self/maps"):
                start, end = (int(word, 16) for word in line.split()[0].split("-"))
                if start <= x[len(x) // 2 :].ctypes.data < end:
                    return line.split()[1] == "rw-p"

        pinned, loose, in_file = array(32), array(32), array(512)
        part = in_file[: 2 * MIB]
        assert pin(pinned) and pin(part) and not pin(in_file)
        part += 1
        make_room(250 * MIB)
        assert is_private(pinned) and is_private(part) and not is_private(loose)
        assert is_all(part, 2) and is_all(in_file[2 * MIB :], 1)
    """
    hosted(code)


def test_a_neighbour_that_takes_everything_stops_only_a_program_that_grows(tmp_path):
    code = """
        import os, pathlib, time
        from oversub._native.host import usage
        from oversub.runtime.governor import Governor
        from oversub.config.resolution import resolve
        def set_available(mib):
            pathlib.Path("new").write_text(f"MemTotal: 4194304 kB\\nMemAvailable: {mib << 10} kB")
            os.renames("new", "proc/meminfo")
        set_available(2048)
        data = b"x" * (300 << 20)
        Governor(resolve(), None, root=pathlib.Path()).start()
        time.sleep(0.3)
        set_available(0)
        while usage().host.used <= usage().host.limit:
            time.sleep(0.01)
        time.sleep(0.5)
        print("spared", flush=True)
        while len(data) < 1 << 30:
            data += data
    """
    outcome = processes.run(textwrap.dedent(code), driver="real", cwd=tmp_path, check=False)
    assert (outcome.returncode, outcome.stdout) == (1, "spared\n")
    assert "MemoryError" in outcome.stderr
    assert "the machine's available memory" in outcome.stderr
    assert "there is no local disk" in outcome.stderr


def test_a_pager_that_dips_into_the_slack_does_not_pause_the_program(hosted, library):
    code = f"""
        ctypes.CDLL({library("ledger_user")!r}).fill_slack_with_chunks()
        time.sleep(0.3)
        assert usage().host.limit - usage().host.used < 8 * MIB and usage().paused_seconds == 0
    """
    hosted(code, budget="1G")


def test_a_stray_pause_signal_never_holds_the_thread_that_moves_a_forks_arrays(hosted):
    hosted("""
        import pathlib
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        def evictors():
            names = pathlib.Path("/proc/self/task").glob("*/comm")
            return [int(name.parent.name) for name in names if "evictor" in name.read_text()]
        x = array(96)
        wait_until(evictors)
        (evictor,) = evictors()
        if (pester := os.fork()) == 0:
            queued = (ctypes.c_int * 32)(33, -1, -1)
            while libc.syscall(297, os.getppid(), evictor, 33, queued) == 0:  # rt_tgsigqueueinfo
                time.sleep(0.0001)
            os._exit(0)
        time.sleep(0.1)
        make_room(200 * MIB)
        os.kill(pester, signal.SIGKILL)
        assert usage().spill.used > 0 and is_all(x, 1)
    """)


def test_a_cached_host_array_gives_way_to_the_real_pager(run):
    code = """
        import ctypes, numpy as np, oversub
        from ctypes import byref, c_size_t, c_uint64, c_void_p
        cuda, context, device = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_uint64()
        assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        x, size = np.arange(1 << 27), 384 << 20
        assert cuda.cuMemAlloc_v2(byref(device), c_size_t(size)) == 0
        for at in range(0, size, 32 << 20):
            target, source = c_uint64(device.value + at), c_void_p(x.ctypes.data + at)
            assert cuda.cuMemcpyHtoD_v2(target, source, c_size_t(32 << 20)) == 0
        for at in range(0, size, 32 << 20):
            target, source = c_void_p(x.ctypes.data + size + at), c_uint64(device.value + at)
            assert cuda.cuMemcpyDtoH_v2(target, source, c_size_t(32 << 20)) == 0
        assert x[size // 8 : size // 4].sum() == x[: size // 8].sum() > 0
    """
    budgets = ["--host-budget", "768M", "--device-budget", "128M"]
    run([sys.executable, "-m", "oversub", "run", *budgets, "-c", textwrap.dedent(code)])


def test_it_volunteers_for_the_oom_killer(hosted):
    hosted("assert int(open('/proc/self/oom_score_adj').read()) >= 500")
