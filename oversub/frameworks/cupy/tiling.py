"""Attaches tiling to CuPy.

Gates take the place of whatever launches kernels. While the data fits, they pass each call straight
on, in C. CuPy's own override hooks would not do: they miss CUB, and lose `size=` and `out=`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import cupy

from oversub._native import gates, gpu
from oversub.frameworks.cupy import (
    fft,
    fills,
    histograms,
    indexing,
    kernels,
    linalg,
    ndimage,
    reductions,
    rules,
    scans,
    sorting,
)
from oversub.frameworks.cupy.tiler import CupyTiler
from oversub.frameworks.import_hooks import after_import
from oversub.outofcore.call import Call
from oversub.outofcore.pager import NativePager
from oversub.outofcore.tiler import Rule

# Their work may read its operands many times, and is tiled to fit the GPU alone.
_REREADING = (
    rules.matmul,
    rules.dot,
    rules.tensordot,
    ndimage.any_filter,
    sorting.sort,
    sorting.argsort,
    fft.transform,
)
_FILTERS = "cupyx.scipy.ndimage._filters_core"
_LIBRARY_WRAPPERS = ("cupy.cublas", "cupyx.cusparse", "cupyx.lapack")


@functools.cache
def install() -> None:
    attach(CupyTiler(NativePager()))
    gpu.allow_oversized(True)


def attach(tiler: CupyTiler) -> None:
    core, ndarray = cupy._core, cupy.ndarray

    def gate(owner: Any, name: str, rule: Rule | None = None, pure: bool = False) -> None:
        """A `pure` function can be called again if an allocation of its own fails."""
        original = getattr(owner, name)

        def handler(*args: Any, **kwargs: Any) -> Any:
            # Its NotImplemented is for Python, which then asks the other operand.
            if name == "__matmul__" and not isinstance(args[1], ndarray):
                return original(*args)
            return tiler.handle(Call(name, original, args, kwargs), rule)

        stand_in = functools.update_wrapper(
            gates.gate(original, handler, pure, rule in _REREADING), original
        )
        if inspect.ismodule(owner):
            stand_in.__module__ = owner.__name__  # where pickle will find it
        if name == "__call__":
            gates.set_call_gate(owner, stand_in)
        else:
            gates.set_attribute(owner, name, stand_in)

    gate(cupy.ufunc, "__call__", kernels.ufunc, pure=True)
    gate(cupy.ElementwiseKernel, "__call__", kernels.elementwise_kernel, pure=True)
    gate(cupy.ReductionKernel, "__call__", kernels.reduction_kernel)
    gate(core._reduction._SimpleReductionKernel, "__call__", reductions.builtin_kernel)
    gate(cupy.cuda.Function, "__call__", kernels.raw_kernel)
    gate(core._fusion_kernel.FusedKernel, "execute", kernels.writes_anything)

    for name, rule in reductions.METHODS.items():
        gate(ndarray, name, rule)
    gate(ndarray, "__matmul__", rules.matmul, pure=True)
    gate(core, "matmul", rules.matmul, pure=True)
    # Given any option or a cast to make, cupy.matmul calls the function that it kept at import.
    cupy.matmul._ops_register._default_func = core.matmul
    gate(ndarray, "dot", rules.dot, pure=True)
    gate(core, "tensordot_core", rules.tensordot, pure=True)
    gate(core, "concatenate_method", rules.concatenate, pure=True)
    for name in "__repr__", "__str__", "__format__":
        gate(ndarray, name, rules.text)

    gate(ndarray, "__getitem__", indexing.get_item, pure=True)
    gate(ndarray, "__setitem__", indexing.set_item)
    gate(ndarray, "_scatter_op", indexing.with_index)
    gate(ndarray, "take", lambda _, call: call(), pure=True)
    gate(ndarray, "compress", indexing.compress, pure=True)
    gate(ndarray, "nonzero", indexing.nonzero, pure=True)
    gate(core._routines_indexing, "_ndarray_argwhere", indexing.argwhere, pure=True)

    for name in "sort", "partition":
        gate(ndarray, name, sorting.sort)
        gate(ndarray, f"arg{name}", sorting.argsort, pure=True)
    gate(cupy, "lexsort", sorting.lexsort, pure=True)
    gate(cupy._manipulation.add_remove, "_unique_1d", sorting.unique, pure=True)
    math = core._routines_math
    math.scan_core = scans.allocating_first(math.scan_core, tiler.pager.large)
    gate(math, "scan_core", scans.scan)
    gate(cupy, "histogram", histograms.histogram, pure=True)
    gate(cupy, "bincount", histograms.bincount, pure=True)
    for name in linalg.FUNCTIONS:
        gate(cupy.linalg, name, linalg.batched, pure=True)
    gate(cupy.linalg, "lstsq")  # It is never tiled, but its views cost their own size.

    def gate_transforms(package: str, pure: bool) -> None:
        for name in fft.FUNCTIONS:
            gate(sys.modules[package], name, fft.transform, pure)
            # Where `hfft` and its like look for it.
            setattr(sys.modules[f"{package}._fft"], name, getattr(sys.modules[package], name))

    gate_transforms("cupy.fft", pure=True)
    # These may overwrite their input.
    after_import("cupyx.scipy.fft", functools.partial(gate_transforms, "cupyx.scipy.fft", False))

    after_import(
        _FILTERS, lambda: gate(sys.modules[_FILTERS], "_call_kernel", ndimage.any_filter, pure=True)
    )

    def gate_plans() -> None:
        for plan in list(vars(sys.modules["cupy.cuda.cufft"]).values()):
            if inspect.isclass(plan) and "fft" in vars(plan):
                gate(plan, "fft", kernels.writes_anything)

    def gate_wrappers(module_name: str) -> None:
        module = sys.modules[module_name]
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value.__module__ == module_name and name[0] != "_":
                gate(module, name, kernels.writes_anything)

    # These load a large library, so they are left until the program wants them.
    after_import("cupy.cuda.cufft", gate_plans)
    for module in _LIBRARY_WRAPPERS:
        after_import(module, functools.partial(gate_wrappers, module))

    # A generator uploads its parameters before it allocates. Once it has drawn, it allocates only
    # inside ufuncs and astype, whose own gates see to that; so a repeated call never draws twice.
    gate(ndarray, "astype", lambda _, call: call(), pure=True)
    for name in fills.GENERATOR_METHODS:
        gate(cupy.random.Generator, name, fills.generator_fill, pure=True)
    for name in "_random_sample_raw", "_generate_normal", "_curand_generate":
        gate(cupy.random.RandomState, name, fills.curand_fill)
    gate(cupy.random.RandomState, "_get_indices", fills.rejected_samples)
