"""Runs cases and writes a journal: `runner.py JOURNAL MODULE CASE...`.

A case gets one entry as it begins and another as it ends. The module offers `reset()`, which
empties the framework's pool, and raises if the context is dead.
"""

import dataclasses
import faulthandler
import gc
import importlib
import json
import os
import sys
import time
import traceback

import numpy as np
from support import Unavailable

CASE_TIME_LIMIT = 100
BLOCKS = 512
TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-4, "complex64": 1e-4}


def to_numpy(array):
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.float() if array.dtype.is_floating_point else array).numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def digest(array):
    """Weighted sums over blocks: small, yet changed by a wrong or misplaced stretch of values."""
    dtype = str(array.dtype).removeprefix("torch.")
    values = np.ascontiguousarray(to_numpy(array)).ravel()
    inexact = values.dtype.kind in "fc"
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    blocks = np.array_split(values, min(BLOCKS, values.size))
    weights = 1.0 + np.arange(blocks[0].size) % 7
    return {
        "layout": [dtype, *array.shape],
        "tolerance": TOLERANCES.get(dtype, 1e-6) if inexact else 0,
        "sums": [float((block * weights[: block.size]).sum()) for block in blocks],
        "magnitudes": [float(np.abs(block).sum(dtype=np.float64)) for block in blocks],
    }


def bytes_moved():
    oversub = sys.modules.get("oversub")
    return sum(dataclasses.astuple(oversub.stats().moved)) if oversub else 0


def run_case(module, name):
    start, moved = time.monotonic(), bytes_moved()
    try:
        returned = getattr(module, f"case_{name}")()
        if not isinstance(returned, tuple | list):
            returned = [] if returned is None else [returned]
        outcome = {"digests": [digest(array) for array in returned]}
    except Unavailable as reason:
        outcome = {"skip": str(reason)}
    except Exception:
        outcome = {"error": traceback.format_exc(limit=-4)[-2000:]}
    return outcome | {"moved": bytes_moved() - moved, "seconds": time.monotonic() - start}


def main(journal_path, module_name, *names):
    faulthandler.enable()
    module = importlib.import_module(module_name)
    module.reset()
    gc.freeze()  # so that collecting after each case is quick
    with open(journal_path, "a", buffering=1) as journal:
        for name in names:
            print(json.dumps([name, None]), file=journal)
            faulthandler.dump_traceback_later(CASE_TIME_LIMIT, exit=True)
            outcome = run_case(module, name)
            gc.collect()
            try:
                module.reset()
            except Exception as error:
                outcome["error"] = f"{outcome.get('error', '')}\nThe context is dead: {error}"
                print(json.dumps([name, outcome]), file=journal)
                os._exit(1)
            print(json.dumps([name, outcome]), file=journal)
    faulthandler.dump_traceback_later(CASE_TIME_LIMIT, exit=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
