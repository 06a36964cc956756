"""Nothing reaches managed memory unasked: not the product, and not a test on a real GPU."""

import types

import pytest
from support import managed, processes
from support.cuda import MiB
from support.paging import Arrays, start

import oversub


@pytest.fixture(autouse=True)
def without_consent(monkeypatch):
    monkeypatch.delenv(managed.CONSENT, raising=False)


def test_a_test_of_this_folder_gets_no_process_on_the_real_driver():
    with pytest.raises(pytest.fail.Exception, match=managed.CONSENT):
        processes.environment("real")


@pytest.mark.parametrize("memory", ["managed", "auto", None])
def test_other_tests_get_one_only_with_paged_memory(monkeypatch, memory):
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "tests/test_other.py::test_it")
    assert processes.environment("real")["OVERSUB_MEMORY"] == "paged"
    with pytest.raises(pytest.fail.Exception, match=managed.CONSENT):
        processes.environment("real", {"OVERSUB_MEMORY": memory})


@pytest.mark.parametrize("helper", [managed.start_managed, managed.allocate_managed])
def test_the_helpers_refuse_a_real_driver(helper):
    with pytest.raises(PermissionError):
        helper(types.SimpleNamespace(simulated=False), MiB)


def spill(cuda, memory):
    start(device="16M", host_room=32 * MiB, memory=memory)
    Arrays(cuda, count=6, size=4 * MiB).check_all()
    return cuda.counter("cuMemAllocManaged")


@pytest.mark.parametrize("memory", ["paged", "auto"])
@pytest.mark.parametrize(
    "trouble",
    [
        {"SIM_DRIVER_VERSION": 12020},
        {"SIM_VMM": 0},
        {"SIM_HOST_NUMA": 0},
        {"SIM_CUPTI_TAKEN": 1},
        {"SIM_IGNORE_CALLBACK_CHANGES": 1},
    ],
    ids=lambda trouble: next(iter(trouble)),
)
def test_no_trouble_with_a_recent_driver_falls_back_to_it(run, memory, trouble):
    assert (
        run(spill, keywords={"memory": memory}, env=trouble | {"OVERSUB_MEMORY": None}).value == 0
    )


@pytest.mark.environment(SIM_DRIVER_VERSION=11080)
def test_paged_memory_on_an_old_driver_is_an_error(cuda):
    with pytest.raises(oversub.OversubError, match="too old for paged memory: install driver 535"):
        oversub.start(memory="paged", overflow="refuse")
    cuda.alloc(4 * MiB)
    assert cuda.counter("cuMemAllocManaged") == 0


@pytest.mark.environment(SIM_DRIVER_VERSION=11080, OVERSUB_MEMORY=" Paged")
@pytest.mark.parametrize("memory", ["managed", "auto"])
def test_the_variable_rules_it_out_whatever_the_program_asks(cuda, memory):
    with pytest.raises(oversub.SettingError, match="OVERSUB_MEMORY=paged rules out"):
        oversub.start(memory=memory)
    cuda.alloc(4 * MiB)
    assert cuda.counter("cuMemAllocManaged") == 0


@pytest.mark.environment(OVERSUB_MEMORY=None)
@pytest.mark.parametrize(("first", "then"), [("paged", "managed"), ("managed", "auto")])
def test_the_kind_cannot_change_later(cuda, first, then):
    oversub.start(memory=first)
    with pytest.raises(oversub.SettingError, match="memory cannot change"):
        oversub.start(memory=then)
    cuda.alloc(4 * MiB)
    assert cuda.counter("cuMemAllocManaged") == (first == "managed")
