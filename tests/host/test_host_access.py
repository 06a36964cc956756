"""How much is read from the disk, for each way of going through an array in a file."""

import pytest

COUNTING = """
import resource
random = np.random.default_rng(0)

def counted(work):
    \"\"\"The MiB that it reads, and the faults for which this thread waits.\"\"\"
    def now():
        return np.array([
            resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2048,
            resource.getrusage(resource.RUSAGE_THREAD).ru_majflt,
        ])
    before = now()
    work()
    return now() - before

def numbers(mib):
    x = np.arange(mib * MIB // 8)
    assert is_in_file(x)
    return x

def gather(x, count):
    places = random.integers(x.size, size=count)
    assert (x[places] == places).all()
"""


@pytest.fixture
def counting(hosted):
    def run(code, budget=256):
        peak = hosted(COUNTING + code, budget=f"{budget}M").peak_rss_mib
        assert peak < 1.05 * budget

    return run


def test_single_elements_bring_little_else_and_a_later_pass_reads_much_at_once(counting):
    counting("""
x = numbers(768)
read, _ = counted(lambda: gather(x, 10_000))
assert 10 < read < 10_000 * 64 / 1024, read
def add_up():
    assert x.sum() == x.size * (x.size - 1) // 2
read, faults = counted(add_up)
assert read > 512 and faults < x.nbytes / 4096 / 20, (read, faults)
""")


def test_rows_that_are_copied_come_in_one_read_each(counting):
    counting("""
rows = numbers(768).reshape(-1, 128 * 1024 // 8)
def gather_rows():
    for batch in random.integers(len(rows), size=(50, 20)):
        assert (rows[batch] == rows.shape[1] * batch[:, None] + np.arange(rows.shape[1])).all()
gather_rows()
read, faults = counted(gather_rows)
assert 1000 / 8 / 2 < read < 3 * 1000 / 8 and faults < 8 * 1000, (read, faults)

# Copies that overlap, and those to an array, are what they were.
rows[5, 1000:] = rows[5, :-1000]
rows[[700, 3]] = -7
assert (rows[5, 1000:] == 5 * rows.shape[1] + np.arange(rows.shape[1] - 1000)).all()
assert is_all(rows[[3, 700]], -7)
""")


def test_a_column_is_read_as_a_pass_even_after_random_use(counting):
    counting("""
x = numbers(768)
gather(x, 3000)
column = x[::1024]
def add_up():
    assert column.sum() == 1024 * column.size * (column.size - 1) // 2
_, faults = counted(add_up)
assert faults < column.size / 8, faults
""")


def test_a_loop_over_a_little_more_than_fits_reads_only_a_part_again(counting):
    code = """
x = numbers(840)
def laps(count):
    assert all(x[::512].sum() > 0 for _ in range(count))
laps(3)
read, _ = counted(lambda: laps(6))
assert 0 < read < 0.7 * 6 * 840, read

# What that loop kept gives way to the next one's data.
part = x[: x.size // 4]
read, _ = counted(lambda: [part[::512].sum() for _ in range(20)])
assert read < 6 * 840 / 4, read
"""
    counting(code, budget=900)


def test_an_array_in_random_use_stays_while_another_streams_past(counting):
    code = """
stream, table = numbers(768), np.arange(100 * MIB // 8)
squeeze()
assert is_in_file(table) and stream[::512].sum() > 0
def look_up():
    for part in stream.reshape(96, -1):
        gather(table, 20_000)
        assert part[::512].any()
look_up()
read, _ = counted(look_up)
assert read < 768 + 150, read
"""
    counting(code, budget=512)


def test_any_mix_of_patterns_keeps_the_data_across_a_fork(counting):
    code = """
x = numbers(400)
added = np.zeros(x.size // 512, "u1")  # To the first element of each page.
def scatter():
    pages = np.unique(random.integers(added.size, size=1500))
    x[random.permutation(pages) * 512] += 1
    added[pages] += 1
def check(step):
    assert (x[::512][::step] == (np.arange(added.size) * 512 + added)[::step]).all()
def gather_rows():
    batch = random.integers(x.size // 4096, size=400)
    assert (x.reshape(-1, 4096)[batch][:, 0] == batch * 4096 + added[batch * 8]).all()
work = [scatter, gather_rows, lambda: check(1), lambda: check(-1), lambda: check(37)]
for turn in range(2):
    child = os.fork() if turn else None
    for index in random.permutation(np.arange(10) % len(work)):
        work[index]()
    check(1)
if child == 0:
    os._exit(0)
assert os.wait()[1] == 0
"""
    counting(code)
