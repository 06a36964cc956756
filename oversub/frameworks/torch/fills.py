"""Rules for PyTorch's random fills and ranges, whose values depend on the position."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from oversub.frameworks.torch.operator import named, sized
from oversub.frameworks.torch.tiler import TorchTiler
from oversub.outofcore import planner
from oversub.outofcore.call import Array, Call
from oversub.outofcore.elementwise import generate
from oversub.outofcore.layout import Box, at_origin
from oversub.outofcore.tiler import Rule, Tiler

# Each thread draws this many 32-bit numbers at a time, and makes up to as many elements of them.
_DRAW = 4
_LONGEST_VECTOR = 16  # in elements, of those that the dropout kernel loads
_VECTOR_BYTES = 16


def _random(tiler: TorchTiler, call: Call) -> Any:
    """Gives each element the number that one whole call would.

    Thread t of T fills elements t, t + T, ... from a Philox stream of its own, and the generator
    then moves on by what each thread drew. So calls on consecutive runs of whole rounds continue
    each other. PyTorch itself halves a tensor of over 2 GiB, and starts afresh on each half.
    """
    x = call.args[0]
    if call.writes != (0,) or len(call.arrays(torch.Tensor)) > 1 or not tiler.must_tile([x]):
        return NotImplemented
    shape, strides = planner.coalesced(tuple(x.shape), x.stride())
    if 0 in strides:
        return tiler.launch(call)  # for PyTorch's own error
    flat = x.as_strided(shape, strides)
    threads = tiler.random_threads(x.device)
    launches = list(planner.launches_32_bit(at_origin(shape), [s * x.itemsize for s in strides]))
    if len(launches) > 1:
        _skip_unused_draws(tiler, call, threads)
    for box in launches:
        target = flat[box]
        run = target if target.is_contiguous() else tiler.empty(tuple(target.shape), x)
        for piece in planner.pieces(run.numel(), tiler.tile_size() // x.itemsize, _DRAW * threads):
            tiler.run_whole(replace(call, args=(run.view(-1)[piece], *call.args[1:])))
        if run is not target:
            target.copy_(run)
    return x


def _skip_unused_draws(tiler: Tiler, call: Call, threads: int) -> None:
    """Before it splits a tensor, PyTorch reserves numbers for the whole of it, and wastes them."""
    x = call.args[0]
    trial = torch.Generator(x.device)
    sample = x.new_empty(_DRAW * threads)
    tiler.launch(replace(call, args=(sample, *call.args[1:]), kwargs={"generator": trial}))
    per_draw = _DRAW * _DRAW // trial.get_offset()
    generator = call.kwargs.get("generator") or torch.cuda.default_generators[x.device.index]
    generator.set_offset(generator.get_offset() + -(-x.numel() // (threads * per_draw)) * _DRAW)


def _dropout(tiler: TorchTiler, call: Call) -> Any:
    """As `_random`. The kernel's vectors must be as long in each piece as they are in the whole."""
    x, _, train = call.args
    if train is False or not tiler.must_tile([x], x.numel() * (x.itemsize + 1)):
        return NotImplemented
    shape, strides = planner.coalesced(tuple(x.shape), x.stride())
    if strides != (1,) or x.numel() % _LONGEST_VECTOR:
        return NotImplemented
    # With vectors shorter than a draw, threads use more numbers than the generator moves on by.
    if x.itemsize * _DRAW > _VECTOR_BYTES or x.data_ptr() % _VECTOR_BYTES:
        return NotImplemented
    results = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    source, *targets = (tensor.as_strided(shape, strides) for tensor in (x, *results))
    period = _LONGEST_VECTOR * tiler.random_threads(x.device)
    pieces = list(planner.pieces(x.numel(), tiler.tile_size() // x.itemsize, period))
    for piece in tiler.steps(pieces, lambda piece: [source[piece]]):
        parts = tiler.run_whole(replace(call, args=(source[piece], *call.args[1:])))
        for target, part in zip(targets, parts, strict=True):
            target[piece] = part
    return results


def _ramp(tile: Array, start: Any, step: Any, counts: Array, dtype: Any) -> None:
    """`start + step * counts` in `dtype`, with the one fused multiply-add of PyTorch's kernels."""
    origin = torch.full((1,), start, dtype=dtype, device=tile.device)
    tile.copy_(torch.add(origin, counts.to(dtype), alpha=step))


def _arange(tiler: Tiler, call: Call) -> Any:
    arguments = named(call)
    start, end, out = arguments["start"], arguments["end"], arguments["out"]
    step = arguments.get("step", 1)
    whole_numbers = all(isinstance(number, int) for number in (start, end, step))
    if not step or out.is_complex() or not (whole_numbers or out.is_floating_point()):
        return NotImplemented
    count = -((start - end) // step) if whole_numbers else (end - start) / step
    if not 0 < count < math.inf or not tiler.must_tile([], math.ceil(count) * out.itemsize):
        return NotImplemented
    dtype = tiler.widened(out.dtype) if out.is_floating_point() else torch.int64

    def fill(tile: Array, box: Box) -> None:
        _ramp(tile, start, step, torch.arange(box[0].start, box[0].stop, device=out.device), dtype)

    generate(tiler, sized(out, (math.ceil(count),)), fill, scratch=24)
    return out


def _linspace(tiler: Tiler, call: Call) -> Any:
    arguments = named(call)
    count, out = arguments["steps"], arguments["out"]
    if count < 2 or not tiler.must_tile([], count * out.itemsize):
        return NotImplemented
    if out.is_complex() or tiler.widened(out.dtype) != out.dtype:
        return NotImplemented
    dtype = out.dtype if out.is_floating_point() else torch.float
    ends = torch.tensor([arguments["start"], arguments["end"]], dtype=torch.double, device="cpu")
    start, end = ends.to(out.dtype).to(dtype)
    step = float((end - start) / torch.tensor(count - 1, dtype=dtype, device="cpu"))
    halfway = count // 2

    # The first half counts up from the start, and the second half down from the end.
    def rise(tile: Array, box: Box) -> None:
        counts = torch.arange(box[0].start, box[0].stop, device=out.device)
        _ramp(tile, float(start), step, counts, dtype)

    def fall(tile: Array, box: Box) -> None:
        last = count - halfway - 1
        counts = torch.arange(last - box[0].start, last - box[0].stop, -1, device=out.device)
        _ramp(tile, float(end), -step, counts, dtype)

    sized(out, (count,))
    generate(tiler, out[:halfway], rise, scratch=24)
    generate(tiler, out[halfway:], fall, scratch=24)
    return out


_DISTRIBUTIONS = "uniform normal random bernoulli exponential cauchy log_normal geometric"
RULES: dict[str, Rule] = {
    **dict.fromkeys(_DISTRIBUTIONS.split(), _random),
    "native_dropout": _dropout,
    "arange": _arange,
    "linspace": _linspace,
}
