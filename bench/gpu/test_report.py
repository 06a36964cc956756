"""The harness's own verdicts, which need no GPU."""

import publish
import pytest
import tables
from links import Links
from report import Comparison, Overhead, PeerResult, Report, Result, merge, same_print
from runs import Record
from workloads import GIB, Workload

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


def judged(seconds=0.08, printed="step 1.0", host_peak=GIB):
    workload = Workload("name", "program.py", 1.3, warmup=0, steps=1, data=6 * GIB)
    plain, paged = Record(["step 1.0"], [0.01], context_size=GIB), Record([printed], [seconds])
    result = Result(workload, plain, paged, host_peak=host_peak)
    result.judge(LINKS)
    return result


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "met"),
        ({"seconds": 0.2}, "missed"),
        ({"printed": "step 2.0"}, "**wrong result**"),
        ({"seconds": 0.2, "host_peak": 7 * GIB}, "**over the host budget**; missed"),
    ],
)
def test_verdict(change, verdict):
    assert tables.verdict(judged(**change)) == verdict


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
    assert "| `name` | Tool | 800.0 ms | 10.0 | **3.00 GiB** | 1.00 GiB |  |" in lines
    links = "to device 53.7, to host 53.7, both ways 42.9, disk write 1.1, disk read 2.1"
    assert lines[-2:] == [
        f"| tool-name | abc1234 | {links} | GPU A |",
        "| all others | not recorded |  | GPU B |",
    ]


def test_publishing_replaces_only_the_marked_part_of_the_page():
    page, reports = publish.PAGE.read_text("utf-8"), [Report("GPU", results=[judged()])]
    written = publish.with_results(page, reports)
    assert written.startswith(page.partition(publish.BEGIN)[0])
    assert written.endswith(page.partition(publish.END)[2])
    marked = written.partition(publish.BEGIN)[2].partition(publish.END)[0]
    assert "| `name` | 2G, 6G | 80.0 ms |" in marked and "tiny_operations" not in marked
    assert publish.with_results(written, reports) == written
