"""Traces of real programs that spill: the report names their lines."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

MIB = 1 << 20
SCARCE = ("--device-budget", "256M", "--host-budget", "4G", "--memory", "paged")

PROGRAM = """\
import {module} as xp
def full(value):
    return xp.full((16 << 20,), value, dtype=xp.float32{where})  # kept
arrays = [full(index) for index in range(8)]
for _ in range(3):
    for array in arrays:
        doubled = array * 2  # temporary
        array += doubled
        del doubled
assert [float(array[-1]) for array in arrays] == [27 * index for index in range(8)]
"""
KEPT, TEMPORARY = 3, 7


def report_of(trace):
    command = [sys.executable, "-m", "oversub", "report", trace, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(("module", "where"), [("cupy", ""), ("torch", ", device='cuda'")])
@pytest.mark.maps_host
def test_the_report_names_the_lines_of_a_program_that_spills(run_program, tmp_path, module, where):
    trace = str(tmp_path / "job.trace")
    _, stderr = run_program(PROGRAM.format(module=module, where=where), *SCARCE, "--trace", trace)
    content = report_of(trace)
    job = content["job"]
    totals, rows = job["totals"], job["holders"].get("gpu", {}).get("lines", [])
    print(stderr, totals, content["gaps"], job["findings"], job["breakdowns"], sep="\n")
    print(*({**row, "over_time": None} for row in rows), sep="\n")

    assert job["ending"] == "exited" and content["gaps"] == []
    (gpu,) = totals["gpus"]
    assert 128 * MIB <= gpu["peak"] <= gpu["limit"] == 256 * MIB
    assert totals["moved"]["to_host"] > 0 and totals["stalls"] > 0
    lines = {row["line"]: row for row in rows if row["label"].startswith("program0.py:")}
    assert lines[KEPT]["at_peak"] == lines[KEPT]["at_end"] == {"bytes": 512 * MIB, "blocks": 8}
    assert lines[KEPT]["source"].endswith("# kept")
    assert lines[TEMPORARY]["allocated"] == {"bytes": 24 * 64 * MIB, "blocks": 24}
    assert lines[TEMPORARY]["at_end"]["bytes"] == 0
    assert [each["device"] for each in job["breakdowns"]] == [0, None]


GROWING = """\
import {module} as xp
kept = []
while True:
    kept.append(xp.ones((16 << 20,), dtype=xp.float32{where}))
"""


@pytest.mark.parametrize(("module", "where"), [("cupy", ""), ("torch", ", device='cuda'")])
def test_the_report_says_where_memory_ran_out(start_program, tmp_path, module, where):
    trace = str(tmp_path / "job.trace")
    flags = *SCARCE, "--spill-budget", "0", "--trace", trace
    process = start_program(GROWING.format(module=module, where=where), *flags)
    _, stderr = process.communicate(timeout=75)
    assert process.returncode == 1 and "OutOfMemoryError" in stderr, stderr
    job = report_of(trace)["job"]
    first = job["findings"][0]
    assert (first["kind"], first["tone"]) == ("out_of_memory", "error"), job["findings"]
    assert "at program0.py:4," in first["title"], first


PRODUCTS = """
import time, torch
a = torch.randn(4096, 4096, device="cuda")
b = torch.empty_like(a)
start, end = torch.cuda.Event(True), torch.cuda.Event(True)
torch.mm(a, a, out=b)
busy = 0
for _ in range(5):
    start.record()
    for _ in range(40):
        torch.mm(a, a, out=b)
    end.record()
    torch.cuda.synchronize()
    busy += start.elapsed_time(end) / 1000
    time.sleep(0.1)
print(busy)
"""


def activity_of(run_program, tmp_path, program):
    trace = str(tmp_path / "job.trace")
    stdout, _ = run_program(program, *SCARCE, "--trace", trace)
    job = report_of(trace)["job"]
    (activity,) = job["activity"]
    print(activity["busy_seconds"], activity["stalled_seconds"], job["findings"], sep="\n")
    return activity, stdout


@pytest.mark.alone
def test_the_gpus_estimated_busy_time_is_what_events_measure(run_program, tmp_path):
    activity, stdout = activity_of(run_program, tmp_path, PRODUCTS)
    assert activity["busy_seconds"]["gpu"] == pytest.approx(float(stdout), rel=0.15)


def test_a_paging_programs_stalls_have_causes(run_program, tmp_path):
    program = PROGRAM.format(module="torch", where=", device='cuda'")
    activity, _ = activity_of(run_program, tmp_path, program)
    busy, stalled = activity["busy_seconds"], activity["stalled_seconds"]
    assert all(busy[name] > 0 for name in ("gpu", "to_host", "remapping", "pinning"))
    assert stalled["other"] < 0.2 * sum(stalled.values())
