"""What a report says, and the command that writes it."""

import json
import os
import random
import time
from collections import defaultdict

import pytest
from recording import Recording
from scripted import (
    EXITED,
    GIB,
    HOST,
    KILLED,
    MIB,
    POOL,
    SIGNALLED,
    Script,
    paging_job,
    thrashing_job,
)

from oversub.tools import trace
from oversub.tools.report import document, page, perfetto


@pytest.fixture
def report(tmp_path):
    def report(first, *others, most=document.EVERYTHING, **options):
        for other in others:
            other.write(tmp_path / f"job.trace.{other.pid}")
        path = first.write(tmp_path / "job.trace", **options)
        return document.build(trace.read_run(path), most=most)

    return report


def findings(content):
    return {each["kind"]: f"{each['title']} {each['text']}" for each in content["job"]["findings"]}


def one_line(sizes):
    job = Script()
    site = job.site(5)
    for size in sizes:
        job.hold(site, size * MIB)
        job.sample()
    return job


def test_totals_holders_and_findings_of_a_paging_job(report):
    content = report(paging_job())
    totals, gpu = content["job"]["totals"], content["job"]["holders"]["gpu"]
    assert totals["gpus"] == [{"device": 0, "peak": 2 * GIB, "limit": 2 * GIB}]
    assert totals["host"] == {"peak": 3 * GIB, "limit": 4 * GIB}
    assert totals["spill"] == {"peak": 1600 * MIB, "limit": 4 * GIB}
    assert list(totals["moved"].values()) == [n * MIB for n in (100_000, 50_000, 3200, 1600, 0, 0)]
    assert totals["stalled_seconds"] == 2.5
    assert [(row["label"], row["at_end"]["bytes"]) for row in gpu["lines"]] == [
        ("train.py:12", 3 * GIB),
        ("train.py:31", 2000 * MIB),
        ("train.py:27", 0),
    ]
    assert gpu["lines"][0]["stacks"][0]["callers"][0]["label"] == "train.py:40"
    assert content["job"]["holders"]["pool"]["cached_at_end"] == 400 * MIB
    found = findings(content)
    assert list(found) == ["out_of_memory", "stalled", "growth", "largest_holder"]
    assert "25% of the time" in found["stalled"] and "--device-budget" in found["stalled"]
    assert found["growth"].startswith("train.py:31 keeps growing")


@pytest.mark.parametrize(
    ("sizes", "grows"),
    [
        ([step + 300 * (step % 3) for step in range(400)], True),
        ([*range(400), 0], True),
        ([500] * 400, False),
        ([300 * (step % 3) for step in range(400)], False),
        ([min(step, 150) for step in range(400)], False),
        ([step % 130 for step in range(400)], False),
    ],
    ids=["under temporaries", "freed at exit", "steady", "temporaries", "warm-up", "sawtooth"],
)
def test_only_a_floor_that_keeps_rising_is_called_a_leak(report, sizes, grows):
    assert ("growth" in findings(report(one_line(sizes)))) == grows


@pytest.mark.parametrize(("start", "grows"), [(250, True), (370, False)])
def test_a_leak_is_found_after_a_long_start_up_but_not_from_a_glimpse(report, start, grows):
    job = Script()
    job.hold(job.site(1), 500 * MIB)
    site = job.site(2)
    for step in range(400):
        job.hold(site, max(step - start, 0) * 10 * MIB)
        job.sample()
    assert ("growth" in findings(report(job))) == grows


def test_a_growing_pool_under_steady_arrays_is_called_fragmentation(report):
    job = Script()
    site = job.site(5)
    for step in range(200):
        job.hold(site, (100 + 4 * step) * MIB, POOL)
        job.hold(site, 100 * MIB, pooled=True)
        job.sample()
    found = findings(report(job))
    assert "growth" not in found and "796 MiB more than the arrays needed" in found["pool_caches"]


def test_a_pool_whose_arrays_were_not_seen_is_not_called_fragmented(report):
    job = one_line([1])
    job.hold(job.site(9), GIB, POOL)
    found = findings(report(job))
    assert "pool_caches" not in found and found["largest_holder"].startswith("train.py:9 held")


def test_the_advice_names_the_budget_of_the_link_that_took_the_time(report):
    job = Script()
    job.sample(1, to_device=4 * GIB, from_spill=GIB, stalled=500_000_000)
    assert "A larger --host-budget" in findings(report(job))["stalled"]


