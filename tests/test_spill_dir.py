import os
from pathlib import Path

import pytest

from oversub.errors import SettingError
from oversub.runtime import spill_dir

EXT4, TMPFS, NFS = 0xEF53, 0x01021994, 0x6969


@pytest.fixture
def mounts(monkeypatch):
    """Folders by filesystem. All others are on a disk, even where /tmp is not."""
    table = {}
    monkeypatch.setattr(spill_dir, "_filesystem", lambda folder: table.get(folder, EXT4))
    return table


@pytest.fixture
def usual_places(tmp_path, monkeypatch):
    slurm, tmp, cache = (tmp_path / name for name in ("slurm", "tmp", "cache"))
    slurm.mkdir()
    tmp.mkdir()
    monkeypatch.setenv("SLURM_TMPDIR", str(slurm))
    monkeypatch.setenv("TMPDIR", str(tmp))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return [slurm, tmp, Path("/var/tmp"), cache]


def test_the_first_local_disk_is_chosen(mounts, usual_places):
    for folder, filesystem in zip(usual_places, [NFS, TMPFS, TMPFS, NFS], strict=True):
        if folder != Path("/var/tmp") or os.access(folder, os.W_OK):
            assert spill_dir.choose(None) == folder
        mounts[folder] = filesystem
    assert spill_dir.choose(None) is None


def test_a_stale_variable_is_passed_over(mounts, usual_places):
    usual_places[0].rmdir()
    assert spill_dir.choose(None) == usual_places[1]
    assert not usual_places[0].exists()


def test_an_asked_folder_is_created_and_may_be_remote(mounts, tmp_path):
    folder = tmp_path / "new" / "spill"
    mounts[folder] = NFS
    assert spill_dir.choose(folder) == folder
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message"), [("file", "is not a folder"), ("file/below", "cannot be created")]
)
def test_a_file_in_the_way(mounts, tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match=message):
        spill_dir.choose(tmp_path / name)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_an_unwritable_folder(mounts, tmp_path):
    folder = tmp_path / "locked"
    folder.mkdir(mode=0o500)
    with pytest.raises(SettingError, match=r"cannot be written to \(Permission denied\)"):
        spill_dir.choose(folder)


@pytest.mark.skipif(
    " /dev/shm tmpfs " not in Path("/proc/mounts").read_text(), reason="needs a tmpfs"
)
def test_a_real_tmpfs_is_refused_through_a_link_and_left_untouched(tmp_path):
    (tmp_path / "link").symlink_to("/dev/shm")
    folder = tmp_path / "link" / f"oversub-test-{os.getpid()}"
    with pytest.raises(SettingError, match="is on tmpfs, which keeps its files in RAM"):
        spill_dir.choose(folder)
    assert not folder.exists()
