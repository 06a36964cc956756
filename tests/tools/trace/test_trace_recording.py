"""The native writer: what it keeps, and what it does to the program and to other files."""

import errno
import functools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from recording import Recording
from support.paging import wait_until

import oversub
from oversub import _native
from oversub.errors import SettingError
from oversub.tools import trace
from oversub.tools.report import document
from oversub.tools.report.endings import Endings
from oversub.tools.trace import format
from oversub.tools.trace.format import Kind

MIB = 1 << 20


def by_line(recorded, figure):
    sizes = {recorded.sites[o.site].line: getattr(h, figure) for o, h in recorded.holders.items()}
    return {line: size for line, size in sizes.items() if size}


def record_at_random(library, seed):
    recording, chance = Recording(library), random.Random(seed)
    live, held, at_peak = [], dict.fromkeys(range(1, 20), 0), {}
    for _ in range(3000):
        if live and chance.random() < 0.5:
            line, block = live.pop(chance.randrange(len(live)))
            recording.free(block)
            held[line] -= block[1]
        else:
            line, size = chance.randrange(1, 20), chance.randrange(1, MIB)
            live.append((line, recording.allocate(size, recording.site(line))))
            held[line] += size
        if sum(held.values()) > sum(at_peak.values()):
            at_peak = dict(held)
    return [{line: size for line, size in each.items() if size} for each in (held, at_peak)]


@pytest.mark.parametrize("seed", [1, 2])
def test_holders_are_exact_at_the_peak_and_at_the_end(run, library, tmp_path, seed):
    at_end, at_peak = run(record_at_random, library, seed).value
    recorded = trace.read(tmp_path / "job.trace")
    assert at_end != at_peak
    assert (by_line(recorded, "bytes"), by_line(recorded, "bytes_at_peak")) == (at_end, at_peak)
    assert recorded.ended and recorded.event_count == len(list(recorded.events())) == 3000
    assert document.gaps_of_run([recorded]) == []


def record_from_threads(library):
    recording = Recording(library)
    recording.call("churn", 4, 20_000, 10)
    for size in (0, 1, MIB):
        recording.call("event", 200, b"x" * size, size)


def test_events_of_many_threads_are_all_kept_in_order(run, library, tmp_path):
    run(record_from_threads, library)
    recorded = trace.read(tmp_path / "job.trace")
    events = list(recorded.events({Kind.ALLOCATED, Kind.FREED}))
    assert len(events) == 160_000
    assert [time for _, time, _ in events] == sorted(time for _, time, _ in events)
    live = set()
    for kind, _, payload in events:
        address = format.BLOCK.unpack(payload)[4]
        assert (address in live) == (kind == Kind.FREED)
        live ^= {address}
    assert [len(payload) for *_, payload in recorded.events({200})] == [0, 1, MIB]


def outgrow_the_limit(library):
    recording = Recording(library, limit="1M")
    recording.allocate(5 * MIB, recording.site(1))
    late = recording.site(2)
    recording.call("churn", 1, 30_000, 2000)
    for number in range(3000):
        recording.message(b"message %d " % number * 10)
        recording.site(number, b"%d" % number * 50)
        recording.call("breakdown", b"arrays", number, 5000)
    recording.allocate(7 * MIB, late)
    recording.message(b"the last words", "out_of_memory")
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_full_trace_keeps_its_totals_and_last_words_through_sigkill(run, library, tmp_path):
    assert run(outgrow_the_limit, library, check=False).returncode == -signal.SIGKILL
    assert (tmp_path / "job.trace").stat().st_size <= MIB
    recorded = trace.read(tmp_path / "job.trace")
    assert sum(each.bytes for each in recorded.holders.values()) == 12 * MIB
    assert sum(each.total_blocks for each in recorded.holders.values()) == 30_002
    assert len(list(recorded.events())) == recorded.event_count == 60_002 - recorded.dropped_events
    assert recorded.messages[-1].text == "the last words"
    assert recorded.breakdowns[-1].parts[1].size == 2999
    events, notes = document.gaps_of_run([recorded])
    assert f"limit of 1 MiB (trace_limit), so {recorded.dropped_events:,} single events" in events
    assert "no room for some names or messages" in notes


def allocate_through_many_stacks(library):
    recording = Recording(library, limit="1M")
    sites = [recording.site(1, caller=recording.site(line)) for line in range(2, 902)]
    for block in [recording.allocate(MIB, site) for site in sites][::2]:
        recording.free(block)


def test_more_stacks_than_fit_still_count_under_their_line(run, library, tmp_path):
    run(allocate_through_many_stacks, library)
    content = document.build([trace.read(tmp_path / "job.trace")])
    (line,) = content["job"]["holders"]["gpu"]["lines"]
    assert (line["line"], line["at_peak"]["blocks"], line["at_end"]["blocks"]) == (1, 900, 450)
    assert content["gaps"] == []


def change_many_holders(library):
    recording = Recording(library, limit="1M")
    sites = [recording.site(line) for line in range(400)]

    def history():
        return trace.read("job.trace").samples[:-1]

    def is_in_history(size):
        return sum(list(sample.held.values()).count(size) for sample in history()) == len(sites)

    for size in range(1, 7):
        for site in sites:
            recording.allocate(1, site)
        wait_until(functools.partial(is_in_history, size))
    count = len(history())
    wait_until(lambda: len(history()) > count)
    before, after = history()[count - 1 : count + 1]
    return after.time - before.time


def test_history_thins_out_as_it_grows(run, library):
    # Six rounds of 400 holders fill three parts of the history, and each doubles the 10 ms.
    assert run(change_many_holders, library).value >= 75e6


