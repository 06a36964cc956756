"""What a program is told when it asks how much GPU memory there is."""

import pytest
from support.abi import Status
from support.cuda import OUT, MiB
from support.paging import Array, Arrays, start

DEEP_KERNEL = b""".version 8.0
.visible .entry add(.param .u64 data, .param .u64 count, .param .u32 value) {
  .local .b8 frame[8192];
}"""


def ask(cuda):
    return cuda.cuMemGetInfo_v2(OUT, OUT)


@pytest.mark.both_drivers
@pytest.mark.maps_host
def test_the_real_gpu_is_reported_until_the_budget_is_asked_for(cuda):
    start(device="64M")
    assert ask(cuda)[1] == cuda.cuDeviceTotalMem_v2(OUT, 0) > 64 * MiB
    start(device="64M", mem_get_info="budget")
    free, total = ask(cuda)
    assert total == 64 * MiB > free > 56 * MiB
    first = cuda.alloc(16 * MiB)
    assert ask(cuda) == (free - 16 * MiB, total)
    cuda.alloc(64 * MiB)
    assert ask(cuda) == (0, total)
    start(device="128M", mem_get_info="budget")
    cuda.free(first)
    assert ask(cuda) == (free, 128 * MiB)


@pytest.mark.parametrize("spill", [0, 32 * MiB])
def test_the_capacity_that_is_reported_can_be_allocated_and_little_more(cuda, spill):
    start(device="16M", host_room=32 * MiB, spill_budget=spill, mem_get_info="capacity")
    Array(cuda).free()
    free, total = ask(cuda)
    assert 40 * MiB + spill <= free <= total <= 64 * MiB + spill
    for _ in range(free // (4 * MiB) - 1):
        cuda.alloc(4 * MiB)
    assert ask(cuda)[0] < 12 * MiB
    assert cuda.status.cuMemAlloc_v2(OUT, 20 * MiB) == Status.OUT_OF_MEMORY


@pytest.mark.environment(SIM_DEVICE_MEMORY="80G", SIM_CONTEXT_MEMORY="76G")
def test_the_headroom_on_a_large_card_goes_by_what_is_free(cuda):
    start(device="auto", mem_get_info="budget")
    assert 3700 * MiB < ask(cuda)[1] < 3900 * MiB


@pytest.mark.environment(SIM_DEVICE_MEMORY="80G")
def test_an_empty_large_card_keeps_a_64th_free(cuda):
    start(device="auto", mem_get_info="budget")
    assert ask(cuda)[1] == pytest.approx(80 * 1008 * MiB, abs=MiB)


@pytest.mark.environment(SIM_DEVICE_MEMORY="64M")
def test_data_makes_way_for_a_stack_that_is_larger_than_the_headroom(cuda):
    start(device="auto")
    arrays, array = Arrays(cuda, count=16, size=4 * MiB), Array(cuda)
    deep = cuda.cuModuleGetFunction(OUT, cuda.cuModuleLoadData(OUT, DEEP_KERNEL), b"add")
    assert ask(cuda)[0] < 16 * MiB
    array.launch(deep, 1)
    array.check(added=1)
    arrays.check_all()
