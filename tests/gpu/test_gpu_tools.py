"""`oversub top`, and a notebook's redirected malloc, beside the real driver and frameworks."""

import json
import subprocess
import sys
import time
import types

import pytest

import oversub

MIB = 1 << 20


def top_while(work):
    top = subprocess.Popen(
        [sys.executable, "-m", "oversub", "top", "--json"], stdout=subprocess.PIPE
    )
    while top.poll() is None:
        work()
    shown = json.load(top.stdout)
    print(json.dumps(shown))
    [process] = [each for job in shown["jobs"] for each in job["processes"] if each["gpus"]]
    return process


def pages_in_a_kernel_that_started_late():
    from oversub.frameworks.notebook import cells

    oversub.start(device_budget="256M", host_budget="6G")
    events = types.SimpleNamespace(register=lambda *_: None)
    cells.protect(
        types.SimpleNamespace(run_code=None, showtraceback=None, events=events, user_global_ns={})
    )
    import cupy
    import numpy
    import torch

    arrays = [cupy.ones(32 * MIB, "f4") for _ in range(4)]
    square = torch.ones(2048, 2048).cuda()
    on_disk = numpy.empty(8192 * MIB, "u1")
    on_disk[-1] = 7
    assert oversub.stats().spill.used >= on_disk.nbytes
    assert cupy.asarray(on_disk[-MIB:])[-1].item() == 7

    def multiply():
        # Left alone, the pager reads what does not fit over the bus, and moves nothing.
        oversub.evict(square)
        oversub.prefetch(square)
        assert (square @ square)[0, 0].item() == 2048
        for array in arrays:
            assert cupy.dot(array[: 16 * MIB], array[16 * MIB :]).item() == 16 * MIB

    multiply()
    paging = top_while(multiply)
    assert paging["state"] == "paging"
    assert paging["gpus"][0]["limit"] == 256 * MIB
    assert paging["rates"]["to_device"] > 0
    assert paging["rates"]["calls"] > 0

    top = f"sleep 2.8; exec {sys.executable} -m oversub top"
    time.sleep(1)
    with subprocess.Popen(top, shell=True, stdout=subprocess.PIPE, text=True) as later:
        torch.cuda._sleep(10**10)
        torch.cuda.synchronize()
        shown = later.stdout.read()
    print(shown)
    assert "in cuCtxSynchronize" in shown


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_top_sees_a_kernel_that_pages(run, tmp_path, capsys):
    outcome = run(pages_in_a_kernel_that_started_late, env={"OVERSUB_SHARED_DIR": tmp_path})
    with capsys.disabled():
        print(f"\n{outcome.stdout}{outcome.stderr}")
