"""Pinned memory under a shared budget, on the simulated driver."""

import pytest
from support.puppets import MIB, together

BUDGET_MIB = 400
START = """
    import threading
    from support.cuda import OUT, Cuda
    from support.paging import Arrays
    cuda = Cuda().start()
    pinned = []

    def pin_until_refused(mib):
        cuda.cuCtxSetCurrent(cuda.context)
        while cuda.status.cuMemHostAlloc(OUT, mib * MIB, 0) == 0:
            pinned.append(mib)
"""


def launch(stage, count):
    stage.variables["SIM_LATENCY_US"] = 0
    first = stage.launch("--host-budget", f"{BUDGET_MIB}M", "--device-budget", "64M")
    tree = [first, *(first.child("exec") for _ in range(count - 1))]
    together(tree, START)
    return tree


@pytest.mark.parametrize(("processes", "threads"), [(3, 1), (1, 4)])
def test_all_that_pin_at_once_keep_to_the_budget(stage, processes, threads):
    tree = launch(stage, processes)
    together(tree, f"data = Arrays(cuda, {60 // processes}, 4 * MIB); data.check_all()")
    step = f"""
        pinners = [threading.Thread(target=pin_until_refused, args=[96]) for _ in range({threads})]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, pinners))
        sum(pinned)
    """
    assert sum(together(tree, step)) == 3 * 96  # Python itself leaves no room for a fourth.
    assert tree[0]("oversub.stats().host.peak") <= BUDGET_MIB * MIB
    together(tree, "data.check_all()")
