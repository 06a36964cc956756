"""Rules for CuPy's histograms. Those of several dimensions are built on `bincount`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from oversub.frameworks.cupy.arguments import by_name
from oversub.outofcore import histograms
from oversub.outofcore.call import Array, Call
from oversub.outofcore.tiler import Tiler


def histogram(tiler: Tiler, call: Call) -> Any:
    given = by_name(call)
    x, bins = given["x"], given["bins"]
    if not (samples := _large_samples(tiler, x, given["weights"], bytes_per_sample=16)):
        return NotImplemented

    def run(x: Array, weights: Array = None, **changes: Any) -> Any:
        arguments = given | {"x": x, "weights": weights, "density": False} | changes
        return tiler.run_whole(replace(call, args=(), kwargs=arguments))

    # The edges depend on nothing but the extremes.
    needs_range = given["range"] is None and not hasattr(bins, "__len__")
    _, edges = run(cupy.stack([x.min(), x.max()]) if needs_range else tiler.corner(x))
    counts = histograms.add_up(tiler, samples, lambda *tiles: run(*tiles, bins=edges)[0])
    if given["density"]:
        return counts / (edges[1:] - edges[:-1]).astype(np.float64) / counts.sum(), edges
    return counts, edges


def bincount(tiler: Tiler, call: Call) -> Any:
    given = by_name(call)
    x, weights, least = given["x"], given["weights"], int(given["minlength"] or 0)
    if not _large_samples(tiler, x, weights, bytes_per_sample=1, fresh=8 * least):
        return NotImplemented
    if x.ndim != 1 or x.dtype.kind not in "biu" or least < 0 or int(x.min()) < 0:
        return tiler.launch(call)  # for CuPy's own error
    return histograms.bincount(tiler, x, weights, max(int(x.max()) + 1, least))


def _large_samples(
    tiler: Tiler, x: Array, weights: Array, bytes_per_sample: int, fresh: int = 0
) -> list[Array]:
    """The samples and any weights, if they go together and must be tiled."""
    arrays = [x] if weights is None else [x, weights]
    if not all(isinstance(a, cupy.ndarray) and a.shape == x.shape and a.size for a in arrays):
        return []
    return arrays if tiler.must_tile(arrays, bytes_per_sample * x.size + fresh) else []
