"""Calls that the hook refuses for taking the data past the budgets are repeated, with tiling on."""

import ctypes
import functools
import pickle
from pathlib import Path

import pytest

from oversub import _native
from oversub._native import gates

ALLOW, REFUSE_UNTIL_LAUNCH, REFUSE = range(3)


class OverflowGuard(ctypes.Structure):
    _fields_ = (("policy", ctypes.c_int), ("launched", ctypes.c_bool), ("refused", ctypes.c_bool))


def overflow_guard():
    library = ctypes.CDLL(str(Path(_native.__file__).with_name("liboversub.so")))
    library._ZN7oversub14overflow_guardEv.restype = ctypes.POINTER(OverflowGuard)
    return library._ZN7oversub14overflow_guardEv().contents


def launch():
    overflow_guard().launched = True


def allocate_too_much():
    """What the hook and a framework's pool do between them."""
    state = overflow_guard()
    if state.policy == REFUSE or (state.policy == REFUSE_UNTIL_LAUNCH and not state.launched):
        state.refused = True
        raise MemoryError
    return "granted"


def tiled(*args, **kwargs):
    return "tiled", allocate_too_much(), args, kwargs


def test_a_call_that_fits_goes_straight_through():
    assert gates.gate(lambda *a, **k: (a, k), tiled, False)(1, b=2) == ((1,), {"b": 2})
    assert overflow_guard().policy == ALLOW


def test_a_refused_call_goes_to_the_handler():
    gate = gates.gate(lambda *_, **__: allocate_too_much(), tiled, False)
    assert gate(1, b=2) == ("tiled", "granted", (1,), {"b": 2})


@pytest.mark.parametrize(("pure", "expected"), [(False, "granted"), (True, tiled())])
def test_only_a_pure_call_is_repeated_after_a_launch(pure, expected):
    inner = gates.gate(launch, tiled, True)
    assert gates.gate(lambda: inner() or allocate_too_much(), tiled, pure)() == expected


def test_other_errors_are_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        gates.gate(lambda: 1 / 0, tiled, True)()


def test_a_gate_stands_in_for_a_method_or_a_function(monkeypatch):
    class Kernel:
        __call__ = gates.gate(lambda self, x: (self, x), tiled, False)

    kernel = Kernel()
    assert kernel(1) == functools.partial(kernel.__call__, 1)() == (kernel, 1)
    stand_in = functools.update_wrapper(gates.gate(launch, tiled, False), launch)
    monkeypatch.setitem(globals(), "launch", stand_in)
    assert pickle.loads(pickle.dumps(stand_in)) is stand_in


def call_a_gated_c_type():
    cached = functools.lru_cache(lambda refused, scale: allocate_too_much() if refused else scale)
    kind = type(cached)
    gates.set_call_gate(kind, gates.gate(kind.__call__, lambda self, *_, scale: -scale, True))
    return cached(False, scale=2), cached(True, scale=2), cached.__call__(True, scale=3)


def test_a_call_gate_is_entered_from_the_slot_of_a_c_type(run):
    assert run(call_a_gated_c_type).value == (2, -2, -3)
