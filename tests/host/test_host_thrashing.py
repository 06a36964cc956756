"""Which arrays get the RAM when a program keeps coming back to some of them."""

READ = """
import resource
def read_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2048
"""


def test_arrays_out_of_use_make_room_for_one_that_is_read_by_columns(hosted):
    code = """
cold = [array(8, i) for i in range(36)]
x = array(176).reshape(-1, 1024)
assert is_in_file(x) and not is_in_file(cold[0])
assert all(column.sum() == len(x) for column in x.T[:256])
assert x.nbytes / MIB / 2 < read_mib() < 32 * x.nbytes / MIB, read_mib()
assert all(is_all(each, i) for i, each in enumerate(cold))
"""
    assert hosted(READ + code, budget="512M").peak_rss_mib < 1.05 * 512


def test_a_program_that_sleeps_between_reads_is_not_thrashing(hosted):
    code = """
import time
cold = [array(8, i) for i in range(36)]
x = array(176).reshape(32, -1)
assert is_in_file(x) and not is_in_file(cold[0])
spilled = usage().spill.used
for _ in range(10):
    for part in x:
        assert part[::512].all()
        time.sleep(0.02)
assert read_mib() > 4 * x.nbytes / MIB, read_mib()
assert usage().spill.used < spilled + 32 * MIB, (spilled, usage().spill.used)
"""
    hosted(READ + code, budget="512M")


def test_arrays_in_use_do_not_make_room_for_others_in_the_same_loop(hosted):
    code = """
arrays = [array(8) for _ in range(56)]
spilled = usage().spill.used
for _ in range(60):
    assert all(x[::512].all() for x in arrays)
assert read_mib() > 30 * spilled / MIB
assert usage().spill.used < spilled + 32 * MIB, (spilled, usage().spill.used)
"""
    hosted(READ + code, budget="512M")
