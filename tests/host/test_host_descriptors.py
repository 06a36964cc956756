"""The program's descriptors are its own, and ours are out of its reach."""

import os

import pytest

DESCRIPTORS = 'sorted(map(int, os.listdir("/proc/self/fd")))'


@pytest.mark.parametrize("late", [None, ""], ids=["run", "start"])
def test_the_program_sees_none_of_ours(hosted, late):
    code = f"""
        x, y = array(512), [array(1) for _ in range(100)]
        if os.fork():
            assert os.wait()[1] == 0
        for _ in range(2000):
            assert {DESCRIPTORS} == [0, 1, 2, 3], {DESCRIPTORS}
            time.sleep(0.0003)
        os._exit(0)
    """
    hosted(code, late=late)


def test_a_trace_takes_none_and_outlives_their_closing(hosted, tmp_path):
    code = f"""
        assert {DESCRIPTORS} == [0, 1, 2, 3]
        os.closerange(3, 4096)
        x = array(512)
    """
    outcome = hosted(code, "--trace", tmp_path / "job.trace")
    assert "cannot write" not in outcome.stderr
    assert b"spilling them" in (tmp_path / "job.trace").read_bytes()


@pytest.mark.parametrize("closing", ["os.close(2)", "os.closerange(0, 3)"])
def test_no_notice_lands_in_an_array_or_in_a_file_of_the_programs(hosted, tmp_path, closing):
    hosted(f"""
        {closing}
        x = np.empty(512 * MIB, np.uint8)
        assert not x[:4096].any()
        files = [open({str(tmp_path / "data")!r}, "ab") for _ in range(3)]
        assert files[0].fileno() <= 2
        with contextlib.suppress(MemoryError):
            np.empty(1 << 50, np.uint8)
    """)
    assert (tmp_path / "data").read_bytes() == b""


def test_a_daemon_keeps_its_budget_its_arrays_and_its_workers(hosted):
    outcome = hosted("""
        import multiprocessing, subprocess
        x, empty = array(384, 3), np.empty(768 * MIB, np.uint8)
        os.closerange(3, 4096)
        files = [os.open("/dev/zero", os.O_RDONLY) for _ in range(600)]
        empty[:] = 1
        flags = np.zeros(empty.size // 4096, np.uint8)
        assert libc.mincore(*span(empty), span(flags)[0]) == 0
        assert (flags & 1).sum() * 4096 < 256 * MIB
        def look(index):
            return int(x[index])
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(look, [0, 20 * MIB, -1]) == [3, 3, 3]
        subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"], check=True)
        assert all(os.read(each, 1) == bytes(1) for each in files)
    """)
    assert outcome.stderr.count("peak use") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to be root")
def test_a_program_that_gives_up_root_still_spills(hosted, tmp_path):
    code = """
        import threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        early = array(64, 2)
        os.setgid(65534)
        os.setuid(65534)
        x = array(512)
        squeeze()
        assert is_in_file(early) and is_all(early, 2) and is_all(x, 1)
        if os.fork() == 0:
            os._exit(not is_all(x[:MIB], 1))
        assert os.wait()[1] == 0
    """
    tmp_path.chmod(0o700)
    assert hosted(code, env={"TMPDIR": tmp_path}).peak_rss_mib < 1.05 * 256


def test_our_threads_take_little_address_space(hosted):
    code = """
        def size():
            return int(Path("/proc/self/statm").read_text().split()[0]) * 4096 // MIB
        time.sleep(1)
        print(size())
    """
    ours, plain = (hosted(code, **options) for options in ({}, {"late": code + "    sys.exit()"}))
    assert int(ours.stdout) < int(plain.stdout) + 100
