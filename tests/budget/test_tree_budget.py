"""The host and spill budgets are totals for a process tree."""

import random
import signal
import time

import pytest
from support.puppets import MIB, resident_mib, together, wait_until

BUDGET = ("--host-budget", "384M")


@pytest.fixture
def driver():
    return "real"


@pytest.mark.parametrize("how", ["fork", "exec"])
def test_three_busy_processes_keep_to_one_budget(stage, how):
    parent = stage.launch(*BUDGET)
    tree = [parent, parent.child(how), parent.child(how)]
    for value, each in enumerate(tree):
        each.begin(f"x = array(256, {value}); x += 1; is_all(x, {value + 1})")
    assert all(each.result() for each in tree)
    assert resident_mib(*tree) < 384
    assert parent("oversub.stats().host.peak") < 1.15 * 384 * MIB
    assert parent("oversub.stats().spill.used") >= 3 * 256 * MIB


@pytest.mark.parametrize("how", ["fork", "exec"])
def test_processes_whose_working_sets_do_not_fit_together_take_turns(stage, how):
    parent = stage.launch("--host-budget", "512M")
    tree = [parent, parent.child(how), parent.child(how)]
    # The rest is there to put it in a file.
    together(tree, "x = array(512, 1).reshape(-1, 1024)[: 128 * 128]")
    read_mib = together(
        tree,
        """
        import resource
        assert all(column.sum() == len(x) for column in x.T)
        resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2048
        """,
    )
    # Each goes through its 128 MiB 1,024 times.
    assert all(64 < each < 48 * 128 for each in read_mib), read_mib
    assert parent("oversub.stats().host.peak") < 1.15 * 512 * MIB


def test_an_idle_process_gives_up_its_arrays_even_while_it_holds_the_gil(stage):
    idle = stage.launch(*BUDGET)
    needy = idle.child("exec")
    assert idle("x = array(128, 7); usage().spill.used") == 0
    idle.begin("""
        import ctypes
        while not os.path.exists("done"):
            ctypes.PyDLL(None).sleep(1)
        is_all(x, 7)
    """)
    needy("kept = objects(250)")
    assert resident_mib(idle, needy) < 384
    assert needy("usage().spill.used - usage().spill.own") >= 64 * MIB
    (stage.folder / "done").touch()
    assert idle.result()
    assert "refusing" not in idle.stderr()


def test_a_busy_process_gets_more_than_half_from_an_idle_one(stage):
    idle = stage.launch("--host-budget", "512M")
    busy = idle.child("exec")
    idle("x = array(200, 7)")
    busy("y = array(256, 8)")
    busy.wait_until("is_all(y, 8) and usage().host.own > 220 * MIB")
    assert idle("is_all(x, 7)")


def test_room_for_pinned_memory_comes_from_anothers_pools_and_chunks(stage, library):
    holder = stage.launch(*BUDGET)
    needy = holder.child("exec")
    holder(f"""
        import ctypes
        pool = [escape(100)]
        oversub.launch.lifecycle._running._governor.on_pressure(pool.clear)
        pager = ctypes.CDLL({library("ledger_user")!r})
        usage()
        pager.fill_budget_with_chunks()
        pager.start_spilling_chunks()
    """)
    assert holder("usage().host.charged") > 150 * MIB
    assert needy("host.make_room(270 * MIB)")
    assert holder("pool") == []
    assert not needy("host.make_room(380 * MIB)")


def test_room_that_is_claimed_for_pinning_is_kept_however_long_that_takes(stage, library):
    slow = stage.launch(*BUDGET)
    other = slow.child("exec")
    together([slow, other], f"import ctypes; driver = ctypes.CDLL({library('ledger_user')!r})")
    assert slow("driver.begin_pinning(200) & 1")
    assert not other("driver.charge(200) & 1")
    assert not other("host.make_room(200 * MIB)")
    slow("half = escape(100)")
    assert other("host.make_room(80 * MIB)")  # What has arrived does not count twice.
    assert not other("host.make_room(200 * MIB)")
    slow("half.close(); driver.end_pinning()")
    assert other("host.make_room(200 * MIB)")

    assert slow("driver.begin_pinning(200) & 1")
    slow.kill()
    assert other("host.make_room(300 * MIB)")


