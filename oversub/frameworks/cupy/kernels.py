"""Rules for the kernels that CuPy compiles: ufuncs, and those of libraries and users."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

import cupy

from oversub.frameworks.cupy import fills, indexing, ndimage
from oversub.outofcore.call import Call
from oversub.outofcore.elementwise import elementwise, may_overlap
from oversub.outofcore.tiler import Rule, Tiler

# Code that mentions one of these can tell a tile from the whole.
_POSITION = re.compile(r"\b(i|_ind|_raw_\w+|blockIdx|threadIdx|gridDim|blockDim)\b")

# CuPy's own kernels that use their position, by the start of their names.
_RULES: dict[str, Rule] = {
    "cupy_take": indexing.take_kernel,
    "cupy_scatter_": indexing.scatter_kernel,
    "cupy_put_": indexing.put_kernel,
    "cupyx_scipy_ndimage_": ndimage.filter_kernel,
}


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
    if not has_results or not on_this_stream or "size" in call.kwargs:
        return tiler.run_whole(call)
    return tiler.handle(call, _rule_for(kernel))


@functools.lru_cache(maxsize=1024)
def _rule_for(kernel: Any) -> Rule | None:
    if _ignores_position(kernel):
        return _with_tables if any(parameter.raw for parameter in kernel.in_params) else elementwise
    return next((rule for start, rule in _RULES.items() if kernel.name.startswith(start)), None)


def _with_tables(tiler: Tiler, call: Call) -> Any:
    """Each tile is given the whole of the `raw` inputs, as when `searchsorted` looks up bins."""
    kernel, outputs = call.args[0], call.outputs(cupy.ndarray)
    pairs = enumerate(zip(kernel.in_params, call.args[1:], strict=False), 1)
    tables = {n: arg for n, (parameter, arg) in pairs if parameter.raw}
    whole = [table for table in tables.values() if isinstance(table, cupy.ndarray)]
    if any(may_overlap(tiler, table, out) for table in whole for out in outputs):
        return NotImplemented

    def run(*args: Any, **kwargs: Any) -> Any:
        filled = tuple(tables.get(n, arg) for n, arg in enumerate(args))
        return tiler.run_whole(replace(call, args=filled, kwargs=kwargs))

    args = tuple(None if n in tables else arg for n, arg in enumerate(call.args))
    rest = replace(call, function=run, args=args)
    count = max((array.size for array in rest.arrays(cupy.ndarray)), default=0)
    return elementwise(tiler, rest, scratch=tiler.need(whole) // count) if count else NotImplemented


def reduction_kernel(tiler: Tiler, call: Call) -> Any:
    call = _of_kernel(call)
    if call.name == "_exists_nan" and tiler.must_tile([x := call.args[1]]):  # in `median`
        return (x != x).any(**call.kwargs)
    return tiler.run_whole(call)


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
    """Whether the kernel's code writes one element of each output, and cannot tell where it is."""
    if isinstance(kernel, cupy.ufunc):
        tables = [table for table in (kernel._ops, kernel._out_ops) if table is not None]
        code = [op.routine or "" for table in tables for op in table.ops]
        once, preamble = kernel._loop_prep, kernel._preamble
    elif any(parameter.raw for parameter in kernel.out_params):
        return False
    else:
        code, preamble = [kernel.operation], kernel.preamble
        once = kernel.kwargs.get("loop_prep") or kernel.kwargs.get("after_loop")
    macros = re.findall(r"#\s*define(?:.*\\\n)*.*", preamble)
    sees_threads = re.search(r"blockIdx|threadIdx", preamble)
    return not (once or sees_threads or any(map(_POSITION.search, code + macros)))
