"""Stable sorts and top-k, along an axis of any length.

A long line is sorted in runs, which are then merged. Elements are compared only by the framework's
own sort, so NaNs, signed zeros and complex numbers fall where it puts them.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from oversub.outofcore import lines
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import apart, unaliased
from oversub.outofcore.tiler import Tiler

_MOST_RUNS = 256  # in one merge, each step of which makes a copy from every run

# The values, and their first positions if those are wanted.
Columns = Sequence[Array]


@dataclass
class _Runs:
    columns: Columns
    firsts: Array  # the first value of each block, noted as it is written to save a pass
    block: int

    def write(self, tiler: Tiler, start: int, parts: Columns) -> None:
        for column, part in zip(self.columns, parts, strict=False):
            tiler.store(column[start : start + part.shape[0]], part)
        firsts, at = parts[0][-start % self.block :: self.block], -(-start // self.block)
        self.firsts[at : at + firsts.shape[0]] = firsts


def bytes_per_element(x: Array) -> int:
    """Values and indices, each in and out, with the sort's own second buffers."""
    return 4 * (int(x.itemsize) + 8)


def sort(
    tiler: Tiler,
    x: Array,
    axis: int,
    values: Array | None,
    indices: Array | None = None,
    descending: bool = False,
) -> None:
    """Fills `values`, which may be `x`, and the 64-bit `indices`. `x` must not be empty."""
    outs = [out for out in (values, indices) if out is not None]

    def short(tile: Array) -> Columns:
        if values is None:
            return [_order(tiler, tile, descending)]
        return _sorted(tiler, tile, descending)

    def long(line: Array, *outs: Array) -> None:
        keys = [tiler.empty(tuple(line.shape), line)] if values is None else []
        _merge_sort(tiler, descending, line, *keys, *outs)

    lines.map_lines(tiler, unaliased(tiler, x, outs), axis, outs, bytes_per_element(x), short, long)


def top_k(tiler: Tiler, x: Array, axis: int, values: Array, indices: Array, largest: bool) -> None:
    """Fills `values` and `indices`, whose length along `axis` is k, with the start of the sort."""
    k, cost = values.shape[axis], bytes_per_element(x)

    def short(tile: Array) -> Columns:
        return [column[..., :k] for column in _sorted(tiler, tile, largest)]

    def long(line: Array, *outs: Array) -> None:
        length = lines.longest(tiler, cost) - k
        if k > length:
            best = [tiler.empty(tuple(line.shape), out) for out in outs]
            _merge_sort(tiler, largest, line, *best)
        else:
            best = [out[:0] for out in outs]
            for (cut,) in tiler.tiles(tuple(line.shape), (length,), [line], in_order=True):
                positions = tiler.arange(cut.stop - cut.start, line) + cut.start
                found, order = short(_joined(tiler, [best[0], line[cut]]))
                best = [found, _joined(tiler, [best[1], positions])[order]]
        for out, column in zip(outs, best, strict=True):
            out[...] = column[:k]

    if k:
        x = apart(tiler, apart(tiler, x, values), indices)
        lines.map_lines(tiler, x, axis, [values, indices], cost, short, long)


def _order(tiler: Tiler, tile: Array, descending: bool) -> Array:
    if not descending:
        return tiler.argsort(tile)
    # Reversed twice, ties keep their order.
    last = (tile.ndim - 1,)
    return tile.shape[-1] - 1 - tiler.xp.flip(tiler.argsort(tiler.xp.flip(tile, last)), last)


def _sorted(tiler: Tiler, tile: Array, descending: bool) -> Columns:
    order = _order(tiler, tile, descending)
    rows = order.reshape(-1, tile.shape[-1])
    starts = tiler.arange(rows.shape[0], tile)[:, None] * tile.shape[-1]
    return tile.reshape(-1)[rows + starts].reshape(tuple(tile.shape)), order


def _joined(tiler: Tiler, parts: Sequence[Array]) -> Array:
    joined = tiler.empty((sum(part.shape[0] for part in parts),), parts[0])
    ends = itertools.accumulate(part.shape[0] for part in parts)
    for part, end in zip(parts, ends, strict=True):
        if part.shape[0]:
            tiler.load(joined[end - part.shape[0] : end], part)
    return joined


