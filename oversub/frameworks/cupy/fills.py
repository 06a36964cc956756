"""Rules for CuPy's ranges and random numbers, whose values depend on the position."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cupy

from oversub.frameworks.cupy.arguments import signature
from oversub.outofcore import planner
from oversub.outofcore.call import Array, Call
from oversub.outofcore.elementwise import generate
from oversub.outofcore.layout import Box
from oversub.outofcore.tiler import Tiler

RANGES = ("cupy_arange", "cupy_linspace")

# Each of these makes one pass over the generator's states.
GENERATOR_METHODS = (
    *("random", "uniform", "integers", "standard_normal", "standard_exponential", "exponential"),
    *("beta", "chisquare", "gamma", "standard_gamma", "geometric", "poisson", "logseries"),
    *("power", "binomial"),
)

# A multiple of the number of subsequences of each of cuRAND's generators.
_CURAND_PERIOD = 15 * 2**18
_BYTES_PER_SAMPLE = 24  # drawn in double precision, scaled and converted


def range_fill(tiler: Tiler, call: Call) -> Any:
    """Runs the arithmetic of arange or linspace with each tile's first index added in."""
    _, *numbers, out = call.args
    if not tiler.must_tile([out]):
        return tiler.launch(call)
    kernel = _range_kernel(call.name, len(numbers), out.dtype.char)

    def fill(tile: Array, box: Box) -> None:
        # The kernel mentions its index, so it is run whole.
        kernel(*numbers, box[0].start, tile)

    generate(tiler, out, fill, scratch=0)
    return out


@functools.cache
def _range_kernel(name: str, count: int, type_code: str) -> Any:
    number_type = "T" if name == "cupy_arange" else "float64"
    parameters = ", ".join(f"{number_type} in{n}" for n in range(count))
    conversion = {"F": "float", "D": "double"}.get(type_code, "")
    operation = f"out0 = in0 + {conversion}(first + i) * in1" + (" / in2" if count == 3 else "")
    return cupy.ElementwiseKernel(f"{parameters}, int64 first", "T out0", operation, f"{name}_tile")


def generator_fill(tiler: Tiler, call: Call) -> Any:
    """Element n comes from state n modulo their count, and states live on from call to call."""
    return _in_pieces(tiler, call, "size", call.args[0].bit_generator._state_size())


def curand_fill(tiler: Tiler, call: Call) -> Any:
    """cuRAND's sequence does not depend on how it is divided among calls."""
    return _in_pieces(
        tiler, call, "num" if call.name == "_curand_generate" else "size", _CURAND_PERIOD
    )


def _in_pieces(tiler: Tiler, call: Call, size_name: str, period: int) -> Any:
    bound = signature(call.function).bind(*call.args, **call.kwargs)
    out, size = bound.arguments.get("out"), bound.arguments.get(size_name)
    if out is not None:
        position = list(bound.signature.parameters).index("out")
        call = replace(call, writes=(position, "out"))
    shape = tuple(size) if isinstance(size, Sequence) else () if size is None else (int(size),)
    if isinstance(out, cupy.ndarray):
        dtype = bound.arguments.get("dtype", float)
        if shape not in ((), out.shape) or out.dtype != dtype or not out.flags.c_contiguous:
            return tiler.run_whole(call)
        shape = out.shape
    count = math.prod(shape)
    varies = any(array.ndim for array in call.inputs(cupy.ndarray))
    if varies or min(shape, default=0) < 1 or not tiler.must_tile([], count * _BYTES_PER_SAMPLE):
        return tiler.run_whole(call)

    if out is not None:
        bound.arguments["out"] = None
    for piece in planner.pieces(count, tiler.tile_size() // 8, period):
        length = piece.stop - piece.start
        bound.arguments[size_name] = (length,) if size_name == "size" else length
        values = tiler.run_whole(Call(call.name, call.function, bound.args, bound.kwargs))
        out = tiler.empty(shape, values) if out is None else out
        out.reshape(-1)[piece] = values
    return out


def rejected_samples(tiler: Tiler, call: Call) -> Any:
    """The search, in randint, for the samples that have to be drawn again."""
    state, samples, limit, wanted = call.args
    if isinstance(limit, cupy.ndarray) or not tiler.must_tile([samples], 9 * samples.size):
        return NotImplemented
    found = []
    for (cut,) in planner.boxes(samples.shape, tiler.plan(samples.shape, [samples], scratch=9)):
        indices = tiler.run_whole(replace(call, args=(state, samples[cut], limit, wanted)))
        found.append(indices.astype(cupy.int64) + cut.start)
    return cupy.concatenate(found)
