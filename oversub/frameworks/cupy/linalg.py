"""The rule for stacks of matrices in `cupy.linalg`."""

from __future__ import annotations

import math
from typing import Any

import cupy

from oversub.frameworks.cupy.arguments import by_name
from oversub.outofcore.call import Array, Call
from oversub.outofcore.dimensions import Axis, Operand, Operation, Result, run_in_tiles
from oversub.outofcore.tiler import Tiler

FUNCTIONS = (
    *("cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh"),
    *("inv", "pinv", "qr", "slogdet", "solve", "svd"),
)

_COPIES = 5  # of each matrix: converted, transposed, factored, in the workspace and in the result
_BYTES_PER_MATRIX = 64  # pointers, pivots and status


def batched(tiler: Tiler, call: Call) -> Any:
    given = by_name(call)
    a = given["a"]
    if not isinstance(a, cupy.ndarray) or a.ndim < 3 or not a.size:
        return NotImplemented
    batch = a.shape[:-2]
    # One vector may be the right-hand side of every system.
    shared = given["b"] if getattr(given.get("b"), "ndim", 0) == 1 else None
    stacks = [x for x in call.arrays(cupy.ndarray) if x.ndim and x is not shared]
    allocated = _allocated(given, stacks)
    if any(x.shape[: len(batch)] != batch for x in stacks) or not tiler.must_tile(
        stacks, allocated
    ):
        return NotImplemented

    def run(parts: list[Array]) -> Any:
        part_of = dict(zip(map(id, stacks), parts, strict=True))
        return tiler.run_whole(call.with_arrays(cupy.ndarray, lambda x: part_of.get(id(x), x)))

    sample = run([x[(slice(0, 1),) * len(batch)] for x in stacks])
    several = isinstance(sample, tuple)
    axes = [Axis(f"batch {n}") for n in range(len(batch))]
    operation = Operation(
        {axis.dimension: length for axis, length in zip(axes, batch, strict=True)},
        [Operand(x, axes) for x in stacks],
        [Result(axes)] * (len(sample) if several else 1),
        lambda _, parts: run(parts) if several else [run(parts)],
        allocated,
    )
    results = run_in_tiles(tiler, operation)
    if results is None:
        return NotImplemented
    return getattr(sample, "_make", tuple)(results) if several else results[0]


def _allocated(given: dict[str, Any], stacks: list[Array]) -> int:
    """Roughly."""
    *batch, rows, columns = given["a"].shape
    elements = _COPIES * sum(x.size for x in stacks)
    if (given.get("full_matrices") and given["compute_uv"]) or given.get("mode") == "complete":
        elements += 2 * math.prod(batch) * max(rows, columns) ** 2
    itemsize = max(x.itemsize if x.dtype.kind in "fc" else 8 for x in stacks)
    return int(elements * itemsize + _BYTES_PER_MATRIX * math.prod(batch))
