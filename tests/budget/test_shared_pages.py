"""Pages that processes share count once, so a job that fits triggers nothing."""

import pytest
from support.puppets import MIB, resident_mib

# Between scans, new shared pages are told from old ones by the whole machine's total.
pytestmark = pytest.mark.alone

UNDISTURBED = "(usage().spill.peak, usage().paused_seconds, usage().shortages)"


@pytest.fixture
def driver():
    return "real"


def test_forks_share_their_parents_memory(stage):
    parent = stage.launch("--host-budget", "640M")
    parent("x = array(200, 5)")
    forks = [parent.child("fork") for _ in range(6)]
    for each in [*forks, parent] * 2:
        assert each("is_all(x, 5) and is_all(array(16), 1)")
    for fork in forks[:3]:
        fork.kill()
    for each in [*forks[3:], parent]:
        assert each("y = array(8); " + UNDISTURBED) == [0, 0, 0]
    true = resident_mib(parent, *forks[3:])
    parent.wait_until(f"abs(usage().host.used / MIB - {true}) < 16")
    assert parent.stderr() == ""


def test_pages_count_again_once_a_fork_writes_to_them_or_the_parent_lets_go(stage):
    parent = stage.launch("--host-budget", "1G")
    parent("x, y = array(100), array(100)")
    child = parent.child("fork")
    before = parent("usage().host.used")
    child("x += 1")
    parent.wait_until(f"abs(usage().host.used - {before} - 100 * MIB) < 16 * MIB")
    parent("del y")
    parent.wait_until(f"abs(usage().host.used - {before} - 100 * MIB) < 16 * MIB")


def test_forks_that_write_to_shared_arrays_are_kept_to_the_budget(stage):
    parent = stage.launch("--host-budget", "384M")
    parent("x = array(150, 1)")
    forks = [parent.child("fork") for _ in range(3)]
    for value, fork in enumerate(forks):
        fork.begin(f"x += {value}; is_all(x, {value + 1})")
    assert all(fork.result() for fork in forks)
    parent.wait_until("usage().spill.used > 0 and usage().host.used < 384 * MIB")
    assert parent("is_all(x, 1)")


def test_shared_memory_that_every_process_maps_counts_once(stage):
    parent = stage.launch("--host-budget", "512M")
    others = [parent.child("exec") for _ in range(2)]
    path = parent("""
        fd = os.memfd_create("data")
        os.ftruncate(fd, 200 * MIB)
        x = np.frombuffer(mmap.mmap(fd, 0), np.int64)
        x.fill(9)
        f"/proc/{os.getpid()}/fd/{fd}"
    """)
    for each in others:
        each.begin(f"x = np.memmap({path!r}, np.int64); is_all(x, 9) and is_all(array(16), 1)")
    assert all(each.result() for each in others)
    for each in [parent, *others]:
        assert each(UNDISTURBED) == [0, 0, 0]
    parent.wait_until("230 * MIB < usage().host.used < 300 * MIB")


def test_short_lived_children_are_never_taken_for_copies_of_their_parent(stage):
    parent = stage.launch("--host-budget", "512M")
    parent("""
        x = array(250)
        for _ in range(100):
            subprocess.run(["true"])
        for _ in range(20):
            subprocess.run(["true"], preexec_fn=os.getpid)
    """)
    assert parent(UNDISTURBED) == [0, 0, 0]
    assert parent("usage().host.peak") < 320 * MIB


def test_a_data_loader_on_a_job_that_fits_triggers_nothing(stage):
    pytest.importorskip("torch")
    parent = stage.launch("--host-budget", "1400M")
    total = parent("""
        import torch, warnings
        warnings.simplefilter("ignore")
        private, shared = torch.ones(256, MIB // 4), torch.ones(256, MIB // 4).share_memory_()
        data = torch.utils.data.TensorDataset(private, shared)
        loader = torch.utils.data.DataLoader(data, batch_size=2, num_workers=4)
        sum(int(a.sum() + b.sum()) for _ in range(2) for a, b in loader)
    """)
    assert total == 2 * 512 * MIB // 4
    assert parent(UNDISTURBED) == [0, 0, 0]
    assert parent.stderr() == ""
