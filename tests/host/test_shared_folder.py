import os
from pathlib import Path

import pytest

from oversub.errors import OversubError
from oversub.runtime import shared_folder
from oversub.runtime.shared_folder import user_folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(shared_folder.VARIABLE, str(tmp_path))
    return tmp_path / f"oversub-{os.geteuid()}"


def test_it_is_private_and_found_again(folder):
    assert user_folder() == user_folder() == folder
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda folder: folder.symlink_to(folder.parent), "is a symbolic link"),
        (lambda folder: folder.touch(0o600), "is not a folder"),
        (lambda folder: (folder.mkdir(), folder.chmod(0o755)), "is open to other users"),
    ],
)
def test_anything_else_in_its_place_is_refused(folder, make, problem):
    make(folder)
    with pytest.raises(OversubError, match=problem):
        user_folder()


@pytest.fixture
def take(monkeypatch):
    """Makes a folder that seems to be another user's."""
    taken, lstat = set(), Path.lstat

    def as_others(path):
        found = lstat(path)
        is_taken = path in taken
        return os.stat_result((*found[:4], found.st_uid + is_taken, *found[5:]))

    def make(path):
        path.mkdir(0o700)
        taken.add(path)

    monkeypatch.setattr(Path, "lstat", as_others)
    return make


def test_names_that_others_have_taken_are_passed_over_for_good(folder, take):
    second, third = (folder.with_name(f"{folder.name}.{number}") for number in (1, 2))
    for taken in (folder, second):
        take(taken)
    assert user_folder() == user_folder() == third
    assert third.stat().st_mode & 0o777 == 0o700
    for taken in (folder, second):
        taken.rmdir()
    assert user_folder() == third


def test_a_place_where_no_folder_can_be_ours_is_refused(folder, monkeypatch):
    me = os.geteuid() + 1
    folder.with_name(f"oversub-{me}").mkdir(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: me)
    with pytest.raises(OversubError, match="belongs to another user"):
        user_folder()
    assert len(list(folder.parent.iterdir())) == 1


def test_without_shared_memory_the_next_place_is_used(folder, monkeypatch):
    monkeypatch.delenv(shared_folder.VARIABLE)
    monkeypatch.setattr(shared_folder, "_PLACES", (folder.parent / "missing", folder.parent))
    assert user_folder() == folder
    monkeypatch.setattr(shared_folder, "_PLACES", (folder.parent / "missing",))
    with pytest.raises(OversubError, match="set OVERSUB_SHARED_DIR"):
        user_folder()
