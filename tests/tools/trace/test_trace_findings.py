"""What the page says of real runs, from `oversub run --trace` through to the browser."""

import json
import re
import textwrap

import pytest

MIB = 1 << 20
BUDGET = ("--host-budget", "1G", "--spill-dir", ".")
NO_SPILL = ("--host-budget", "300M", "--spill-budget", "0", "--spill-dir", ".")


@pytest.fixture
def page_of(oversub, open_page, tmp_path):
    def page_of(program, *flags, status=0):
        (tmp_path / "program.py").write_text(textwrap.dedent(program).lstrip())
        done = oversub("run", *(flags or BUDGET), "--trace", "job.trace", "program.py")
        assert done.returncode == status, done.stderr
        assert oversub("report", "job.trace").returncode == 0
        return open_page(tmp_path / "job.html")

    return page_of


def mebibytes(text):
    number, unit = re.search(r"([\d.]+) ([KMG])iB", text).groups()
    return float(number) * 1024 ** ("KMG".index(unit) - 1)


def finding(shown, pattern, tone=""):
    """The match in the title of the only such finding, and its text."""
    matches = [(re.search(pattern, title), text) for title, text in shown.findings(tone).items()]
    (found,) = [each for each in matches if each[0]]
    return found


def assert_ran_out(shown, title, words):
    assert words in finding(shown, title, "error")[1]
    assert not any("warning" in title for title in shown.findings())
    assert set(shown.texts("#messages .badge")) - {"notice"} == {"out of memory"}
    assert "out of memory" in shown.texts("#timeline .mark-name")
    assert len(shown.texts("#timeline .mark.error")) >= len(shown.texts("#timeline .chart"))


def test_a_memory_error_is_an_error_at_the_line_that_asked(page_of):
    program = """
        import numpy as np
        kept = np.ones(8 << 20)
        try: np.ones(1 << 30)
        except MemoryError: pass
        np.ones(1 << 27)
    """
    shown = page_of(program, *NO_SPILL, status=1)
    assert_ran_out(
        shown, "^Memory ran out 2 times, last at program.py:5,", "cannot allocate 1.00 GiB"
    )


def test_refused_python_objects_are_an_error_and_their_line_is_found(page_of):
    program = """
        kept = None
        try:
            while True: kept = kept, bytes(400)
        except MemoryError: pass
    """
    shown = page_of(program, *NO_SPILL)
    assert_ran_out(shown, "^Memory ran out.* at program.py:3,", "refusing memory")
    assert int(finding(shown, r"^program.py:3 held (\d+)%")[0][1]) > 80


def test_a_program_that_oversub_ends_ran_out_of_memory(page_of):
    program = """
        import mmap
        own = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
        for page in range(0, len(own), 4096): own[page] = 1
    """
    shown = page_of(program, *NO_SPILL, status=75)
    assert_ran_out(shown, "^Memory ran out after", "out of host memory")
    assert "Most of the RAM belongs to no source line" in shown.findings()


@pytest.mark.parametrize(
    "flags", [("--observe",), ("--device-budget", "16M", *NO_SPILL)], ids=["observed", "paged"]
)
def test_a_full_gpu_is_an_error_at_the_line_that_asked(page_of, flags):
    program = """
        import ctypes
        from support.cuda import Cuda, MiB
        cuda, driver, pointer = Cuda().start(), ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        cuda.alloc(8 * MiB)
        assert driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(4 << 30)) == 2
        raise SystemExit(driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(2 << 30)))
    """
    shown = page_of(program, *flags, status=2)
    assert_ran_out(shown, "^Memory ran out 2 times, last at program.py:6,", "2.00 GiB")


def test_a_long_import_is_no_leak(page_of, tmp_path):
    library = tmp_path / "site-packages" / "slow.py"
    library.parent.mkdir()
    library.write_text(
        "import time\ntables = [(bytearray(1 << 18), time.sleep(0.003)) for _ in range(400)]\n"
    )
    shown = page_of("import sys\nsys.path.append('site-packages')\nimport slow\n")
    assert finding(shown, r"^program.py:3 held \d+% of the host memory")
    assert not any("leak" in title for title in shown.findings())


def test_a_leak_of_small_blocks_is_found_and_shares_are_of_all_the_memory(page_of):
    program = """
        import time, numpy as np
        def keep():
            kept.append(np.ones(10_000))
        large, kept = np.ones(1 << 20), []
        for step in range(4000):
            keep()
            np.ones(10_000).sum()
            if step % 20 == 0: time.sleep(0.003)
    """
    shown = page_of(program)
    _, text = finding(shown, "^program.py:3 keeps growing", "warning")
    assert mebibytes(text) == pytest.approx(305, rel=0.08)
    assert int(re.search(r"([\d,]+) blocks", text)[1].replace(",", "")) == pytest.approx(
        4000, rel=0.1
    )
    share, text = finding(shown, r"^program.py:3 held (\d+)% of the host memory")
    ram = shown.tiles()["RAM peak"]
    assert f"RAM peaked at {ram}" in text
    assert int(share[1]) == pytest.approx(100 * mebibytes(text) / mebibytes(ram), abs=1)
    sizes = shown.texts("#left td:nth-child(3)")
    assert [mebibytes(each) > 20 for each in sizes] == [True] + [False] * (len(sizes) - 1)

    # The page says that a line opens, and which keys work.
    assert "Click a line" in shown.find("#holders .help").text
    assert shown.texts("#timeline kbd") == ["←", "→", "+", "\N{MINUS SIGN}", "Esc"]
    marker = "getComputedStyle(document.querySelector('#holders summary')).listStyleType"
    assert shown.evaluate(marker) == "disclosure-closed"
    shown.find("#holders summary").click()
    assert "program.py:6" in shown.find("#holders details").text