def test_two_that_wait_for_room_give_up_though_their_pagers_stay_at_the_disk(stage, library):
    first = stage.launch(*BUDGET)
    pair = [first, first.child("exec")]
    for each in pair:
        each(f"import ctypes; ctypes.CDLL({library('ledger_user')!r}).stay_at_the_disk()")
    start = time.monotonic()
    assert together(pair, "host.make_room(380 * MIB)") == [False, False]
    assert time.monotonic() - start < 45  # No wait is longer than 60 s in any case.


def test_the_spill_budget_is_a_total_and_a_killed_process_gives_its_part_back(stage):
    parent = stage.launch(*BUDGET, "--spill-budget", "1G")
    child = parent.child("fork")
    attempt = """
        try:
            x = np.empty(600 * MIB, np.uint8)
        except MemoryError:
            x = None
        x is not None
    """
    assert child(attempt)
    assert not parent(attempt)
    child.kill()
    assert parent(attempt)


def test_a_fork_does_not_refund_what_its_parent_spilled(stage):
    parent = stage.launch(*BUDGET)
    parent("x = np.empty(600 * MIB, np.uint8)")
    child = parent.child("fork")
    assert child("del x; (usage().spill.own, usage().spill.used)") == [0, 600 * MIB]


def test_charges_that_race_never_pass_the_limit_whoever_is_killed(stage, library):
    parent = stage.launch(*BUDGET, "--spill-budget", "10M")
    parent(f"""
        import ctypes
        user = ctypes.CDLL({library("ledger_user")!r})
        holders = mmap.mmap(-1, 4)
        count = ctypes.byref(ctypes.c_int.from_buffer(holders))
    """)
    rivals = [parent.child("fork") for _ in range(3)]
    for rival in rivals:
        rival.begin("user.most_holders_at_once(count, 300)")
    assert max(rival.result() for rival in rivals) == 1

    moments = random.Random(1)
    for _ in range(8):
        victim = parent.child("fork")
        victim.begin("user.most_holders_at_once(ctypes.byref(ctypes.c_int()), 10**9)")
        time.sleep(moments.random() / 50)
        victim.kill()
        assert parent("user.most_holders_at_once(count, 1)") == 1
    assert parent("(usage().spill.used, len(host.members()))") == [0, 4]


def test_a_stopped_process_blocks_nobody(stage):
    parent = stage.launch(*BUDGET)
    stopped = parent.child("exec")
    stopped("x = array(120, 3)")
    stopped.send_signal(signal.SIGSTOP)
    assert parent("y = array(300, 4); is_all(y, 4)")
    assert parent.child("fork")("z = objects(40); len(z)") == 40
    assert resident_mib(parent, stopped) < 384
    stopped.send_signal(signal.SIGCONT)
    assert stopped("is_all(x, 3)")


def test_a_member_that_closes_every_descriptor_still_counts(stage):
    parent = stage.launch(*BUDGET)
    child = parent.child("fork")
    child("os.closerange(100, 1024); kept = objects(100)")
    parent.wait_until("usage().host.used - usage().host.own > 100 * MIB")
    parent.kill()
    child.wait_until("len(host.members()) == 1")


@pytest.mark.parametrize("hog_is_parent", [False, True])
def test_the_process_that_outgrows_the_budget_is_the_one_ended(stage, hog_is_parent):
    parent = stage.launch(*BUDGET)
    child = parent.child("exec")
    hog, innocent = (parent, child) if hog_is_parent else (child, parent)
    innocent("kept = objects(230)")
    hog.begin("memory = escape(200); time.sleep(60)")
    wait_until(hog.has_ended, hog.stderr)
    innocent.wait_until("usage().host.used < 384 * MIB")
    assert hog.stderr().count("out of host memory") == 1
    assert f"this is process {hog.pid}" in hog.stderr()
    if not hog_is_parent:
        assert parent("children[0].wait()") == 75


