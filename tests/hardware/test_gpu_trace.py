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


@pytest.mark.parametrize(("module", "where"), [("cupy", ""), ("torch", ", device='cuda'")])
def test_the_report_names_the_lines_of_a_program_that_spills(run_program, tmp_path, module, where):
    trace = str(tmp_path / "job.trace")
    _, stderr = run_program(PROGRAM.format(module=module, where=where), *SCARCE, "--trace", trace)
    command = [sys.executable, "-m", "oversub", "report", trace, "--json"]
    content = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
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
