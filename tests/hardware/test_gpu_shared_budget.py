"""Two processes that share one GPU, and one budget or none. Use -s to see each step."""

import pytest
from support.puppets import MIB, stage, together, watched  # noqa: F401  (a fixture)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

DEVICE = "oversub.stats().device"
PRELUDE = """
    import cupy as cp
    def fill(mib):
        global arrays, sweeps
        arrays, sweeps = [cp.full(8 * MIB, i, cp.float32) for i in range(mib // 32)], 0
    def sweep():
        global sweeps
        for x in arrays:
            x += 1
        sweeps += 1
        cp.cuda.Device().synchronize()
    def is_right():
        return all(float(x.min()) == float(x.max()) == i + sweeps for i, x in enumerate(arrays))
    def sweep_for(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sweep()
        return oversub.stats().device.limit // MIB, sweeps
    cp.cuda.runtime.free(0)
"""


def test_two_launches_share_the_device_and_host_budgets(stage):  # noqa: F811
    flags = ["--budget-name", "pair", "--device-budget", "512M", "--host-budget", "2G"]
    pair = first, second = [stage.launch(*flags) for _ in range(2)]
    together(pair, PRELUDE)
    contexts_were_seen = any(stage.shared.glob("*.gpu"))
    assert together([first], f"fill(1280); sweep(); {DEVICE}.limit")[0] > 500 * MIB
    together([second], "fill(1280); sweep()")
    assert min(limit for limit, _ in together(pair, "sweep_for(3)")) >= 200
    # Chunks can change hands between the two readings.
    assert sum(together(pair, f"{DEVICE}.used")) <= (512 + 32) * MIB
    assert together(pair, "is_right()") == [True, True]
    stats = "oversub.stats()"
    assert first(f"{stats}.host.peak") < 1.05 * 2048 * MIB and first(f"{stats}.spill.peak") > 0

    pin = """
        pinned = []
        with contextlib.suppress(cp.cuda.runtime.CUDARuntimeError, MemoryError):
            while len(pinned) < 16:
                pinned.append(cp.cuda.runtime.hostAlloc(128 * MIB, 0))
        len(pinned) * 128
    """
    assert 256 <= sum(together(pair, pin)) <= 1664
    with watched(pair, "kill the first"):
        first.kill()
    with watched([second], "the second takes the whole GPU budget"):
        second.wait_until(f"sweep() or {DEVICE}.used > 440 * MIB")
    assert together([second], "is_right()") == [True]
    assert contexts_were_seen


@pytest.mark.alone
def test_two_unrelated_jobs_divide_what_the_card_has_free(stage):  # noqa: F811
    import pynvml

    pynvml.nvmlInit()
    free = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free
    # Headroom stands for a small card: 2.5 GiB, of which each context takes 0.5.
    small_card = {"OVERSUB_DEVICE_HEADROOM": free - 2560 * MIB}
    pair = first, second = [stage.launch("--host-budget", "4G", env=small_card) for _ in range(2)]
    together([first], PRELUDE)
    (alone,) = together([first], f"fill(2048); sweep(); {DEVICE}.used // MIB")
    together([second], PRELUDE)
    together([second], "fill(2048)")
    (one, _), (other, _) = together(pair, "sweep_for(2)")
    assert alone > 1300 and 300 < one < alone and 300 < other < alone
    assert together(pair, "is_right()") == [True, True]