def test_a_run_that_mostly_waited_for_host_arrays_says_so(report):
    content = report(thrashing_job())
    totals, found = content["job"]["totals"], findings(content)
    assert (totals["moved"]["arrays_read"], totals["arrays_stalled_seconds"]) == (20_000 * MIB, 8)
    assert "spilled" not in found and found["stalled"] == (
        "The program waited for the disk 80% of the time (8.0 s) Host arrays read 19.53 GiB from "
        "the disk and wrote 1000 MiB, for up to 1.00 GiB in files: each byte was read 20 times "
        "over. A larger --host-budget would help; oversub tune tells what more RAM would buy."
    )
    assert "with little waiting" in findings(report(thrashing_job(waits=0.01)))["spilled"]


def test_a_brief_helpers_wait_is_no_warning_for_the_job(report):
    helper = Script(pid=101)
    helper.sample(0.2, stalled=10**8, arrays_stalled=10**8)
    assert "stalled" not in findings(report(thrashing_job(waits=0), helper))


def test_waiting_for_host_arrays_is_not_blamed_on_the_device_budget_or_the_program(report):
    job = Script()
    job.record_calls()
    for step in range(10):
        job.launch(step / 10, takes=0.01)
    job.sample(0.1, to_device=GIB, arrays_read=GIB, stalled=8 * 10**8, arrays_stalled=7 * 10**8)
    found = findings(report(job))
    assert "A larger --host-budget" in found["stalled"] and "bottleneck" not in found


def test_a_trace_that_did_not_time_host_arrays_does_not_claim_little_waiting(report):
    job = Script()
    job.tiers = dict(list(job.tiers.items())[:16])  # All that the first release wrote.
    job.sample(spill=GIB)
    assert "does not tell how long" in findings(report(job))["spilled"]


def test_ram_with_no_holder_at_all_belongs_to_no_line(report):
    job = Script()
    job.sample(host=3 * GIB)
    assert "belongs to no source line" in findings(report(job))["largest_holder"]


@pytest.mark.parametrize(
    ("held", "ram", "words"),
    [
        (8, 400, ["Most of the RAM belongs to no", "only 8 MiB: train.py:3 held 2% of"]),
        (300, 400, ["held 75% of", "RAM peaked at 400 MiB"]),
        (1024, 596, ["held 100% of", "1.00 GiB that was allocated. RAM peaked at only 596 MiB"]),
    ],
)
def test_a_share_of_host_memory_is_of_all_of_it(report, held, ram, words):
    job = Script()
    job.hold(job.site(3), held * MIB, HOST)
    job.sample(host=ram * MIB)
    assert all(each in findings(report(job))["largest_holder"] for each in words)


@pytest.mark.parametrize("seed", range(3))
def test_processes_that_take_turns_never_add_up(report, seed):
    """For an hour, so that a step has many turns. Their samples come at different times."""
    jobs, chance = [Script(pid=pid, start=pid * 0.3) for pid in range(3)], random.Random(seed)
    sites = [job.site(5) for job in jobs]
    for job, site in zip(jobs, sites, strict=True):
        job.hold(job.site(1), MIB)
        job.hold(site, 0)
    for _ in range(1200):
        turn = chance.randrange(3)
        for index, job in enumerate(jobs):
            # A turn begins and ends at one moment for all, though each tells the time its own way.
            now = job.seconds
            job.seconds = now + 0.95 - job.start
            job.hold(sites[index], 200 * MIB * (index == turn))
            job.seconds = now
            for _ in range(3):
                job.sample(1)
    job = report(*jobs)["job"]
    gpu = job["holders"]["gpu"]
    assert gpu["at_peak"]["bytes"] == job["totals"]["gpu_arrays"]["peak"] == 203 * MIB
    assert max(gpu["over_time"]) == max(job["timeline"]["gpu_arrays"]) == 203 * MIB


def test_what_a_process_has_only_reserved_is_not_shown_as_a_stranger_to_the_job(report):
    parent, child = Script(), Script(pid=101)
    parent.sample(host_others=330 * MIB)
    child.sample(host_others=130 * MIB)
    for job, total in ((parent, 90), (child, 80)):
        job.breakdown(-1, ("heap", total * MIB, 0, ""))
    child.hold(child.site(1), MIB)
    job = report(parent, child)["job"]
    assert job["timeline"]["host"]["others"] == [30 * MIB]
    assert job["breakdowns"][0]["near_peak"]["used"] == 90 * MIB


def test_the_peak_of_a_job_may_be_at_the_peak_of_no_process(report):
    first, second = (
        one_line([90, 0, 0, 70, 70, 70, 0, 0, 0]),
        one_line([0, 0, 0, 60, 60, 60, 0, 80]),
    )
    second.pid = 101
    gpu = report(first, second)["job"]["holders"]["gpu"]
    assert (
        gpu["at_peak"] == {"bytes": 130 * MIB, "blocks": 2} and 0.03 < gpu["peak_seconds"] <= 0.06
    )


