"""`oversub tune` on traces with no GPU work."""

import json

import pytest
from scripted import GIB, MIB, Script

from oversub.config import profiles


def waiting_job(path, needs, **options):
    """Under 1G, a second for each of `needs`, three quarters of it waiting if that is more."""
    job, stalled, read = Script(**options), 0, 0
    job.tiers["host_limit"] = GIB
    for needed in needs:
        for _ in range(4):
            stalled += 187_500_000 * (needed > GIB)
            read += 100 * MIB * (needed > GIB)
            job.sample(0.25, arrays_stalled=stalled, arrays_read=read, budget_to_hold_all=needed)
    return job.write(path)


@pytest.fixture
def seconds_by_budget(oversub):
    def ask(path, *words):
        advice = json.loads(oversub("tune", path, "--json", *words).stdout)
        return {row["host_budget"] / GIB: row["seconds"] for row in advice["by_host_budget"]}

    return ask


def test_each_part_of_a_run_stops_waiting_at_its_own_budget(seconds_by_budget, tmp_path):
    path = waiting_job(tmp_path / "t", [5 * GIB, 5 * GIB, GIB // 2, 2 * GIB, 2 * GIB])
    budgets = [word for size in ("512M", "1G", "2G", "8G") for word in ("--host-budget", size)]
    assert seconds_by_budget(path, *budgets) == {
        8: pytest.approx(2),
        2: pytest.approx(2 + 1.5 * 3 / 4),
        1: pytest.approx(5),
        0.5: None,
    }
    assert seconds_by_budget(path, "--skip", "3")[1] == pytest.approx(2)


def test_workers_that_wait_side_by_side_count_once(seconds_by_budget, tmp_path):
    path = waiting_job(tmp_path / "t", [3 * GIB] * 4)
    waiting_job(tmp_path / "t.101", [3 * GIB] * 4, pid=101)
    times = seconds_by_budget(path)
    assert (times[1], times[2], times[3]) == pytest.approx((4, 2.5, 1))


def test_the_least_budget_within_the_tolerance_is_written(oversub, tmp_path):
    path = waiting_job(tmp_path / "t", [3 * GIB] * 4)
    shown = oversub("tune", path, "--tolerance", "80%", "-o", tmp_path / "p.yaml").stdout
    assert "4.00 x" in shown and "host_budget: 2.5G" in shown
    assert profiles.load(str(tmp_path / "p.yaml"), "test").keys() == {"host_budget"}


def test_a_run_that_fitted_is_told_how_little_it_needs(oversub, tmp_path):
    shown = oversub("tune", waiting_job(tmp_path / "t", [300 * MIB])).stdout
    assert "host_budget: 300M" in shown and "1.00 x" in shown


@pytest.mark.parametrize(
    ("needed", "words", "complaint"),
    [
        (0, [], "no record of host arrays"),
        (2 * GIB, ["--device-budget", "1G"], "--device-budget is for GPU work"),
        (2 * GIB, ["--skip", "9"], "leaves nothing"),
        (2 * GIB, ["--host-budget", "500M"], "below the budget of the trace"),
    ],
)
def test_what_cannot_be_predicted_is_explained(oversub, tmp_path, needed, words, complaint):
    ended = oversub("tune", waiting_job(tmp_path / "t", [needed]), *words)
    assert ended.returncode != 0 and complaint in ended.stdout + ended.stderr
