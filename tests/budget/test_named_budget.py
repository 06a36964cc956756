"""Unrelated launches that join one budget by its name."""

import fcntl
import os
import struct

import pytest
from support.puppets import MIB, resident_mib

NAME = ("--budget-name", "team")
LIMIT = "usage().host.limit // MIB"
MEMBERS = "sorted(member.pid for member in host.members())"


@pytest.fixture
def driver():
    return "real"


@pytest.fixture
def file(stage):
    return stage.shared / "named-team.budget"


def hold(file, first_byte, count, kind):
    """As other processes would."""
    lock = struct.pack("hhqqi4x", kind, os.SEEK_SET, first_byte, count, 0)
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)


def test_launches_that_start_together_share_it_and_others_do_not(stage, file):
    begun = [stage.begin_launch(*NAME, "--host-budget", "384M") for _ in range(3)]
    ranks = [each.connect() for each in begun]
    outsider = stage.launch("--budget-name", "other", "--host-budget", "384M")
    assert ranks[0](MEMBERS) == sorted(rank.pid for rank in ranks)
    assert outsider(MEMBERS) == [outsider.pid]
    for rank in ranks:
        rank.begin("x = array(128, 2); is_all(x, 2)")
    assert all(rank.result() for rank in ranks)
    assert resident_mib(*ranks) < 384
    assert not any("no effect" in rank.stderr() for rank in ranks)
    assert (file.stat().st_mode & 0o777, stage.shared.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_first_size_stands_until_the_last_member_has_gone(stage, file):
    first = stage.launch(*NAME)
    second = stage.launch(*NAME, "--host-budget", "300M")
    first.wait_until(f"{LIMIT} == 300")
    third = stage.launch(*NAME, "--host-budget", "1G", "--quiet")
    assert "--host-budget 1G has no effect: the budget 'team' has 300M" in third.stderr()
    first.exit()
    second.exit()
    last = stage.launch(*NAME)
    assert third(LIMIT) == last(LIMIT) == 300
    third.exit()
    last.exit()
    assert not file.exists()


def test_what_killed_members_leave_is_not_believed_and_is_cleared_away(stage, file):
    for killed in stage.launch(*NAME, "--host-budget", "300M"), stage.launch():
        killed.kill()
    successor = stage.launch(*NAME, "--host-budget", "400M")
    assert (successor(LIMIT), successor.stderr()) == (400, "")
    assert list(stage.shared.glob("*.budget")) == [file]


def test_a_size_that_the_members_have_outgrown_is_refused(stage):
    first = stage.launch(*NAME)
    first("kept = objects(150); usage()")
    assert "is too small" in stage.refusal(*NAME, "--host-budget", "128M")
    assert first(LIMIT) > 128


def test_a_running_process_moves_to_it_with_all_that_it_holds(stage):
    member = stage.launch(*NAME, "--host-budget", "384M")
    parent = stage.launch(env={"OVERSUB_HOST_BUDGET": "512M"})
    worker = parent.child("exec")
    worker("x = np.empty(600 * MIB, np.uint8); kept = objects(100)")
    worker("oversub.start(budget_name='team', host_budget='384M')")
    both = sorted([member.pid, worker.pid])
    assert (worker(LIMIT), member(MEMBERS), member("usage().spill.used")) == (384, both, 600 * MIB)
    parent.wait_until("usage().spill.used == 0 and usage().host.used < 64 * MIB")
    assert worker.child("exec")("host.budget_path()") == member("host.budget_path()")
    assert parent(LIMIT) == 512


def test_a_failed_move_changes_nothing(stage, file):
    process = stage.launch(env={"OVERSUB_HOST_BUDGET": "512M"})
    before = process("host.budget_path()")
    process("""
        with contextlib.suppress(oversub.SettingError):
            oversub.start(budget_name="team", host_budget="2M")
    """)
    assert process(f"(host.budget_path(), {LIMIT})") == [before, 512]
    assert not file.exists()


@pytest.mark.parametrize("name", ["../team", "a/b", "x" * 300, "\x1b[2J"])
def test_a_name_is_never_a_path(stage, name):
    said = stage.refusal("--budget-name", name)
    assert "is not a name" in said and "\x1b" not in said


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (
            b"oversub\n" + struct.pack("Q", 99),
            "its format is version 99",
        ),
        (b"oversub\n" + struct.pack("Q", 5), "is damaged"),
        (b"something else altogether", "is not one of oversub's"),
    ],
)
def test_a_foreign_file_is_refused_while_in_use_and_replaced_after(stage, file, content, problem):
    stage.shared.mkdir(0o700)
    file.touch(0o600)
    file.write_bytes(content)
    with file.open("r+b") as opened:
        hold(opened, 0, 1, fcntl.F_RDLCK)
        assert problem in stage.refusal(*NAME)
    assert stage.launch(*NAME, "--host-budget", "300M")(LIMIT) == 300


def test_a_file_or_folder_that_others_can_read_is_refused(stage, file):
    stage.launch(*NAME)
    file.chmod(0o644)
    assert "only this user can read" in stage.refusal(*NAME)
    stage.shared.chmod(0o755)
    assert "open to other users" in stage.refusal(*NAME)


def test_no_space_for_the_file_is_an_error_that_says_so(stage, file):
    said = stage.launch(plain=True)("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            oversub.start(budget_name="team")
        except oversub.OversubError as error:
            said = str(error)
        said
    """)
    assert "cannot be created" in said and "OVERSUB_SHARED_DIR" in said
    assert not file.exists()


def test_a_full_budget_refuses_launches_and_still_counts_children(stage, file):
    member = stage.launch(*NAME, "--host-budget", "384M")
    with file.open("r+b") as opened:
        hold(opened, 2, 1023, fcntl.F_WRLCK)
        assert "'team' is full" in stage.refusal(*NAME)
        child = member.child("fork")
        assert child("kept = objects(100); x = array(400); is_all(x, 1)")
        member.wait_until("usage().host.used > 110 * MIB")
    assert "cannot take a place" in member.stderr()
