"""Runs native/parts.cpp, which tests the pager's parts one at a time."""

import pytest

pytestmark = [pytest.mark.maps_host, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "part",
    [
        "monitor",
        "timeouts",
        "queue",
        "limits",
        "explainer",
        "fast_path",
        "page_out_race",
        "drop_race",
        "drop_grace",
        "backlog_refusals",
        "backlog_order",
        "backlog_fast_path",
        "windows",
        "boundaries",
        "filter",
        "key_cache",
        "disk_turns",
    ],
)
def test_a_part_works_alone(run, native_programs, part):
    assert run([native_programs / "parts", part]).stdout.endswith("ok\n")


def test_each_error_of_a_move_is_told_once(run, native_programs):
    told = run([native_programs / "parts", "errors"]).stderr.splitlines()
    assert told == ["oversub: the hash failed", "oversub: the copy failed"]
