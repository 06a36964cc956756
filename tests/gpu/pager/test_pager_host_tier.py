"""Host memory on machines where the driver gives less of it than the budget counts."""

import pytest
from support.abi import Status
from support.cuda import OUT, MiB
from support.numa import ROOMY, machine
from support.paging import Arrays, said, settle, start

from oversub._native import gpu

CUDA_12 = {"SIM_DRIVER_VERSION": 12080}
EVERY_NODE_REFUSED = {"SIM_REFUSED_NODES": 2**64 - 1}


def overflow(cuda, mib=80):
    """Returns what went to disk, and what is on each node."""
    start(device="16M", host_room=160 * MiB, chunk_size="2M", stall_timeout=24, quiet=True)
    arrays = Arrays(cuda, count=mib // 4, size=4 * MiB)
    for _ in range(2):
        arrays.update_all()
    arrays.check_all()
    assert said() == ""
    return settle().moved.to_spill, [cuda.library.simBytesOnNode(node) for node in range(3)]


def test_in_a_container_without_numa_calls_frames_are_on_any_node(run):
    assert run(overflow, env=EVERY_NODE_REFUSED).value == (0, [0, 0, 0])


def allocate(cuda):
    start(device="16M")
    return cuda.status.cuMemAlloc_v2(OUT, 4 * MiB), gpu.take_refusal()


def test_without_a_host_tier_the_first_array_is_refused_with_the_cause(run):
    outcome = run(allocate, env={"SIM_HOST_NUMA": 0, "SIM_FAIL": "cuMemHostRegister_v2:1:801"})
    status, refusal = outcome.value
    assert status == Status.OUT_OF_MEMORY
    for text in (refusal, outcome.stderr):
        assert "no host memory to page through" in text and "NOT_SUPPORTED" in text


@pytest.mark.maps_host
def test_a_full_node_is_followed_by_the_nearest_other(run, tmp_path):
    env = machine(tmp_path, ROOMY, ROOMY, ROOMY) | CUDA_12
    env |= {"SIM_HOST_MEMORY": "168M", "SIM_NEAREST_NODE": 2}
    spilled, (far, near, own) = run(overflow, env=env).value
    assert (spilled, far, own) == (0, 0, 56 * MiB) and near > 0


@pytest.mark.maps_host
def test_a_node_keeps_its_headroom_while_another_has_room(run, tmp_path):
    spilled, (own, other, _) = run(overflow, env=machine(tmp_path, 0, ROOMY)).value
    assert (spilled, own) == (0, 0) and other > 0


@pytest.mark.maps_host
def test_a_refused_node_is_reached_as_any_node(run, tmp_path):
    env = machine(tmp_path, ROOMY, ROOMY) | {"SIM_HOST_MEMORY": "112M", "SIM_REFUSED_NODES": 0b10}
    assert run(overflow, env=env).value == (0, [56 * MiB, 0, 0])


def test_what_the_driver_will_not_pin_goes_to_disk(run, tmp_path):
    env = machine(tmp_path, ROOMY, ROOMY) | {"SIM_HOST_MEMORY": "32M"}
    assert run(overflow, env=env).value[0] > 0


def fill_without_disk(cuda):
    start(device="16M", host_room=160 * MiB, chunk_size="2M", spill_budget=0)
    count = 0
    while cuda.status.cuMemAlloc_v2(OUT, 4 * MiB) == Status.SUCCESS:
        count += 1
    assert "let the driver pin more RAM" in gpu.take_refusal()
    return count * 4 * MiB


@pytest.mark.parametrize(
    ("gpu_nodes", "env"), [(0, CUDA_12 | {"SIM_REFUSED_NODES": 0b10}), (1, {})]
)
@pytest.mark.maps_host
def test_no_room_is_promised_on_a_node_that_is_out_of_reach(run, tmp_path, gpu_nodes, env):
    env = env | machine(tmp_path, 32 * MiB, ROOMY, gpu_nodes=gpu_nodes)
    assert 32 * MiB <= run(fill_without_disk, env=env).value <= 48 * MiB


@pytest.mark.both_drivers
def test_the_trial_leaves_nothing_behind_and_refuses_nothing(cuda):
    assert allocate(cuda) == (Status.SUCCESS, "")
    assert said() == ""
    if cuda.simulated:
        assert cuda.library.simBytesOnNode(0) == 0
