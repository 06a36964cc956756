"""fork keeps its meaning for arrays in files."""

import pytest


@pytest.mark.parametrize("make", ["[array(512)]", "[array(1) for _ in range(512)]"])
def test_neither_side_sees_the_other_write(hosted, make):
    outcome = hosted(f"""
        arrays = {make}
        parent_wrote, child_wrote = os.pipe(), os.pipe()
        def add(value):
            for x in arrays:
                x += value
        if os.fork() == 0:
            os.read(parent_wrote[0], 1)
            assert all(is_all(x, 1) for x in arrays)
            add(100)
            assert all(is_all(x, 101) for x in arrays)
            os._exit(0)
        add(10)
        os.write(parent_wrote[1], b".")
        assert os.wait()[1] == 0
        assert all(is_all(x, 11) for x in arrays)
    """)
    assert outcome.peak_rss_mib < 1.05 * 256


def test_a_child_keeps_what_its_parent_frees_even_with_every_descriptor_closed(hosted):
    hosted("""
        keep, arrays = array(40), [array(40, i) for i in range(10)]
        freed = os.pipe()
        if os.fork() == 0:
            os.dup2(freed[0], 0)
            os.closerange(3, 1024)
            os.read(0, 1)
            os._exit(not all(is_all(x, i) for i, x in enumerate(arrays)))
        time.sleep(0.2)
        last = arrays.pop()
        del arrays
        others = [array(40, -1) for _ in range(10)]
        os.write(freed[1], b".")
        assert os.wait()[1] == 0
        assert is_all(last, 9)
    """)


def test_once_the_child_is_gone_writing_takes_no_more_disk(hosted):
    hosted("""
        x = array(384)
        for i in range(3):
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            x += 1
        assert is_all(x, 4)
        assert usage().spill.peak < 420 * MIB
    """)


def test_a_pool_of_forked_workers(hosted):
    code = """
        import multiprocessing
        x = np.arange(128 * MIB).reshape(16, -1)
        def work(row):
            return int((x[row] * 2).sum())
        with multiprocessing.get_context("fork").Pool(3) as pool:
            assert sum(pool.map(work, range(16))) == x.size * (x.size - 1)
    """
    hosted(code, budget="512M")
