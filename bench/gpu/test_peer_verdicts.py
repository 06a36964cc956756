"""How a peer that runs under oversub is judged, which needs no GPU."""

import pytest
import tables
from report import PeerResult, Report, Result
from runs import Record
from workloads import GIB, Workload


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({}, "10.0 x as fast as with its own spilling; target 5: met"),
        ({"seconds": 4}, "2.5 x as fast as with its own spilling; target 5: missed"),
        ({"record": Record(["checksum 1.01"])}, "**wrong result**"),
        ({"host_peak": 7 * GIB}, "**over the host budget**"),
        ({"device_peak": 4 * GIB}, "**over the device budget**"),
    ],
)
def test_a_peer_under_oversub_is_held_to_its_rival_and_the_budgets(change, note):
    workload = Workload("name", "program.py", 1, warmup=0, steps=1, data=6 * GIB)
    rival = PeerResult("alone", "Tool", "name", record=Record(["step", "checksum 1.0"]), seconds=10)
    measured = {"seconds": 1, "device_peak": 3 * GIB, "host_peak": GIB}
    ours = PeerResult("ours", "Both", "name", **measured | {"record": rival.record} | change)
    plain = Result(workload, Record(context_size=GIB))
    report = Report("GPU", results=[plain], peers=[rival, ours])
    ours.judge(workload, report, "alone")
    assert any("| Both |" in line and note in line for line in tables.results([report]))
