"""A large card of which another process holds nearly all."""

import pytest

pytestmark = pytest.mark.gpu

NEIGHBOUR = """
    import time
    import cupy

    cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - 4 * 2**30)
    print("holding", flush=True)
    time.sleep(120)
"""

PROGRAM = """
    import cupy
    import oversub
    import torch

    blocks = [torch.full((2**25,), float(i), device="cuda") for i in range(23)]
    torch.cuda.synchronize()
    stats = oversub.stats()
    assert stats.moved.to_host == 0 and stats.device.limit > 3 * 2**30, stats.device

    # With the GPU full, the headroom is enough for the code that libraries load.
    blocks += [torch.full((2**25,), float(i), device="cuda") for i in range(23, 32)]
    identity = torch.eye(512, device="cuda")
    assert torch.allclose(torch.linalg.cholesky(4 * identity @ identity), 2 * identity)
    images, filters = (torch.ones(8, 8, side, side, device="cuda") for side in (64, 3))
    assert (torch.nn.functional.conv2d(images, filters).round() == 72).all()

    # A stack of 4 KiB for every thread is more than the headroom.
    deep = cupy.RawKernel(
        '''extern "C" __global__ void deep(int* out, int at) {
            volatile int frame[1024];
            for (int i = 0; i < 1024; ++i) frame[i] = i;
            *out = frame[at];
        }''',
        "deep",
    )
    out = cupy.empty(1, cupy.int32)
    deep((1,), (1,), (out, cupy.int32(77)))
    assert out.get()[0] == 77
    assert all(block.min() == block.max() == i for i, block in enumerate(blocks))
"""


@pytest.mark.alone
def test_three_of_four_free_gigabytes_hold_data(start_program, run_program):
    neighbour = start_program(NEIGHBOUR)
    assert neighbour.stdout.readline() == "holding\n", neighbour.stderr.read()
    run_program(PROGRAM, "--host-budget", "6G")
