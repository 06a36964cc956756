"""Runs PyTorch's operator samples whole and in tiny tiles: `cut_samples.py COUNT [OPERATOR...]`.

Prints each operator, by default all, with `cut`, `whole` or what went wrong. It is `cut` if, in
some sample, no kernel was given more than half of the largest tensor. Every sample is compared with
the plain result until COUNT were cut, and for those the gradients and the in-place form as well.
"""

import contextlib
import itertools
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import run_samples
import sweeps
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

sys.path.append(str(Path(__file__).parents[2]))
from support.cpu_tiler import CpuTiler, intercepting
from support.model_pager import ModelPager

ELEMENTS = range(4, 20000)  # of a sample's largest tensor
MOST_SAMPLES = 120
# Their strides follow from how the library went about the work, and differ between devices too.
ANY_STRIDES = ("fft.", "linalg.lstsq")


class EagerTiler(CpuTiler):
    """Tiles whatever has more than half of the largest tensor, though it has room for all."""

    def __init__(self):
        super().__init__(ModelPager(2**32, 2**32, granule=1, large=1))

    @contextlib.contextmanager
    def halving(self, largest):
        self.half, self.half_size = largest.numel() // 2, largest.numel() * largest.itemsize // 2
        self.planned, self.most = False, 0
        with self.switched_on():
            yield

    def was_cut(self):
        return self.planned and 0 < self.most <= self.half

    def must_tile(self, arrays, fresh=0):
        large = any(array.numel() > self.half for array in arrays)
        return large or (fresh > self.half_size and len(self._thread.calls) == 1)

    def tile_size(self):
        self.planned = True
        return max(1, self.half_size // 2 ** len(self._thread.calls))

    def check(self, used):
        super().check(used)
        self.most = max(self.most, *(math.prod(view.shape) for view in used), 0)


def largest_of(*trees):
    tensors = [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]
    strided = all(x.layout == torch.strided for x in tensors)
    return max(tensors, key=torch.numel) if tensors and strided else torch.empty(0)


def backward(op, sample):
    """With uneven weights: under even ones, the gradient of a softmax is only rounding."""

    def weights_for(result):
        return torch.tensor(np.cos(np.arange(result.numel())), dtype=result.dtype).view(
            result.shape
        )

    return run_samples.backward(op, sample, weights_for)


def seeded(call):
    return lambda op, sample: (torch.manual_seed(0), call(op, sample))[1]


def comparable(op, form, values):
    any_strides = op.name.startswith(ANY_STRIDES) or (values is not None and not values.size)
    return form.partition(" strides")[0] if any_strides else form, values


def difference(tiler, call, op, sample, largest):
    whole = run_samples.outcome(seeded(call), op, sample, contextlib.nullcontext)
    tiled = run_samples.outcome(seeded(call), op, sample, lambda _: tiler.halving(largest))
    whole, tiled = ([comparable(op, *result) for result in found] for found in (whole, tiled))
    return sweeps.difference({call.__name__: whole}, {call.__name__: tiled}, may_refuse=False)


def verdict(tiler, op, count):
    supported = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    if dtype is None:
        return "whole"
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    cut = 0
    samples = op.sample_inputs("cpu", dtype, requires_grad=differentiable)
    for number, sample in enumerate(itertools.islice(samples, MOST_SAMPLES)):
        try:
            result = run_samples.forward(op, sample)
        except (AssertionError, RuntimeError):  # It runs only on a GPU.
            continue
        largest = largest_of(sample.input, sample.args, sample.kwargs, result)
        if largest.numel() not in ELEMENTS:
            continue
        found = difference(tiler, run_samples.forward, op, sample, largest)
        if tiler.was_cut():
            cut += 1
            if differentiable:
                found = found or difference(tiler, backward, op, sample, largest)
            if op.inplace_variant:
                found = found or difference(tiler, run_samples.in_place, op, sample, largest)
        if found:
            return f"sample {number}: {' '.join(found.split())}"
        if cut == count:
            break
    return "cut" if cut else "whole"


def main(count, *names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with intercepting(EagerTiler()) as tiler:
        for op in op_db:
            if (op.full_name in names or not names) and not op.has_nondeterministic_output:
                print(op.full_name, verdict(tiler, op, int(count)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
