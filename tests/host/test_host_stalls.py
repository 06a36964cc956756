"""Time in page faults on arrays is a stall, and their bytes are disk traffic, wherever shown."""

import json
import re
import sys
import time

from oversub.config.sizes import parse_size

WARNING = "the program waited for the disk"
OVERSUB = [sys.executable, "-m", "oversub"]

GATHER = """\
import numpy, os, sys, time
data = numpy.ones(400 << 20, "u1")
def gather(seed, seconds):
    random, deadline = numpy.random.default_rng(seed), time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert data[random.integers(data.size, size=2000)].all()
"""


def size_in(pattern, text):
    return parse_size(re.search(pattern.replace("SIZE", r"([\d.]+ \w+)"), text)[1].replace(" ", ""))


def test_stats_count_the_waiting_and_the_bytes_of_arrays_alone(hosted, tmp_path):
    code = f"""
import oversub, resource
def during(work):
    def now():
        stats, used = oversub.stats(), resource.getrusage(resource.RUSAGE_SELF)
        return np.array([time.monotonic(), stats.stalled_seconds, stats.host_arrays.read,
                         512 * used.ru_inblock])
    before = now()
    work()
    time.sleep(0.2)
    return now() - before - [0.2, 0, 0, 0]

passed, stalled, read, by_linux = during(lambda: gather(0, 1))
assert 0.5 * passed < stalled < passed + 0.2, (passed, stalled)
assert 0.7 * by_linux < read <= by_linux + 8 * MIB, (read, by_linux)
assert 200 * MIB < oversub.stats().host_arrays.written < 500 * MIB
assert "host arrays read " in str(oversub.stats())

def other_work():
    with open({str(tmp_path / "own")!r}, "wb+") as own:
        own.write(bytes(16 * MIB))
        os.fsync(own.fileno())
        os.posix_fadvise(own.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert not any(os.pread(own.fileno(), 4096, at * MIB)[0] for at in range(16))
    sum(range(10_000_000))
    time.sleep(0.3)
time.sleep(0.6)
passed, stalled, read, by_linux = during(other_work)
assert stalled < 0.1 * passed and read == 0 < by_linux, (passed, stalled, read)
"""
    hosted(GATHER + code, budget="200M")


def test_one_warning_names_the_line_the_array_and_a_budget_that_cures_it(run, tmp_path):
    workers = """
for seed in range(2):
    if os.fork() == 0:
        gather(seed, float(sys.argv[1]))
        os._exit(0)
assert os.wait()[1] == os.wait()[1] == 0
"""
    (tmp_path / "job.py").write_text(GATHER + workers)

    def told(budget, seconds):
        command = [*OVERSUB, "run", "--host-budget", str(budget), "job.py", str(seconds)]
        return run(command, env={"OVERSUB_STALL_TIMEOUT": 12}).stderr

    short = told("250M", 3)
    assert short.count(WARNING) == 1
    assert "at job.py:6 in gather" in short and "the 400 MiB array from job.py:2" in short
    # The workers did all the reading and the waiting, and said nothing as they ended.
    assert size_in("host arrays read SIZE", short) > 10 << 20
    assert float(re.search(r"stalled ([\d.]+) s", short)[1]) > 1

    cure = size_in("with SIZE, all of its data", short)
    assert cure < 800 << 20
    cured = told(cure, 1.5)
    assert WARNING not in cured and not re.search("host arrays read [1-9]", cured)


def test_top_and_the_report_show_a_program_that_waits(start, run, tmp_path):
    trace = tmp_path / "job.trace"
    code = GATHER + "gather(0, 0.5); print(os.getpid(), flush=True); gather(1, 4)"
    with start(code, "--trace", str(trace), budget="200M") as program:
        while not (said := program.output()[0]):
            assert program.popen.poll() is None
            time.sleep(0.05)
        jobs = json.loads(run([*OVERSUB, "top", "--json"]).stdout)["jobs"]
        program.outcome()
    (shown,) = (each for job in jobs for each in job["processes"] if each["pid"] == int(said))
    assert shown["state_text"] == "waiting for the disk"
    assert shown["rates"]["stalled"] > 0.5 and shown["rates"]["disk_read"] > 0

    view = json.loads(run([*OVERSUB, "report", trace, "--json"]).stdout)["job"]
    assert any("waited for the disk" in finding["title"] for finding in view["findings"])
    assert view["totals"]["moved"]["arrays_read"] > 10 << 20

    advice = json.loads(run([*OVERSUB, "tune", trace, "--json"]).stdout)
    most, *_, traced = advice["by_host_budget"]
    assert 400 << 20 < most["host_budget"] < 700 << 20 and traced["host_budget"] == 200 << 20
    assert most["stalled_seconds"] == 0 and traced["stalled_seconds"] > 2
