"""Rules for the kernels that CuPy compiles: ufuncs, and those of libraries and users."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

import cupy

from oversub.frameworks.cupy import fills
from oversub.outofcore.call import Call
from oversub.outofcore.elementwise import elementwise
from oversub.outofcore.tiler import Tiler

# Code that mentions one of these can tell a tile from the whole.
_POSITION = re.compile(r"\b(i|_ind|_raw_\w+|blockIdx|threadIdx|gridDim|blockDim)\b")


def ufunc(tiler: Tiler, call: Call) -> Any:
    kernel = call.args[0]
    call = _of_kernel(call)
    if kernel.name in fills.RANGES:
        return fills.range_fill(tiler, call)
    all_or_no_outputs = len(call.outputs(cupy.ndarray)) in (0, kernel.nout)
    return tiler.handle(
        call, elementwise if all_or_no_outputs and _ignores_position(kernel) else None
    )


def elementwise_kernel(tiler: Tiler, call: Call) -> Any:
    kernel = call.args[0]
    call = _of_kernel(call)
    has_results = len(call.args) > 1 + kernel.nin or (kernel.nout and not kernel.no_return)
    on_this_stream = call.kwargs.get("stream") is None
    return tiler.handle(
        call, elementwise if has_results and on_this_stream and _ignores_position(kernel) else None
    )


def reduction_kernel(tiler: Tiler, call: Call) -> Any:
    return tiler.run_whole(_of_kernel(call))


def writes_anything(tiler: Tiler, call: Call) -> Any:
    return tiler.run_whole(replace(call, writes=(*range(len(call.args)), *call.kwargs)))


def raw_kernel(tiler: Tiler, call: Call) -> Any:
    """It sees bare pointers and may reach past a view, so views are declared only if need be."""
    call = replace(call, name="a raw kernel")
    arrays = call.arrays(cupy.ndarray)
    blocks = [view.block for view in map(tiler.view, arrays) if view]
    return tiler.launch(
        call, [] if tiler.pager.footprint(blocks) <= tiler.pager.capacity() else arrays
    )


def _of_kernel(call: Call) -> Call:
    """Takes the name and the outputs from the kernel, which is the first argument."""
    kernel = call.args[0]
    writes = (*range(1 + kernel.nin, 1 + kernel.nargs), "out")
    return Call(kernel.name, call.function, tuple(map(_as_cupy, call.args)), call.kwargs, writes)


def _as_cupy(value: Any) -> Any:
    is_foreign = not isinstance(value, cupy.ndarray) and hasattr(value, "__cuda_array_interface__")
    return cupy.asarray(value) if is_foreign else value


@functools.lru_cache(maxsize=1024)
def _ignores_position(kernel: Any) -> bool:
    """Whether the kernel's code sees one element of each array, and not where it is."""
    if isinstance(kernel, cupy.ufunc):
        tables = [table for table in (kernel._ops, kernel._out_ops) if table is not None]
        code = [op.routine or "" for table in tables for op in table.ops]
        once, preamble = kernel._loop_prep, kernel._preamble
    elif any(parameter.raw for parameter in kernel.in_params + kernel.out_params):
        return False
    else:
        code, preamble = [kernel.operation], kernel.preamble
        once = kernel.kwargs.get("loop_prep") or kernel.kwargs.get("after_loop")
    macros = re.findall(r"#\s*define(?:.*\\\n)*.*", preamble)
    sees_threads = re.search(r"blockIdx|threadIdx", preamble)
    return not (once or sees_threads or any(map(_POSITION.search, code + macros)))
