"""The host budget holds when libraries and compilers grow suddenly. It needs a quiet machine."""

import subprocess

import pytest
from support.machine import ram_in_use

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(150)]

GIB = 2**30
BUDGET = 6 * GIB
FLAGS = ("--host-budget", "6G", "--device-budget", "2G")
PERIOD = 0.02

PROGRAM = """
    import oversub
    import torch

    def phase(name):
        print(name, flush=True)

    def fill_host_tier():
        global sweeps
        for block in ballast:
            block.add_(1)
        sweeps += 1
        torch.cuda.synchronize()

    def layer(x):
        return (x @ x).tanh() * 2 + x

    phase("filling")
    ballast, sweeps = [torch.zeros(2**25, device="cuda") for _ in range(60)], 0
    fill_host_tier()
    assert oversub.stats().moved.to_spill > 0

    phase("cuDNN")
    images = torch.ones(8, 16, 64, 64, device="cuda")
    filters = torch.ones(16, 16, 3, 3, device="cuda", requires_grad=True)
    torch.nn.functional.conv2d(images, filters).sum().backward()
    assert (filters.grad == 8 * 62 * 62).all()

    phase("filling")
    fill_host_tier()
    phase("cuSOLVER")
    identity = torch.eye(512, device="cuda")
    assert torch.allclose(torch.linalg.cholesky(4 * identity), 2 * identity)
    assert torch.allclose(torch.linalg.eigh(4 * identity).eigenvalues, 4 * identity.diag())
    assert torch.allclose(torch.linalg.svdvals(4 * identity), 4 * identity.diag())

    phase("filling")
    fill_host_tier()
    phase("torch.compile")
    expected = layer(identity)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True)(identity), expected)

    phase("filling")
    fill_host_tier()
    phase("CUDA graph")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(identity)
    graph.replay()
    torch.testing.assert_close(replayed, expected)

    phase("checking")
    assert all(block.min() == block.max() == sweeps for block in ballast)
"""


def cold_caches(folder):
    return {name: str(folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}


@pytest.mark.alone
def test_first_use_of_libraries_beside_a_full_host_tier(start_program, tmp_path):
    before = ram_in_use()
    program = start_program(PROGRAM, *FLAGS, variables=cold_caches(tmp_path))
    samples = []
    while True:
        samples.append(ram_in_use() - before)
        try:
            _, errors = program.communicate(timeout=PERIOD)
            break
        except subprocess.TimeoutExpired:
            continue
    assert program.returncode == 0, errors[-3000:]
    assert 0.75 * BUDGET < max(samples) <= BUDGET, f"the peak was {max(samples) / GIB:.2f} GiB"
