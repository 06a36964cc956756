"""The Dask plugin with CuPy, on Dask's cluster and on Dask-CUDA's."""

import os
from importlib.util import find_spec

import pytest

pytest.importorskip("distributed")

from clusters import MIB, ask, local_client, pauses
from distributed import wait

import oversub
from oversub.dask import Plugin

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

ELEMENTS = 16 * MIB  # of 4 bytes


def fill(value):
    import cupy

    return cupy.arange(ELEMENTS, dtype=cupy.int32) + value


def add(left, right):
    return left + right


def total(array):
    return int(array.sum(dtype="int64"))


def work(client, count):
    """Holds twice `count` arrays of 64 MiB. Returns each worker's stats."""
    pids = ask(client, "pid")
    arrays = client.map(fill, range(count))
    wait(arrays)
    sums = client.map(add, arrays, arrays[::-1])
    base = ELEMENTS * (ELEMENTS - 1) // 2
    assert client.gather(client.map(total, sums)) == [2 * base + (count - 1) * ELEMENTS] * count
    assert client.gather(client.map(total, arrays)) == [base + i * ELEMENTS for i in range(count)]
    stats = list(client.run(oversub.stats).values())
    print(*stats, sep="\n")
    assert ask(client, "pid") == pids and not pauses(client)
    for each in stats:
        assert each.moved.to_host > 0
        assert each.host.peak <= 1.05 * each.host.limit
    return stats


def two_workers():
    with local_client(2, memory_limit="500MiB") as client:
        client.register_plugin(Plugin(device_budget="512M", host_budget="2G"))
        stats = work(client, 24)
        assert ask(client, "dask_spilled") == [0, 0]
        assert [each.host.limit for each in stats] == [2048 * MIB] * 2
        assert sum(each.moved.to_spill for each in stats) > 0
        assert sum(each.device.used for each in stats) <= 512 * MIB


def test_two_workers_share_the_gpu_the_host_and_the_disk(run, tmp_path):
    run(two_workers, env={"OVERSUB_SHARED_DIR": tmp_path}, timeout=100)


def spilled_by_dask_cuda(dask_worker):
    data = dask_worker.data
    return type(data).__name__, len(data.device_buffer.slow), len(os.listdir(data.disk_func_path))


def dask_cuda_worker():
    from dask_cuda import LocalCUDACluster

    limits = {"device_memory_limit": 256 * MIB, "memory_limit": 1024 * MIB}
    with local_client(1, LocalCUDACluster, **limits) as client:
        client.register_plugin(Plugin(device_budget="512M", host_budget="4G"))
        kept = client.map(fill, range(100, 108))
        [stats] = work(client, 8)
        assert stats.device.peak <= 512 * MIB
        wait(kept)
        assert list(client.run(spilled_by_dask_cuda).values()) == [("DeviceHostFile", 0, 0)]


def test_dask_cudas_own_spilling_stands_down(run, tmp_path):
    if not find_spec("dask_cuda"):
        pytest.skip("needs dask_cuda")
    said = run(dask_cuda_worker, env={"OVERSUB_SHARED_DIR": tmp_path}, timeout=100).stderr
    print(said)
