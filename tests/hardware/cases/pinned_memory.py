"""Uploads and pinned pools under a host budget of 6 GiB, where plain CuPy holds 14 GiB.

The device budget holds all the data, so that RSS shows all the host memory in use. PyTorch is
imported only by its own cases, which come last.
"""

import contextlib
import re
import sys
from pathlib import Path

import cupy as cp
import cupy_kit
import numpy as np
from support import GIB, MIB

import oversub

BUDGET = 6 * GIB


def reset():
    cupy_kit.reset()
    if "torch" in sys.modules:
        sys.modules["torch_kit"].reset()


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def within_budget():
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier cases' peak
    yield
    assert status("VmHWM") <= 1.05 * BUDGET, f"RSS reached {status('VmHWM') / GIB:.2f} GiB"


def rows_of_their_index(size):
    rows = np.empty((size // MIB, MIB // 4), np.float32)
    rows[:] = np.arange(len(rows), dtype=np.float32)[:, None]
    return rows


def case_cupy_uploads_4_gib():
    with within_budget():
        rows = rows_of_their_index(4 * GIB)
        uploaded = cp.asarray(rows)
        for extreme in uploaded.min(axis=1), uploaded.max(axis=1):
            assert np.array_equal(extreme.get(), np.arange(len(rows)))


def case_cupy_uploads_200_times_without_waiting():
    spin = cp.RawKernel(
        """extern "C" __global__ void spin(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }""",
        "spin",
    )
    with within_budget():
        source = np.ones(512 * MIB // 4, np.float32)
        total = cp.zeros(source.shape, cp.float32)
        spin((1,), (1,), (np.int64(4e9),))  # a GPU that is behind lets staging buffers pile up
        for turn in range(200):
            source[[0, -1]] = turn  # an upload must have taken its bytes when it returns
            total += cp.asarray(source)
        assert float(total[0]) == float(total[-1]) == sum(range(200))
        assert float(total[1:-1].min()) == float(total[1:-1].max()) == 200


def case_cupy_still_stacks_numpy_arrays():
    parts = [np.full(MIB, i, np.float32) for i in range(3)]
    assert np.array_equal(cp.array(parts).get(), np.array(parts))


def case_a_host_array_can_be_registered():
    rows = rows_of_their_index(64 * MIB)
    cp.cuda.runtime.hostRegister(rows.ctypes.data, rows.nbytes, 0)
    assert np.array_equal(cp.asarray(rows).get(), rows)
    cp.cuda.runtime.hostUnregister(rows.ctypes.data)


def case_torch_pins_just_over_a_power_of_two():
    import torch
    import torch_kit

    torch_kit.full(MIB, 0)
    with within_budget():
        resident, charged = status("VmRSS"), oversub.stats().host.used
        pinned = torch.empty(2 * GIB + MIB, dtype=torch.uint8, pin_memory=True).fill_(3)
        assert pinned.is_pinned()
        assert int(pinned.to("cuda", non_blocking=True).min()) == 3
        grown = status("VmRSS") - resident
        assert oversub.stats().host.used - charged >= 0.8 * grown, (grown, oversub.stats())


def case_torch_cannot_pin_past_the_budget():
    import torch
    import torch_kit

    with within_budget():
        try:
            torch.empty(7 * GIB, dtype=torch.uint8, pin_memory=True)
        except (RuntimeError, MemoryError) as error:
            assert "memory" in str(error).lower(), error
        else:
            raise AssertionError("7 GiB were pinned")
    # A refusal stays behind as the CUDA runtime's last error, as it does without oversub.
    with contextlib.suppress(RuntimeError):
        torch_kit.full(MIB, 0)
    assert float(torch_kit.full(MIB, 2).sum()) == MIB // 2
