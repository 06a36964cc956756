"""The notation for an operator's independent dimensions, and the rule that cuts along them.

As in einsum, a signature has a pattern for each tensor argument and, after `->`, for each result.
A pattern describes an array's leading axes. Those that it leaves out are never cut.

    n   a letter is an axis that follows the dimension of that name
    .   an axis that is never cut
    *   batch axes: as many as the rest of an operand's pattern leaves over
    ~   every axis but those that the operator works along
    ?   first in an operand's pattern: it is broadcast, so the pattern describes its last axes
    +   first in a result's pattern: it is the sum of what the tiles give

`|` separates the signatures of overloads that take different numbers of tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from oversub.frameworks.torch.allocations import Estimate, copies, is_too_large
from oversub.frameworks.torch.operator import (
    Arguments,
    as_list,
    deliver,
    operator_of,
    with_arguments,
    with_defaults,
)
from oversub.outofcore import dimensions
from oversub.outofcore.call import Array, Call
from oversub.outofcore.dimensions import Axis, Operand, Operation, Result, Tile
from oversub.outofcore.elementwise import apart
from oversub.outofcore.tiler import Tiler


@dataclass(frozen=True)
class Signature:
    text: str
    along: Sequence[int] | None = None  # for `~`; by default the argument `dim`
    # Letters for axes that follow another letter's dimension, and the lengths of such dimensions.
    spans: Mapping[str, Axis] = field(default_factory=dict)
    lengths: Mapping[str, int] = field(default_factory=dict)
    # Given a tile and its arguments, the ones to change. Given a tile and its results, new results.
    before: Callable[[Tile, Arguments], Arguments] = lambda tile, arguments: {}
    after: Callable[[Tile, list[Any]], list[Any]] = lambda tile, results: results

    def patterns(self, operands: int) -> tuple[list[str], list[str]] | None:
        """Those of the operands and of the results, for an overload with so many tensors."""
        for alternative in self.text.replace(" ", "").split("|"):
            left, right = alternative.split("->")
            if left.count(",") + 1 == operands:
                return left.split(","), right.split(",")
        return None


@dataclass(frozen=True)
class Independent:
    """The rule for an operator with a signature, which may depend on its arguments."""

    signature: str | Callable[[Arguments], Signature | str | None]
    allocated: Estimate = field(default_factory=copies)
    rereads: bool = False  # It reads its operands many times, so they must fit on the GPU.

    def __call__(self, tiler: Tiler, call: Call) -> Any:
        if not is_too_large(tiler, call, self.allocated, self.rereads):
            return NotImplemented
        operation = self.operation(tiler, call)
        results = dimensions.run_in_tiles(tiler, operation) if operation else None
        if results is None:
            return NotImplemented
        if operator_of(call).in_place:
            return call.args[0]
        return deliver(call, results) if results else None

    def operation(self, tiler: Tiler, call: Call) -> Operation | None:
        operator, arguments = operator_of(call), with_defaults(call)
        found = self.signature if isinstance(self.signature, str) else self.signature(arguments)
        signature = Signature(found) if isinstance(found, str) else found
        if not signature or not (patterns := signature.patterns(len(operator.operands))):
            return None
        given = {
            name: (pattern, arguments[name])
            for name, pattern in zip(operator.operands, patterns[0], strict=True)
            if isinstance(arguments[name], torch.Tensor)
        }
        reader = _Reader(signature, arguments, list(given.values()))
        written = [key if isinstance(key, str) else operator.names[key] for key in call.writes]
        operands = []
        for name, (pattern, tensor) in given.items():
            if operator.in_place and name not in written:
                tensor = apart(tiler, tensor, call.args[0])
            operands.append(Operand(tensor, reader.operand(pattern, tensor), name in written))
        returns = [] if operator.in_place or not operator.overload._schema.returns else patterns[1]
        results = [Result(reader.result(p), summed=p.startswith("+")) for p in returns]

        def compute(tile: Tile, parts: list[Array]) -> list[Any]:
            changes = dict(zip(given, parts, strict=True))
            changes |= signature.before(tile, arguments | changes)
            returned = tiler.run_whole(with_arguments(call, changes))
            return signature.after(tile, as_list(returned)) if results else []

        lengths = _agreed_lengths(signature, operands)
        return Operation(lengths, operands, results, compute, self.allocated(call))


class _Reader:
    """Turns the patterns of one call into axes."""

    def __init__(
        self, signature: Signature, arguments: Arguments, operands: list[tuple[str, Array]]
    ) -> None:
        self._spans = signature.spans
        self._batch = max(self._batch_rank(*operand) for operand in operands)
        rank = operands[0][1].ndim
        along = arguments.get("dim") if signature.along is None else signature.along
        along = range(rank) if along is None else [along] if isinstance(along, int) else along
        worked = {axis % max(rank, 1) for axis in along}
        self._others = [None if axis in worked else Axis(f"~{axis}") for axis in range(rank)]
        self._keeps_axes = arguments.get("keepdim", True)

    def operand(self, pattern: str, tensor: Array) -> list[Axis | None]:
        if tensor.shape == (0,):  # stands for one that was not computed
            return []
        axes = self._axes(pattern, self._batch_rank(pattern, tensor), self._others)
        if not pattern.startswith("?"):
            return axes[: tensor.ndim]
        axes = ([None] * tensor.ndim + axes)[len(axes) :]
        return [None if n == 1 else axis for axis, n in zip(axes, tensor.shape, strict=True)]

    def result(self, pattern: str) -> list[Axis | None]:
        others = [axis for axis in self._others if axis or self._keeps_axes]
        return self._axes(pattern, self._batch, others)

    def _axes(self, pattern: str, batch: int, others: list[Axis | None]) -> list[Axis | None]:
        axes: list[Axis | None] = []
        for symbol in pattern.lstrip("?+"):
            if symbol == "*":
                axes += [Axis(f"*{from_last}") for from_last in range(batch, 0, -1)]
            elif symbol == "~":
                axes += others
            else:
                axes.append(None if symbol == "." else self._spans.get(symbol, Axis(symbol)))
        return axes

    @staticmethod
    def _batch_rank(pattern: str, tensor: Array) -> int:
        return max(0, int(tensor.ndim) + 1 - len(pattern.lstrip("?"))) if "*" in pattern else 0


def _agreed_lengths(signature: Signature, operands: list[Operand]) -> dict[str, int]:
    """A dimension on which the operands disagree is left whole, for the kernel to judge."""
    uses = [
        (axis, length)
        for operand in operands
        for axis, length in zip(operand.axes, operand.array.shape, strict=False)
        if axis
    ]
    lengths = {axis.dimension: length for axis, length in uses} | dict(signature.lengths)
    disputed = {
        axis.dimension
        for axis, length in uses
        if min(length, lengths[axis.dimension]) < 1
        or axis.span(slice(0, lengths[axis.dimension])) != slice(0, length)
    }
    return {name: length for name, length in lengths.items() if name not in disputed}
