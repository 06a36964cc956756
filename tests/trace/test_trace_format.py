"""Reading: the golden trace, later releases' additions, and files that are not sound."""

import gzip
import random
import struct
from pathlib import Path

import pytest
import scripted
from scripted import MIB, Script

from oversub.tools import trace
from oversub.tools.report import document, page, perfetto
from oversub.tools.trace import TraceError, format
from oversub.tools.trace.format import Kind
from oversub.tools.trace.model import Holder, Part

# Written once by the native recorder. Never replace it: every release must go on reading it.
GOLDEN = gzip.decompress(Path(__file__).with_name("version1.trace.gz").read_bytes())
LOG_START = 64 + 2 * 65536


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "job.trace").write_bytes(data)
        return trace.read(tmp_path / "job.trace")

    return read


def flipped(data, *offsets):
    changed = bytearray(data)
    for offset in offsets:
        changed[offset] ^= 0x10
    return changed


def test_the_golden_trace_of_version_1(read):
    golden = read(GOLDEN)
    assert golden.ended and golden.header.limit == MIB
    assert golden.facts["setting.trace_limit"] == "1M"
    holders = {
        (*golden.sites[owner.site][:3], *owner[1:]): holder
        for owner, holder in golden.holders.items()
    }
    assert holders == {
        ("train.py", 12, "step", 0, True, 0): Holder(8 * MIB, 1, 8 * MIB, 1, 8 * MIB, 8 * MIB, 1),
        ("train.py", 12, "step", 1, False, 0): Holder(*[32 * MIB, 1] * 2, 32 * MIB, 32 * MIB, 1),
        ("caf\\xe9.py", 3, "load", 0, False, 0): Holder(0, 0, 2 * MIB, 1, 2 * MIB, 2 * MIB, 1),
    }
    assert [(each.level, each.text) for each in golden.messages] == [
        ("notice", "spilling"),
        ("out_of_memory", "no room"),
    ]
    assert golden.breakdowns[-1].parts == (
        Part("GPU 0", 900, "total", "nvidia-smi"),
        Part("arrays", 1000, "estimated", "arrays"),
        Part("the rest", -100, "remainder", ""),
    )
    events = [(kind, payload) for kind, _, payload in golden.events()]
    assert [kind for kind, _ in events] == [64, 64, 64, 66, 67, 200, 65]
    assert format.MOVE.unpack(events[3][1])[1:] == (4096, 16 * MIB, 0, 1, 1)
    assert format.STALL.unpack(events[4][1])[1:] == (6 * MIB, 0)
    assert events[5][1] == b"own"
    last = golden.samples[-1]
    assert (last.gpus[0], last.tiers.allocated) == ((6 * MIB, 64 * MIB, 6 * MIB), 4 * MIB)
    assert last.tiers.host_limit == 1024 * MIB and last.uses[0].peak == 10 * MIB


def test_unknown_records_frames_and_fields_are_skipped(tmp_path):
    plain, later = scripted.paging_job(), scripted.paging_job(extra=b"\xff" * 5)
    later.note(63, b"a new kind")
    later.log += scripted.frame(9, b"not even records")
    later.log += scripted.frame(2, later.record(127, b"a new event"))
    first, second = (
        document.build([trace.read(each.write(tmp_path / "job.trace"))]) for each in (plain, later)
    )
    assert first == second
    assert "a new event" not in "".join(perfetto.export([trace.read(tmp_path / "job.trace")]))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"import torch\n" * 20, "is not an oversub trace"),
        (GOLDEN[:5], "is cut short: only 5 bytes"),
        (GOLDEN[:5000], "is cut short: only 5000 bytes"),
        (GOLDEN[:8] + b"\2" + GOLDEN[9:], "version 2, and this oversub reads up to version 1"),
        (flipped(GOLDEN, 20), "its header does not match"),
        (flipped(GOLDEN, 100, 65536 + 100), "neither copy of its totals"),
        (flipped(GOLDEN, LOG_START + 30), f"is damaged: the data at byte {LOG_START}"),
        (flipped(GOLDEN, LOG_START + 10), f"is damaged: the data at byte {LOG_START}"),
        (flipped(GOLDEN, -1), "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsound_file_gets_an_error_that_names_it(read, data, problem):
    with pytest.raises(TraceError, match=f"job.trace .*{problem}"):
        read(data)


def test_what_is_not_a_file_gets_an_error(tmp_path):
    with pytest.raises(TraceError, match="is not a file"):
        trace.read(tmp_path)
    with pytest.raises(TraceError, match="cannot be read: No such file"):
        trace.read(tmp_path / "none")


@pytest.mark.parametrize("slot", [0, 1])
def test_either_copy_of_the_totals_is_enough(read, slot):
    recorded = read(flipped(GOLDEN, 65536 * slot + 100))
    assert recorded.ended and recorded.holders == read(GOLDEN).holders


def test_a_torn_tail_is_read_and_said(read):
    recorded = read(GOLDEN + scripted.frame(2, bytes(100))[:50])
    assert recorded.event_count == len(list(recorded.events())) == 7
    assert "torn write of 50 B" in document.gaps_of_run([recorded])[0]


def test_a_log_cut_anywhere_is_read_with_its_totals_and_said(read):
    holders = read(GOLDEN).holders
    for size in range(LOG_START, len(GOLDEN), 97):
        recorded = read(GOLDEN[:size])
        assert recorded.holders == holders
        assert "has been cut short" in document.build([recorded])["gaps"][0]


def test_nonsense_under_good_checksums_gives_a_report_or_a_clear_error(tmp_path):
    chance, outcomes = random.Random(1), set()
    for _ in range(300):
        job = Script()
        job.hold(job.site(1), MIB)
        for _ in range(chance.randrange(3)):
            job.sample()
        for _ in range(2):
            kind = chance.choice(list(Kind))
            size = chance.choice([0, 3, 16, 32, 64, 128])
            noise = chance.choice([bytes(size), b"\xff" * size, chance.randbytes(size)])
            head = struct.pack("<IQ", kind | size << 8, chance.getrandbits(chance.choice([20, 64])))
            job.log += scripted.frame(1 + (kind >= 64), head + noise)
        try:
            traces = [trace.read(job.write(tmp_path / "job.trace"))]
            page.render(document.build(traces))
            list(perfetto.export(traces))
            outcomes.add("report")
        except TraceError as error:
            assert "is damaged" in str(error)
            outcomes.add("error")
    assert outcomes == {"report", "error"}