def allocate_and_die(library):
    recording = Recording(library)
    recording.allocate(3 * MIB, recording.site(8))
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_allocation_just_before_sigkill_is_there(run, library, tmp_path):
    run(allocate_and_die, library, check=False)
    recorded = trace.read(tmp_path / "job.trace")
    assert by_line(recorded, "bytes") == {8: 3 * MIB}
    assert document.build([recorded])["job"]["ending"] == "cut_off"


def read_while_running(library):
    recording = Recording(library)
    recording.call("churn", 1, 50_000, 3)
    wait_until(lambda: trace.read("job.trace").event_count == 100_000)
    running = trace.read("job.trace")
    return Endings([running]).of(running).kind


def test_a_running_job_can_be_read_and_needs_no_further_call_to_flush(run, library):
    assert run(read_while_running, library).value == "running"


def fill_the_disk(library):
    recording = Recording(library)
    site = recording.site(4)
    # Python ignores SIGXFSZ, so writes past this fail as they do on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))
    recording.call("churn", 2, 50_000, 3)
    recording.allocate(MIB, site)
    wait_until(lambda: any("cannot write" in m.text for m in trace.read("job.trace").messages))


def test_a_failing_disk_ends_the_log_but_not_the_program_or_the_totals(run, library, tmp_path):
    assert run(fill_the_disk, library).stderr.count("cannot write more of the trace") == 1
    recorded = trace.read(tmp_path / "job.trace")
    assert recorded.ended and recorded.write_error == errno.EFBIG
    assert by_line(recorded, "bytes") == {4: MIB}
    assert len(list(recorded.events())) + recorded.dropped_events == 200_001
    assert "(File too large)" in document.gaps_of_run([recorded])[0]


def record_under_ulimit(library):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))
    Recording(library).call("churn", 1, 50_000, 3)


def test_ulimit_lowers_the_limit(run, library, tmp_path):
    run(record_under_ulimit, library)
    recorded = trace.read(tmp_path / "job.trace")
    assert (recorded.header.limit, recorded.write_error) == (2 * MIB, 0)


def reuse_the_descriptor(library):
    recording = Recording(library)
    links = Path("/proc/self/task").glob("*/fd/*")
    (number,) = {int(n.name) for n in links if os.path.realpath(n).endswith("job.trace")}
    os.dup2(os.open("mine", os.O_RDWR | os.O_CREAT), number)
    recording.message(b"hello")


def test_a_file_of_the_programs_under_the_same_descriptor_is_left_alone(run, library, tmp_path):
    run(reuse_the_descriptor, library)
    assert (tmp_path / "mine").read_bytes() == b""


def memory_growth(library):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = resident()
    Recording(library).call("churn", 1, 400_000, 100)
    return resident() - before


@pytest.mark.skipif("SIM_SANITIZE" in os.environ, reason="sanitizers take memory of their own")
def test_memory_does_not_grow_with_the_trace(run, library, tmp_path):
    assert run(memory_growth, library).value < 8 * MIB
    assert (tmp_path / "job.trace").stat().st_size > 24 * MIB


def refusal(library, path):
    with pytest.raises(SettingError) as error:
        Recording(library, path)
    _native.notice("the program can go on")
    return str(error.value)


def test_a_file_that_is_not_a_trace_is_never_overwritten(run, library, tmp_path):
    (tmp_path / "results.csv").write_text("1,2")
    assert "exists and is not a trace" in run(refusal, library, "results.csv").value
    assert (tmp_path / "results.csv").read_text() == "1,2"
    os.mkfifo(tmp_path / "pipe")
    assert "pipe" in run(refusal, library, "pipe").value
    assert "missing" in run(refusal, library, "missing/job.trace").value


def allocate_at(library, line):
    recording = Recording(library)
    recording.allocate(MIB, recording.site(line))


def start_a_family(library):
    oversub.start(observe=True, trace=os.path.abspath("job.trace"))
    recording = Recording(library)
    site = recording.site(1)
    block = recording.allocate(MIB, site)

    def work():
        recording.free(block)
        recording.allocate(2 * MIB, site)

    for target in (work, lambda: recording.free(block)):
        worker = multiprocessing.get_context("fork").Process(target=target)
        worker.start()
        worker.join()
    code = f"import test_trace_recording as t; t.allocate_at({library!r}, 3)"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {code}"], check=True)


def test_children_write_beside_it_and_an_earlier_runs_files_stay_out(run, library, tmp_path):
    run(start_a_family, library)
    family = trace.read_run(tmp_path / "job.trace")
    assert [by_line(each, "bytes") for each in family] == [{1: MIB}, {1: 2 * MIB}, {3: MIB}]
    assert all(each.ended for each in family)

    stale = family[1].path.read_bytes()
    (tmp_path / "job.trace.1").write_bytes(stale)
    (tmp_path / "job.trace.2").write_text("notes")
    assert len(trace.read_run(tmp_path / "job.trace")) == 3
    run(allocate_at, library, 9)
    assert sorted(path.name for path in tmp_path.glob("job.trace.*")) == [
        "job.trace.1",
        "job.trace.2",
    ]
    family[1].path.write_bytes(stale)
    assert [by_line(each, "bytes") for each in trace.read_run(tmp_path / "job.trace")] == [{9: MIB}]


def start_a_stranger(library):
    allocate_at(library, 1)
    del os.environ["OVERSUB_TRACE_RUN"]
    code = f"import test_trace_recording as t; t.allocate_at({library!r}, 2)"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {code}"], check=True)


def test_a_trace_that_is_being_written_is_joined_and_not_replaced(run, library, tmp_path):
    assert "another process is writing" in run(start_a_stranger, library).stderr
    both = trace.read_run(tmp_path / "job.trace")
    assert [by_line(each, "bytes") for each in both] == [{1: MIB}, {2: MIB}]
