"""Signatures of convolution and pooling, which are cut along their spatial axes too, with halos."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from oversub.frameworks.torch.allocations import resized
from oversub.frameworks.torch.operator import Arguments
from oversub.frameworks.torch.signatures import Independent, Signature
from oversub.outofcore.call import Array
from oversub.outofcore.dimensions import Axis, Tile
from oversub.outofcore.tiler import Rule
from oversub.outofcore.windows import TransposedWindow, Window


class _Halos:
    """The output's spatial axes are the dimensions x, y and z. The input's are X, Y and Z."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = dict(zip("xyz", windows, strict=False))
        self.outputs = "".join(self._windows)
        self.inputs = self.outputs.upper()

    def signature(self, text: str, **hooks: Any) -> Signature:
        windows = self._windows.items()
        spans = {name.upper(): Axis(name, window.source) for name, window in windows}
        lengths = {name: window.outputs(window.length) for name, window in windows}
        return Signature(text, spans=spans, lengths=lengths, **hooks)

    def cropped(self, tile: Tile, output: Array) -> Array:
        for axis, (before, after) in enumerate(self._margins(tile), -len(self._windows)):
            output = output.narrow(axis, before, output.shape[axis] - before - after)
        return output

    def padded(self, tile: Tile, gradient: Array) -> Array:
        """With zeros for the outputs that the forward pass crops."""
        widths = [width for margins in reversed(self._margins(tile)) for width in margins]
        return torch.constant_pad_nd(gradient, widths) if any(widths) else gradient

    def rebased(self, tile: Tile, indices: Array, to_whole: bool) -> Array:
        """Turns flat indices into a tile's input into those into the whole's, or back."""
        whole = [slice(0, window.length) for window in self._windows.values()]
        part = [window.source(self._cut(tile, name)) for name, window in self._windows.items()]
        if part == whole:
            return indices
        old, new = (part, whole) if to_whole else (whole, part)
        result, weight = torch.zeros_like(indices), 1
        for was, becomes in zip(reversed(old), reversed(new), strict=True):
            result += (indices % (was.stop - was.start) + (was.start - becomes.start)) * weight
            indices = indices // (was.stop - was.start)
            weight *= becomes.stop - becomes.start
        return result

    def _cut(self, tile: Tile, name: str) -> slice:
        window = self._windows[name]
        return tile.get(name, slice(0, window.outputs(window.length)))

    def _margins(self, tile: Tile) -> list[tuple[int, int]]:
        return [window.margins(self._cut(tile, name)) for name, window in self._windows.items()]


def _geometry(
    arguments: Arguments, lengths: Sequence[int], kernel: Sequence[int]
) -> list[tuple[int, int, int, int]] | None:
    """The length, reach, stride and padding of each axis. None if they make no sense."""
    given = kernel, arguments.get("dilation", [1]), arguments["stride"] or kernel
    columns = [_for_each_axis(values, len(lengths)) for values in (*given, arguments["padding"])]
    if not 1 <= len(lengths) <= 3 or any(len(column) != len(lengths) for column in columns):
        return None
    if min(map(min, columns[:3])) < 1 or min(columns[3]) < 0:
        return None
    return [
        (length, (size - 1) * dilation + 1, stride, padding)
        for length, size, dilation, stride, padding in zip(lengths, *columns, strict=True)
    ]


def _for_each_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _convolution(arguments: Arguments) -> Signature | None:
    lengths = arguments["input"].shape[2:]
    if not (geometry := _geometry(arguments, lengths, arguments["weight"].shape[2:])):
        return None
    if arguments["transposed"]:
        pairs = zip(geometry, _for_each_axis(arguments["output_padding"], 3), strict=False)
        halos = _Halos([TransposedWindow(*axis, output_padding=extra) for axis, extra in pairs])
    else:
        halos = _Halos([Window(*axis) for axis in geometry])
    inputs, outputs = f"n.{halos.inputs}", f"n.{halos.outputs}"
    if "grad_output" in arguments:
        return halos.signature(
            f"{outputs}, {inputs}, -> +{inputs}, +, +",
            before=lambda tile, given: {"grad_output": halos.padded(tile, given["grad_output"])},
        )
    return halos.signature(
        f"{inputs}, , -> {outputs}", after=lambda tile, results: [halos.cropped(tile, results[0])]
    )


def _pooling(rank: int, with_indices: bool) -> Callable[[Arguments], Signature | None]:
    def signature(arguments: Arguments) -> Signature | None:
        lengths = arguments["self"].shape[-rank:]
        if not (geometry := _geometry(arguments, lengths, arguments["kernel_size"])):
            return None
        halos = _Halos([Window(*axis, rounds_up=arguments["ceil_mode"]) for axis in geometry])
        inputs, outputs = f"*{halos.inputs}", f"*{halos.outputs}"

        def pad(tile: Tile, given: Arguments) -> Arguments:
            changes = {"grad_output": given["grad_output"]}
            if with_indices:
                changes["indices"] = halos.rebased(tile, given["indices"], to_whole=False)
            return {name: halos.padded(tile, tensor) for name, tensor in changes.items()}

        def crop(tile: Tile, results: list[Array]) -> list[Array]:
            values, *indices = [halos.cropped(tile, result) for result in results]
            return [values, *(halos.rebased(tile, x, to_whole=True) for x in indices)]

        more = f", {outputs}" if with_indices else ""
        if "grad_output" in arguments:
            return halos.signature(f"{outputs}, {inputs}{more} -> +{inputs}", before=pad)
        return halos.signature(f"{inputs} -> {outputs}{more}", after=crop)

    return signature


RULES: dict[str, Rule] = {
    # cuDNN changes the layout of inputs and results in its workspace.
    family + direction: Independent(signature, resized(2), rereads=family == "convolution")
    for direction in ("", "_backward")
    for family, signature in {
        "convolution": _convolution,
        "avg_pool2d": _pooling(2, with_indices=False),
        "avg_pool3d": _pooling(3, with_indices=False),
        "max_pool2d_with_indices": _pooling(2, with_indices=True),
        "max_pool3d_with_indices": _pooling(3, with_indices=True),
    }.items()
}
