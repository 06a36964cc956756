"""Files that a program creates in RAM count once, whether or not anything maps them."""

import os

import pytest

# Between scans, new shared pages are told from old ones by the whole machine's total.
pytestmark = pytest.mark.alone

MEASURING = """
import mmap, tempfile
os.chdir(os.environ["FOLDER"])
piece = bytes(MIB)
def fill(file, mib):
    for _ in range(mib):
        file.write(piece)
    file.flush()
def settles_at(mib):
    wait_until(lambda: abs(usage().host.used - before - mib * MIB) < 12 * MIB)
time.sleep(0.1)
before = usage().host.used
if True:
"""


@pytest.fixture
def measured(hosted, ram_folder):
    return lambda code, **options: hosted(MEASURING + code, env={"FOLDER": ram_folder}, **options)


def test_a_file_counts_from_its_writing_to_its_deletion(measured):
    measured("""
        with open("part", "wb") as file:
            fill(file, 64)
        os.rename("part", "whole")
        settles_at(64)
        mapped = np.memmap("whole")
        mapped.max()
        time.sleep(0.4)
        assert usage().host.peak < before + 80 * MIB
        del mapped
        settles_at(64)
        os.unlink("whole")
        settles_at(0)
    """)


def test_files_with_no_name_count_until_they_are_closed(measured):
    measured("""
        with tempfile.TemporaryFile(dir=".") as one, open(os.memfd_create("two"), "wb") as two:
            fill(one, 32)
            fill(two, 32)
            settles_at(64)
        settles_at(0)
    """)


def test_a_file_counts_after_its_maker_has_gone(measured):
    measured("""
        if not os.fork():
            fill(open("result", "wb"), 64)
            os._exit(0)
        os.wait()
        settles_at(64)
    """)


def test_a_file_that_was_there_before_does_not_count(measured, ram_folder):
    with open(f"{ram_folder}/theirs", "wb") as file:
        file.write(bytes(64 << 20))
    measured("""
        with open("theirs", "ab") as theirs, open("ours", "wb") as ours:
            fill(ours, 32)
            settles_at(32)
    """)


def test_arrays_make_way_for_a_file(measured):
    measured("""
        x = array(120, 5)
        assert usage().spill.used == 0
        fill(open("data", "wb"), 140)
        wait_until(lambda: usage().spill.used > 0 and usage().host.used < 256 * MIB)
        assert is_all(x, 5)
    """)


def test_a_program_that_writes_past_its_budget_is_stopped(only_counts, ram_folder):
    code = """
        for number in range(1000):
            with open(str(number), "wb") as file:
                fill(file, 1)
    """
    advice = only_counts(MEASURING + code, env={"FOLDER": ram_folder})
    assert f"files that the program made in {ram_folder}" in advice
    assert len(os.listdir(ram_folder)) < 500
