import os

import pytest

from oversub import shared_folder
from oversub.errors import OversubError
from oversub.shared_folder import user_folder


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


def test_another_users_folder_is_refused(folder, monkeypatch):
    me = os.geteuid() + 1
    folder.with_name(f"oversub-{me}").mkdir(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: me)
    with pytest.raises(OversubError, match="belongs to another user"):
        user_folder()


def test_without_shared_memory_the_next_place_is_used(folder, monkeypatch):
    monkeypatch.delenv(shared_folder.VARIABLE)
    monkeypatch.setattr(shared_folder, "_PLACES", (folder.parent / "missing", folder.parent))
    assert user_folder() == folder
    monkeypatch.setattr(shared_folder, "_PLACES", (folder.parent / "missing",))
    with pytest.raises(OversubError, match="set OVERSUB_SHARED_DIR"):
        user_folder()