def test_sampled_blocks_keep_their_bytes_and_alignment_and_leave_when_freed(oversub, tmp_path):
    program = """
        import ctypes, random
        libc, chance, live = ctypes.CDLL(None), random.Random(1), []
        for name in ("malloc", "calloc", "realloc", "memalign"):
            getattr(libc, name).restype = ctypes.c_void_p
        for step in range(12_000):
            size, way = chance.choice([1, 100, 5000, 60_000, 131_071, 140_000]), chance.randrange(4)
            if way == 0 or len(live) > 200:
                old, kept, byte = live.pop(chance.randrange(len(live))) if live else (None, 0, 0)
                block = libc.realloc(ctypes.c_void_p(old), size)
                assert ctypes.string_at(block, min(kept, size)) == bytes([byte]) * min(kept, size)
            elif way == 1:
                block = libc.calloc(1, size)
                assert ctypes.string_at(block, size) == bytes(size)
            else:
                block = libc.memalign(16384, size) if way == 2 else libc.malloc(size)
                assert way == 3 or block % 16384 == 0
            ctypes.memset(block, step % 255 + 1, size)
            live.append((block, size, step % 255 + 1))
            if step % 2: libc.free(ctypes.c_void_p(live.pop(chance.randrange(len(live)))[0]))
        for block, _, _ in live: libc.free(ctypes.c_void_p(block))
    """
    done = oversub("run", *BUDGET, "--trace", "job.trace", "-c", textwrap.dedent(program))
    assert done.returncode == 0, done.stderr
    host = json.loads(oversub("report", "job.trace", "--json").stdout)["job"]["holders"]["host"]
    lines = [line for line in host["lines"] if line["file"] == "<string>"]
    asking = [line for line in lines if line["line"] in (10, 13, 16)]
    assert len(asking) == 3 and all(line["sampled"] for line in asking)
    assert sum(line["allocated"]["bytes"] for line in asking) == pytest.approx(643 * MIB, rel=0.1)
    assert [line["at_end"]["bytes"] for line in asking] == [0] * 3


WORKERS = """
import multiprocessing, os, time, numpy as np
def work(size):
    array = np.ones(size << 17)
    time.sleep(0.1)
"""


def test_workers_that_end_in_the_usual_ways_are_not_blamed(page_of):
    program = """
def linger(ready):
    work(2), ready.release(), time.sleep(60)
with multiprocessing.Pool(2) as pool:
    pool.map(work, [2] * 4)
ready = multiprocessing.Semaphore(0)
multiprocessing.Process(target=linger, args=[ready], daemon=True).start()
ready.acquire()
if os.fork() == 0:
    work(2), os._exit(0)
os.wait()
"""
    shown = page_of(WORKERS + program)
    assert shown.findings("error") == {} and shown.texts(".mark.error") == []
    assert len(shown.texts("#processes tbody tr")) >= 4
    assert set(shown.texts("#processes .badge")) == {"ended by the job"}


@pytest.mark.parametrize("size", [2, 0], ids=["traced", "too small for a trace"])
def test_a_worker_that_is_killed_in_mid_job_is_a_finding_of_the_job(page_of, tmp_path, size):
    program = f"""
from concurrent.futures import ProcessPoolExecutor
def die():
    work({size})
    with open("pid", "w") as file: file.write(str(os.getpid()))
    os.kill(os.getpid(), 9)
with ProcessPoolExecutor(2) as pool:
    other = pool.submit(exec, "import time; kept = bytearray(2 << 20); time.sleep(60)")
    assert pool.submit(die).exception()
"""
    shown = page_of(WORKERS + program)
    ((title, text),) = shown.findings("error").items()
    assert title.startswith(f"Process {(tmp_path / 'pid').read_text()} stopped abruptly after")
    assert text.startswith("It was killed by SIGKILL.") and "other process" not in text
    assert shown.texts("#timeline .mark-name") == ["stopped abruptly"]


def test_workers_that_hold_memory_at_different_times_do_not_add_up(page_of):
    program = """
def take_turn(lock):
    with lock: work(200)
lock = multiprocessing.Lock()
workers = [multiprocessing.Process(target=take_turn, args=[lock]) for _ in range(2)]
for worker in workers: worker.start()
for worker in workers: worker.join()
"""
    shown = page_of(WORKERS + program)
    ram = mebibytes(shown.tiles()["RAM peak"])
    assert mebibytes(finding(shown, "^program.py:3 held")[1]) == 200 and 200 < ram < 300
    assert 200 <= mebibytes(shown.texts("#holders tr.total td")[2]) < ram
    assert (
        max(map(mebibytes, filter(re.compile("MiB").search, shown.texts("#holders .key b")))) == 200
    )


def test_arrays_in_files_are_not_given_as_a_second_peak(page_of):
    program = "import numpy as np\nkept = [np.ones(100 << 17) for _ in range(3)]"
    shown = page_of(program, "--host-budget", "200M", "--spill-dir", ".")
    ram = shown.tiles()["RAM peak"]
    _, text = finding(shown, "^program.py:2 held")
    assert mebibytes(text) == 300 and f"RAM peaked at only {ram}" in text
    assert f"RAM peaked at {ram}" in shown.find("#holders .help").text
