"""Attaches tiling to CuPy.

Gates take the place of whatever launches kernels. While the data fits, they pass each call straight
on, in C. CuPy's own override hooks would not do: they miss CUB, and lose `size=` and `out=`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any

import cupy

from oversub._native import gates, gpu
from oversub.adapters import after_import
from oversub.tiling import cupy_fills, cupy_kernels, cupy_reductions, cupy_rules
from oversub.tiling.call import Call
from oversub.tiling.cupy_tiler import CupyTiler
from oversub.tiling.pager import NativePager
from oversub.tiling.tiler import Rule

# These hand pointers to a library. They are never tiled, but their views cost their own size.
_WHOLE = {
    "cupy": "lexsort bincount histogram",
    "cupy.fft": "fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn",
    "cupy.linalg": "cholesky det eig eigh eigvals eigvalsh inv lstsq pinv qr slogdet solve svd",
}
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
            return tiler.handle(Call(name, original, args, kwargs), rule)

        stand_in = functools.update_wrapper(gates.gate(original, handler, pure), original)
        if inspect.ismodule(owner):
            stand_in.__module__ = owner.__name__  # where pickle will find it
        if name == "__call__":
            gates.set_call_gate(owner, stand_in)
        else:
            gates.set_attribute(owner, name, stand_in)

    gate(cupy.ufunc, "__call__", cupy_kernels.ufunc, pure=True)
    gate(cupy.ElementwiseKernel, "__call__", cupy_kernels.elementwise_kernel, pure=True)
    gate(cupy.ReductionKernel, "__call__", cupy_kernels.reduction_kernel)
    gate(core._reduction._SimpleReductionKernel, "__call__", cupy_reductions.builtin_kernel)
    gate(cupy.cuda.Function, "__call__", cupy_kernels.raw_kernel)
    gate(core._fusion_kernel.FusedKernel, "execute", cupy_kernels.writes_anything)

    for name, rule in cupy_reductions.METHODS.items():
        gate(ndarray, name, rule)
    gate(ndarray, "__matmul__", cupy_rules.matmul, pure=True)
    gate(core, "matmul", cupy_rules.matmul, pure=True)
    gate(ndarray, "dot", cupy_rules.dot, pure=True)
    gate(core, "tensordot_core", cupy_rules.tensordot, pure=True)
    gate(core, "concatenate_method", cupy_rules.concatenate, pure=True)
    gate(ndarray, "take", cupy_rules.take, pure=True)
    gate(ndarray, "__getitem__", cupy_rules.get_item, pure=True)
    gate(ndarray, "__setitem__", cupy_rules.set_item)
    for name in "__repr__", "__str__", "__format__":
        gate(ndarray, name, cupy_rules.text)

    for name in "sort", "partition":
        gate(ndarray, name, cupy_rules.reorder_in_place)
    for name in "argsort", "argpartition", "nonzero":
        gate(ndarray, name)
    gate(core._routines_math, "scan_core", cupy_rules.scan)
    for module, names in _WHOLE.items():
        for name in names.split():
            if hasattr(importlib.import_module(module), name):
                gate(importlib.import_module(module), name)

    def gate_plans() -> None:
        for plan in list(vars(sys.modules["cupy.cuda.cufft"]).values()):
            if inspect.isclass(plan) and "fft" in vars(plan):
                gate(plan, "fft", cupy_kernels.writes_anything)

    def gate_wrappers(module_name: str) -> None:
        module = sys.modules[module_name]
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value.__module__ == module_name and name[0] != "_":
                gate(module, name, cupy_kernels.writes_anything)

    # These load a large library, so they are left until the program wants them.
    after_import("cupy.cuda.cufft", gate_plans)
    for module in _LIBRARY_WRAPPERS:
        after_import(module, functools.partial(gate_wrappers, module))

    # A generator uploads its parameters before it allocates. Once it has drawn, it allocates only
    # inside ufuncs and astype, whose own gates see to that; so a repeated call never draws twice.
    gate(ndarray, "astype", lambda _, call: call(), pure=True)
    for name in cupy_fills.GENERATOR_METHODS:
        gate(cupy.random.Generator, name, cupy_fills.generator_fill, pure=True)
    for name in "_random_sample_raw", "_generate_normal", "_curand_generate":
        gate(cupy.random.RandomState, name, cupy_fills.curand_fill)
    gate(cupy.random.RandomState, "_get_indices", cupy_fills.rejected_samples)
