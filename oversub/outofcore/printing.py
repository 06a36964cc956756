"""NumPy's text for a large array, from its edges alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from oversub.outofcore.call import Array


def summary(array: Array, to_host: Callable[[Array], Any], as_repr: bool) -> str | None:
    """None if NumPy's options ask for every element."""
    options = np.get_printoptions()
    edge = options["edgeitems"]
    if array.size <= options["threshold"] or not array.ndim or options.get("override_repr"):
        return None
    # One element between the edges makes NumPy put its dots there.
    edges = np.zeros([min(length, 2 * edge + 1) for length in array.shape], array.dtype)
    ends = [slice(0, edge), slice(-max(edge, 1), None)]
    for corner in itertools.product(
        *(ends if n > 2 * edge else [slice(None)] for n in array.shape)
    ):
        edges[corner] = to_host(array[corner])
    if not as_repr:
        return np.array2string(edges, threshold=0)

    blank = repr(np.broadcast_to(np.zeros((), array.dtype), array.shape))
    extras = blank.rpartition("]")[2].lstrip(", \n")  # its shape and type, and the closing bracket
    suffix = ")" if extras == ")" else ","
    text = "array(" + np.array2string(
        edges, threshold=0, separator=", ", prefix="array(", suffix=")"
    )
    if suffix == ")":
        return text + ")"
    line = len(text.rpartition("\n")[2]) + len(", ") + len(extras)
    return text + (", " if line <= options["linewidth"] else ",\n      ") + extras