def start_unmanaged(puppet, code):
    """Its first line of output says that it is ready."""
    return puppet(f"""
        command = [sys.executable, "-S", "-c", {code!r}]
        unmanaged = subprocess.Popen(command, stdin=-1, stdout=-1, env={{}})
        unmanaged.stdout.readline()
        unmanaged.pid
    """)


def test_a_descendant_without_oversub_counts_once_even_as_an_orphan(stage):
    top = stage.launch(*BUDGET)
    middle = top.child("exec")
    top.child("fork")
    before = top("usage().host.used")
    pid = start_unmanaged(
        middle, "import time; x = b'x' * (100 << 20); print(flush=True); time.sleep(60)"
    )
    top.wait_until(f"usage().host.used > {before} + 90 * MIB")
    assert top("usage().host.used") < before + 130 * MIB
    middle.kill()
    time.sleep(0.6)
    assert top("[(m.pid, m.runs_oversub) for m in host.members()][0]") == [pid, False]


def test_arrays_make_way_for_a_descendant_without_oversub(stage):
    parent = stage.launch(*BUDGET)
    parent("x = array(150, 2)")
    start_unmanaged(parent, "x = b'x' * (250 << 20); print(flush=True); input()")
    parent.wait_until("usage().spill.used > 0 and usage().host.used < 384 * MIB")
    assert parent("is_all(x, 2) and unmanaged.poll() is None")


@pytest.mark.parametrize("ignores_sigterm", [False, True])
def test_a_descendant_without_oversub_is_ended_if_it_is_to_blame(stage, ignores_sigterm):
    parent = stage.launch(*BUDGET, env={"OVERSUB_GRACE_PERIOD": 0.3})
    ignore = "import signal; signal.signal(15, signal.SIG_IGN); " * ignores_sigterm
    pid = start_unmanaged(parent, f"{ignore}print(flush=True); x = b'x' * (480 << 20); input()")
    assert parent("unmanaged.wait()") == (-9 if ignores_sigterm else -15)
    assert f"Process {pid} (python" in parent.stderr()


def test_a_child_resizes_the_budget_for_all(stage):
    parent = stage.launch(plain=True)
    parent("oversub.start(host_budget='384M')")
    child = parent.child("fork")
    child("oversub.start(host_budget='500M')")
    parent.wait_until("usage().host.limit == 500 * MIB")
    assert parent.child("exec")("usage().host.limit") == 500 * MIB
    assert "no effect" not in parent.stderr()


def test_a_tree_needs_no_shared_folder(stage):
    parent = stage.launch(*BUDGET, env={"OVERSUB_SHARED_DIR": stage.folder / "missing"})
    assert parent.child("exec")("len([m for m in host.members() if m.runs_oversub])") == 2


def test_a_budget_needs_no_file_at_all(hosted):
    outcome = hosted(
        """
        import subprocess, oversub
        assert usage().host.limit == 256 * MIB
        before = oversub.stats().host.used
        reader, writer = os.pipe()
        if os.fork() == 0:
            x = array(64)
            os.read(reader, 1)
            os._exit(usage().host.used > usage().host.own)
        try:
            wait_until(lambda: oversub.stats().host.used > before + 50 * MIB)
        finally:
            os.write(writer, b".")
        assert os.wait()[1] == 0
        subprocess.run([sys.executable, "-c", "import oversub; oversub.start()"], check=True)
        """,
        ulimit="-f 16",
    )
    assert "shared memory cannot be created (File too large)" in outcome.stderr


def test_a_launch_with_a_size_does_not_bind_a_parent_that_has_none(stage):
    parent = stage.launch()
    limit_of_launch = """
        code = "import oversub; print(oversub.stats().host.limit >> 20)"
        command = [sys.executable, "-m", "oversub", "run", "--host-budget", "%dM", "-c", code]
        int(subprocess.check_output(command))
    """
    assert [parent(limit_of_launch % size) for size in (300, 400)] == [300, 400]
    assert (
        parent("oversub.launch.lifecycle._running._governor._budget.sizes()['host_budget']") is None
    )
    parent("oversub.start(host_budget='500M')")
    assert parent(limit_of_launch % 300) == 500