def test_ram_that_was_held_at_different_times_in_one_step_does_not_add_up(report):
    jobs = [Script(pid=pid) for pid in range(2)]
    for step in range(8000):
        for job in jobs:
            job.sample(host=(210 if step // 2 % 2 == job.pid else 10) * MIB)
    assert report(*jobs)["job"]["totals"]["host"]["peak"] == 220 * MIB


@pytest.mark.parametrize(
    ("seen", "ending", "cause"),
    [
        ([], "cut_off", "killed or crashed"),
        ([(EXITED, 0)], "exited", None),
        ([(EXITED, 75)], "cut_off", "status 75"),
        ([(SIGNALLED, 15)], "terminated", None),
        ([(SIGNALLED, 15), (KILLED, 15)], "terminated", None),
        ([(KILLED, 15)], "cut_off", "killed by SIGTERM."),
        ([(SIGNALLED, 15), (KILLED, 11)], "cut_off", "killed by SIGSEGV."),
        ([(SIGNALLED, 9), (KILLED, 9)], "cut_off", "killed by SIGKILL from process 100."),
    ],
)
def test_a_child_that_did_not_close_its_trace_is_judged_by_its_parent(
    report, tmp_path, seen, ending, cause
):
    parent, child = one_line([1] * 5), one_line([1] * 5)
    child.pid = 101
    child.write(tmp_path / "job.trace.101", ended=False)
    for what, number in seen:
        parent.fate(101, what, number)
    content = report(parent)
    assert [each["ending"] for each in content["processes"]] == ["exited", ending]
    assert cause in findings(content)["cut_off"] if cause else "cut_off" not in findings(content)


def test_a_spike_of_one_sample_in_a_long_run_shows(report):
    job = Script()
    for step in range(5000):
        job.sample(1, host=GIB if step == 3333 else MIB)
    program = report(job)["job"]["timeline"]["host"]["program"]
    assert len(program) == 1000 and program.index(GIB) == 666 and program.count(GIB) == 1


def test_a_killed_program_is_said_to_be(report):
    assert "100 MiB of 4.00 GiB" in findings(report(one_line([1]), ended=False))["cut_off"]
    assert list(findings(report(one_line([1])))) == ["fitted", "largest_holder"]


def test_a_warning_is_a_finding_unless_it_repeats_an_error(report):
    job = one_line([1])
    job.message("no room", level=2)
    job.message("no room", level=1)
    assert "alert" not in findings(report(job))
    job.message("refusing memory", level=1)
    assert findings(report(job))["alert"] == "oversub gave a warning after 10 ms refusing memory"


def test_processes_add_up_where_they_overlap_and_share_one_limit(report):
    parent, child, stale = one_line([10] * 300), one_line([20] * 100), one_line([99])
    child.pid, child.start = 101, 1.0
    stale.pid, stale.run = 102, 8
    content = report(parent, child, stale)
    host = content["job"]["timeline"]["host"]
    assert host["program"] == [100 * MIB] * 100 + [200 * MIB] * 100 + [100 * MIB] * 100
    assert set(host["limit"]) == {4 * GIB} and set(host["others"]) == {0}
    (line,) = content["job"]["holders"]["gpu"]["lines"]
    assert line["over_time"] == [10 * MIB] * 100 + [30 * MIB] * 100 + [10 * MIB] * 100
    assert [each["view"]["totals"]["gpu_arrays"]["peak"] for each in content["processes"]] == [
        10 * MIB,
        20 * MIB,
    ]


@pytest.mark.parametrize(
    ("budget", "visible", "expected"),
    [
        ("8G", ("", ""), [(0, 3, 8)]),
        ("5G", ("", ""), [(0, 3, 5)]),
        ("auto", ("", ""), [(0, 3, 6)]),
        ("4G", ("2,5", "5,2"), [(2, 1, 4), (5, 2, 4)]),
        ("4G", ("GPU-b", "GPU-a"), [(0, 2, 4), (1, 1, 4)]),
    ],
)
def test_gpus_are_merged_only_where_they_are_the_same(report, budget, visible, expected):
    jobs = [Script(pid=1), Script(pid=2)]
    for job, gpus in zip(jobs, visible, strict=True):
        job.note(1, f"visible_gpus\0{gpus}".encode())
        job.note(1, f"setting.device_budget\0{budget}".encode())
        job.gpus[0] = job.pid * GIB, 4 * GIB
        job.sample()
    gpus = report(*jobs)["job"]["totals"]["gpus"]
    assert [(gpu["device"], gpu["peak"] // GIB, gpu["limit"] // GIB) for gpu in gpus] == expected


def test_the_page_stays_small_however_much_happened(report):
    jobs = []
    for pid in range(40):
        jobs.append(job := Script(pid=pid))
        sites = [job.site(line) for line in range(300 if pid == 0 else 3)]
        for step in range(300):
            job.hold(sites[step % len(sites)], step * 7919 % 1000 * MIB)
            job.message(f"notice {step}")
            job.sample(60, host=step * 104729 % 99991 * 4096, to_host=step * step * MIB)
    content = report(*jobs, most=document.FOR_A_PAGE)
    assert len(page.render(content)) < 400_000
    gpu = content["processes"][0]["view"]["holders"]["gpu"]
    assert len(gpu["lines"]) < 100 and gpu["line_count"] == 300


def test_source_is_shown_only_from_the_file_that_ran(report, tmp_path):
    def source(name, age):
        (tmp_path / name).write_text("import cupy\n    x = cupy.ones(9)\n")
        os.utime(tmp_path / name, (1_800_000_000 - age,) * 2)
        job = Script()
        job.note(1, b"host\0" + os.uname().nodename.encode())
        job.hold(job.site(2, str(tmp_path / name)), MIB)
        return report(job)["job"]["holders"]["gpu"]["lines"][0]["source"]

    assert source("a.py", 10) == "x = cupy.ones(9)"
    assert source("edited.py", -10) == source("notes.txt", 10) == ""


def record_overlapping_work(library):
    recording = Recording(library)
    site = recording.site(7, b'"quoted"\\\xff.py')
    kept, freed = recording.allocate(MIB, site), recording.allocate(2 * MIB, site)
    time.sleep(0.02)
    for _ in range(3):
        recording.call("moved", 0, MIB, 10, 0, 0, 0, 0)
    recording.call("stalled", 5, 0, 0, 0, 0, 0)
    recording.free(freed)
    recording.message(b"hello")
    return kept[0]


def test_perfetto_gets_every_event_on_tracks_that_do_not_overlap(run, library, tmp_path):
    run(record_overlapping_work, library)
    recorded = trace.read(tmp_path / "job.trace")
    events = defaultdict(list)
    for event in json.loads("".join(perfetto.export([recorded])))["traceEvents"]:
        events[event["ph"]].append(event)
    assert [(each["name"], each["args"]["bytes"]) for each in events["b"]] == [
        ('gpu: "quoted"\\\\xff.py:7', MIB),
        ('gpu: "quoted"\\\\xff.py:7', 2 * MIB),
    ]
    assert [each["id2"] for each in events["e"]] == [each["id2"] for each in events["b"][::-1]]
    assert ["args" in each for each in events["e"]] == [False, True]
    assert [each["name"] for each in events["X"]] == ["RAM to GPU"] * 3 + ["waiting for memory"]
    ends = {}
    for each in events["X"]:
        assert each["ts"] >= ends.get(each["tid"], 0) and each["dur"] >= 5000
        ends[each["tid"]] = each["ts"] + each["dur"]
    assert events["i"][0]["args"] == {"text": "hello"}
    assert {"RAM", "live gpu"} <= {each["name"] for each in events["C"]}


def test_the_command_writes_each_output(oversub, tmp_path):
    paging_job("\x1b[2J.py").write(tmp_path / "job.trace")
    for _ in range(2):
        done = oversub("report", "job.trace")
        assert done.returncode == 0 and done.stdout.endswith("Wrote job.html\n")
    assert "- \\x1b[2J.py:31 keeps growing" in done.stdout
    assert (tmp_path / "job.html").read_text().startswith("<!doctype html>")
    assert json.loads(oversub("report", "job.trace", "--json").stdout)["version"] == 1
    for _ in range(2):
        assert oversub("report", "job.trace", "--perfetto").returncode == 0
    assert json.loads((tmp_path / "job.perfetto.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["job.html"], "job.html is not an oversub trace"),
        (["job.trace"], "job.html is not a report"),
        (["job.trace", "-o", "job.trace"], "job.trace is a trace"),
        (["job.trace", "-o", "none/a.html"], "cannot write none/a.html: No such file"),
        (["job.trace", "--json", "--perfetto"], "choose one"),
    ],
)
def test_the_command_refuses_in_one_line_and_changes_nothing(oversub, tmp_path, words, problem):
    one_line([1]).write(tmp_path / "job.trace")
    (tmp_path / "job.html").write_text("my own page")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = oversub("report", *words)
    assert done.returncode and problem in done.stderr and done.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_damaged_child_is_named_and_the_rest_reported(oversub, tmp_path):
    one_line([1]).write(tmp_path / "job.trace")
    child = Script(pid=101).write(tmp_path / "job.trace.101")
    child.write_bytes(child.read_bytes()[:-1] + b"?")
    done = oversub("report", "job.trace", "--json")
    assert done.returncode == 0 and "job.trace.101 is damaged" in done.stderr
    assert "left out" in json.loads(done.stdout)["gaps"][0]
