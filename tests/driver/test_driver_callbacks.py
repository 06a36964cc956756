"""CUPTI's driver callbacks, and the undocumented ways in which the hook uses them."""

import ctypes

import pytest
from support import abi, cupti, simulator
from support.abi import Status
from support.cuda import OUT, MiB
from support.cupti import ENTER, EXIT, subscribed

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]

AllocParams = abi.struct("AllocParams", "out size")
CopyParams = abi.struct("CopyParams", "to source size")
LaunchParams = abi.struct("LaunchParams", "function grid:32")


def test_entry_and_exit_share_their_correlation_data(cuda):
    seen = []

    def handler(call):
        if call.site == ENTER:
            call.correlation[0] = 1234
        size = AllocParams.from_address(call.params).size
        seen.append((call.site, call.function, call.context, size, call.correlation[0]))

    with subscribed(handler, "cuMemAlloc_v2"):
        cuda.free(cuda.alloc(4096))
    cuda.free(cuda.alloc(4096))
    assert seen == [(site, b"cuMemAlloc_v2", cuda.context, 4096, 1234) for site in (ENTER, EXIT)]


@pytest.mark.parametrize("via", ["cuLaunchKernel", "cuLaunchKernel_ptsz"])
def test_a_launch_names_its_kernel(cuda, via):
    data, seen = cuda.alloc(4), []

    def handler(call):
        seen.append((call.symbol, LaunchParams.from_address(call.params).function))

    with subscribed(handler, via):
        cuda.launch("fill", data, 1, 0, via=via)
    assert seen[0] == (b"fill", cuda.kernel("fill"))


def test_a_callback_can_answer_an_allocation_and_a_free(cuda):
    answer, statuses = 0x7000_0000_0000, []

    def handler(call):
        params = AllocParams.from_address(call.params)
        allocating = call.function == b"cuMemAlloc_v2"
        if call.site == ENTER:
            setattr(params, "size" if allocating else "out", 0)
            return
        statuses.append(call.status[0])
        if allocating:
            ctypes.c_uint64.from_address(params.out).value = answer
            call.status[0] = Status.SUCCESS

    with subscribed(handler, "cuMemAlloc_v2", "cuMemFree_v2"):
        assert cuda.alloc(MiB) == answer
        cuda.free(answer)
    assert statuses == [Status.INVALID_VALUE, Status.SUCCESS]


def test_a_callback_can_cancel_a_launch_with_a_status_of_its_own(cuda):
    data = cuda.alloc(MiB)
    cuda.fill(data, MiB, 1)

    def handler(call):
        if call.site == ENTER:
            LaunchParams.from_address(call.params).grid = 0
        else:
            call.status[0] = Status.OUT_OF_MEMORY

    with subscribed(handler, "cuLaunchKernel"), pytest.raises(Exception, match="OUT_OF_MEMORY"):
        cuda.add(data, MiB, 1)
    assert cuda.mismatches(data, MiB, 1) == 0


def test_a_callback_can_do_a_copy_itself_and_is_called_for_it(cuda):
    to, source, other = (cuda.alloc(MiB) for _ in range(3))
    cuda.fill(source, MiB, 1)
    cuda.fill(other, MiB, 2)
    sites = []

    def handler(call):
        sites.append(call.site)
        if sites == [ENTER]:
            CopyParams.from_address(call.params).size = 0
            cuda.cuMemcpyAsync(to, other, MiB, 0)

    with subscribed(handler, "cuMemcpyAsync"):
        cuda.cuMemcpyAsync(to, source, MiB, 0)
    assert sites == [ENTER, ENTER, EXIT, EXIT]
    assert cuda.mismatches(to, MiB, 2) == 0


def test_a_callback_can_map_the_operand_of_a_launch(cuda):
    size = 2 * MiB
    base, handle = cuda.reserve(size), cuda.create(size)

    def handler(call):
        if call.site == ENTER:
            cuda.map(base, size, handle)

    # Proven on a launch that touches nothing first, so that a real GPU never faults here.
    with subscribed(handler, "cuLaunchKernel"):
        cuda.fill(base, 0, 3)
    cuda.synchronize()
    assert cuda.cuPointerGetAttribute(OUT, abi.POINTER_MEMORY_TYPE, base) == abi.MEMORY_DEVICE
    cuda.cuMemUnmap(base, size)
    with subscribed(handler, "cuLaunchKernel"):
        cuda.fill(base, size, 3)
    assert cuda.mismatches(base, size, 3) == 0


def test_there_is_one_subscriber_at_a_time(cuda):
    text = ctypes.c_char_p()
    with subscribed(print):
        status = cupti.library().cuptiSubscribe(OUT, cupti.Callback(print), None)
    assert not cupti.library().cuptiGetResultString(status, text)
    assert text.value == b"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"


def injections_around_init(path, bare_cuda):
    count = ctypes.c_int.in_dll(ctypes.CDLL(path), "injections")
    counts = [count.value]
    for _ in range(2):
        bare_cuda.cuInit(0)
        counts.append(count.value)
    return counts


def test_init_runs_the_injection_library_once(run):
    probe = str(simulator.build(target="injection_probe") / "libinjection_probe.so")
    outcome = run(injections_around_init, probe, env={"CUDA_INJECTION64_PATH": probe})
    assert outcome.value == [0, 1, 1]
