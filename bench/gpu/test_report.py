"""The harness's own verdicts, which need no GPU."""

from dataclasses import replace

import publish
import pytest
import tables
from links import Links
from report import Comparison, Overhead, PeerResult, Report, Result, merge, same_print
from runs import Record, Run
from workloads import DISK, GIB, LORA, PEER, WORKLOADS, Workload

LINKS = Links(
    to_device=50 * GIB, to_host=50 * GIB, both_ways=40 * GIB, disk_write=GIB, disk_read=2 * GIB
)


@pytest.mark.parametrize(
    ("expected", "actual", "same"),
    [
        ("step 1 100.0", "step 1 100.01", True),
        ("step 1 100.0", "step 1 101.0", False),
        ("step 1 31999", "step 1 31998", False),
        ("step 1 1.5 2.5", "step 1 1.5", False),
        ("step 1 nan", "step 1 nan", False),
    ],
)
def test_same_print(expected, actual, same):
    assert same_print(expected, actual, tolerance=1e-3) == same


@pytest.mark.parametrize(
    ("data", "writes", "floor"),
    [(1, 1, (0.01, "plain")), (6, 0, (0.08, "bus")), (6, 1, (0.1, "bus")), (12, 0, (2, "disk"))],
)
def test_floor(data, writes, floor):
    workload = Workload("name", "program.py", 1, warmup=1, steps=1, data=data * GIB, writes=writes)
    assert workload.floor(0.01, LINKS) == floor


def judged(seconds=0.08, printed="step 1.0", host_peak=GIB, **changes):
    workload = Workload("name", "program.py", 1.3, warmup=0, steps=1, data=6 * GIB)
    workload = replace(workload, **changes)
    plain, paged = Record(["step 1.0"], [0.01], context_size=GIB), Record([printed], [seconds])
    result = Result(workload, plain, paged, host_peak=host_peak)
    result.judge(LINKS)
    return result


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "met"),
        ({"seconds": 0.2}, "missed"),
        ({"seconds": 9, "target": None}, "right"),
        ({"printed": "step 2.0"}, "**wrong result**"),
        ({"seconds": 0.2, "host_peak": 7 * GIB}, "**over the host budget**; missed"),
    ],
)
def test_verdict(change, verdict):
    assert tables.verdict(judged(**change)) == verdict


def test_an_interrupted_run_is_not_called_right():
    assert tables.verdict(Result(judged(target=None).workload)) == "**did not finish**"


def peer_of_name(tool, seconds, printed="step 1.0"):
    return PeerResult(tool, tool, "name", record=Record([printed]), seconds=seconds)


@pytest.mark.parametrize(
    ("peers", "verdict"),
    [
        ([(0.1, "step 1.0")], "met"),
        ([(0.1, "step 1.0"), (0.07, "step 1.0")], "missed"),
        ([(0.1, "step 1.0"), (0.07, "step 2.0")], "met"),
        ([(None, "step 1.0")], "not compared"),
        ([], "not compared"),
    ],
)
def test_a_job_is_held_to_its_fastest_peer_that_is_right(peers, verdict):
    result = judged(target=1, against=PEER)
    result.judge_against_rival(Report(peers=[peer_of_name("Tool", *peer) for peer in peers]))
    assert tables.verdict(result) == verdict


def test_a_workload_may_be_held_to_another():
    result = judged(seconds=0.3, name="second", against="name")
    result.judge_against_rival(Report(results=[judged(seconds=0.25), result]))
    assert result.ratio == pytest.approx(1.2) and not result.missed


def test_a_workload_runs_after_the_one_that_it_is_held_to():
    known = {"floor", "plain", "peer", "s"}
    for workload in WORKLOADS:
        assert workload.against in known
        known.add(workload.name)


