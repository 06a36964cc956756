"""Subscribes Python functions to CUPTI's driver callbacks, on either driver."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path

from support.abi import CallbackData
from support.cuda import Statuses

ENTER, EXIT = 0, 1
DRIVER_DOMAIN = 1
Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(CallbackData)
)


def _from_wheel(name):
    candidates = (Path(folder, "nvidia/cu13", name) for folder in sys.path)
    return next(path for path in candidates if path.exists())


@functools.cache
def library():
    path = os.environ.get("OVERSUB_CUPTI_LIBRARY") or _from_wheel("lib/libcupti.so.13")
    return Statuses(ctypes.CDLL(str(path)))


@functools.cache
def callback_id(function):
    header = _from_wheel("include/cupti_driver_cbid.h").read_text()
    return int(re.search(rf"CBID_{function}\s+= (\d+)", header)[1])


@contextlib.contextmanager
def subscribed(handler, *functions):
    """Calls handler(CallbackData) around these driver functions, and re-raises what it raised."""
    errors = []

    @Callback
    def callback(_user, domain, identifier, data):
        try:
            assert (domain, identifier) == (DRIVER_DOMAIN, callback_id(data[0].function.decode()))
            handler(data[0])
        except BaseException as error:
            errors.append(error)

    cupti, subscriber = library(), ctypes.c_uint64()
    assert cupti.cuptiSubscribe(subscriber, callback, None) == 0
    try:
        for name in functions:
            assert not cupti.cuptiEnableCallback(
                1, subscriber.value, DRIVER_DOMAIN, callback_id(name)
            )
        yield
    finally:
        cupti.cuptiUnsubscribe(subscriber.value)
    if errors:
        raise errors[0]