def _merge_sort(tiler: Tiler, descending: bool, line: Array, *outs: Array) -> None:
    length, window = line.shape[0], lines.longest(tiler, bytes_per_element(line))
    # A merge returns to the chunk that it has reached in each run, so those must stay in memory.
    chunks = tiler.need([out[:1] for out in outs if tiler.is_large(out)])
    most_runs = min(_MOST_RUNS, window // 8, tiler.pager.capacity() // (4 * chunks or 1))
    fan_in = max(2, min(most_runs, -(-length // window) + 1))
    block = window // (4 * fan_in)
    window -= window % block
    run_lengths = [window]
    while run_lengths[-1] < length:
        run_lengths.append(run_lengths[-1] * fan_in)

    # Passes go to and fro between two buffers, and the last ends in `outs`.
    position = tiler.xp.int32 if length <= 2**31 else tiler.xp.int64
    spare = [tiler.empty((length,), line)]
    spare += [tiler.empty((length,), tiler.cast(out[:1], position)) for out in outs[1:]]
    current, other = (
        _Runs(columns, tiler.empty((-(-length // block),), line), block)
        for columns in ((outs, spare) if len(run_lengths) % 2 else (spare, outs))
    )
    for (cut,) in tiler.tiles((length,), (window,), [line]):
        order = _order(tiler, line[cut], descending)
        current.write(tiler, cut.start, [line[cut][order], order + cut.start])
    for run, merged in itertools.pairwise(run_lengths):
        for start in range(0, length, merged):
            starts = range(start, min(start + merged, length), run)
            _merge(tiler, descending, current, other, starts, window)
        current, other = other, current


def _merge(
    tiler: Tiler, descending: bool, source: _Runs, target: _Runs, starts: range, window: int
) -> None:
    """Merges the runs that begin at `starts`, by forecasting.

    Blocks are read in the order of their first values. Whatever has been read and belongs after an
    unread element lies in the last block read from its run. So all but one block's worth for each
    run is final, however many values are equal.
    """
    held_back = source.block * len(starts)
    steps = _forecast(tiler, descending, source, starts, window - held_back)

    def parts(step: dict[int, slice]) -> list[Array]:
        spilled = filter(tiler.is_spilled, source.columns)
        cuts = [column[cut] for column in spilled for cut in step.values()]
        return list(filter(tiler.is_spilled, cuts))

    pending = [slice(start, start) for start in starts]  # read, but not yet written
    written = starts.start
    for step in tiler.steps(steps, parts):
        for run, cut in step.items():
            pending[run] = slice(pending[run].start, cut.stop)
        columns = [_joined(tiler, [column[cut] for cut in pending]) for column in source.columns]
        order = _order(tiler, columns[0], descending)
        count = max(0, order.shape[0] - (0 if step is steps[-1] else held_back))
        # This waits for the GPU, so it comes before the writes, which the next step can overlap.
        if written + count < starts.stop:
            ends = list(itertools.accumulate(cut.stop - cut.start for cut in pending))
            runs = tiler.xp.searchsorted(tiler.upload(ends, order), order[count:], side="right")
            left = tiler.xp.bincount(runs, minlength=len(starts)).tolist()
            pending = [slice(cut.stop - n, cut.stop) for cut, n in zip(pending, left, strict=True)]
        target.write(tiler, written, [column[order[:count]] for column in columns])
        written += count


def _forecast(
    tiler: Tiler, descending: bool, source: _Runs, starts: range, per_step: int
) -> list[dict[int, slice]]:
    """For each step of a merge, what it reads from which run."""
    block = source.block
    firsts = source.firsts[starts.start // block : -(-starts.stop // block)]
    order = _order(tiler, firsts, descending)
    reached, steps = list(starts), []
    for at in range(0, order.shape[0], per_step // block):
        runs = order[at : at + per_step // block] // (starts.step // block)
        step = {}
        for run, blocks in collections.Counter(runs.tolist()).items():
            step[run] = slice(reached[run], min(reached[run] + blocks * block, starts.stop))
            reached[run] = step[run].stop
        steps.append(step)
    return steps