@pytest.mark.parametrize(("third", "step", "late"), [(1.05, 3, False), (1.2, 4, True)])
def test_steps_until_steady(third, step, late):
    steps = [5, 2, third, *[1] * 9]
    result = Result(LORA, Record(seconds=steps), Record(seconds=steps))
    result.judge(LINKS)
    assert (result.settling_step, result.settles_late) == (step, late)


def test_set_up_is_not_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr("watch.device_use", lambda: 0)
    program = tmp_path / "program.py"
    program.write_text("import time; time.sleep(0.2); print('ready'); print('step')")
    record = Record()
    with Run([str(program)], record, 30) as run:
        run.finish(1)
    assert record.prints == ["step"] and record.seconds[0] < 0.2 <= record.set_up_seconds


@pytest.mark.parametrize(
    ("printed", "cells"),
    [("step 1.0", "80.0 ms | 40.0 ms | 2.00"), ("step 2.0", "**wrong result** | 40.0 ms | ")],
)
def test_the_headline_shows_a_loss_and_never_the_time_of_a_wrong_run(printed, cells):
    peers = [peer_of_name("Slow", 1), peer_of_name("Fast", 0.04)]
    report = Report("GPU", results=[judged(printed=printed, title="a job")], peers=peers)
    assert f"| a job | 2G, 6G | 10.0 ms | {cells} | Fast |" in tables.headline([report])


def test_one_slow_step_counts_against_static():
    workload = Workload("name", "program.py", 1.1, warmup=1, steps=3)
    pair = Comparison(workload, Record(seconds=[9, 1, 1, 1, 9]), Record(seconds=[5, 1, 4, 1, 5]))
    assert pair.ratio == 2 and pair.missed


def test_a_later_report_overrides_and_completes_an_earlier_one(tmp_path):
    peer = PeerResult("tool-name", "Tool", "name", seconds=0.8, device_peak=4 * GIB, host_peak=GIB)
    parts = [
        Report("GPU A", build="abc1234", links=LINKS, results=[judged(seconds=0.2)], peers=[peer]),
        Report("GPU B", results=[judged()], overheads=[Overhead("start-up", 0.3, "s", 0.1)]),
    ]
    for index, part in enumerate(parts):
        part.save(tmp_path / f"{index}.json")
    loaded = [Report.load(tmp_path / f"{index}.json") for index in range(2)]
    assert loaded == parts
    assert merge(loaded).results == parts[1].results
    lines = tables.results(loaded)
    assert "| `name` | Tool | 800.0 ms | 10.00 | **3.00 GiB** | 1.00 GiB |  |" in lines
    links = "to device 53.7, to host 53.7, both ways 42.9, disk write 1.1, disk read 2.1"
    assert lines[-3:-1] == [
        f"| tool-name | abc1234 | {links} | GPU A |",
        "| all others | not recorded |  | GPU B |",
    ]


@pytest.mark.parametrize("group", ["default", DISK])
def test_publishing_replaces_only_the_part_that_was_run(group):
    page, reports = publish.PAGE.read_text("utf-8"), [Report("GPU", results=[judged(group=group)])]
    written = publish.with_results(page, reports)
    above, _, rest = page.partition(publish.BEGIN.format(group))
    below = rest.partition(publish.END)[2]
    assert written.startswith(above) and written.endswith(below)
    marked = written.removeprefix(above).removesuffix(below)
    assert "| `name` | 2G, 6G | 80.0 ms |" in marked and marked.count("<!--") == 2
    assert "`update`" not in marked and "`repeated_sum`" not in marked
    assert publish.with_results(written, reports) == written


def test_publishing_elsewhere_leaves_the_checkout_alone(tmp_path):
    pytest.importorskip("matplotlib")
    before = publish.README.read_text("utf-8")
    publish.publish(tmp_path, [Report("GPU", results=[judged(title="a job")])])
    assert "| a job |" in (tmp_path / "README.md").read_text("utf-8")
    assert (tmp_path / publish.PLOT).exists() and publish.README.read_text("utf-8") == before
