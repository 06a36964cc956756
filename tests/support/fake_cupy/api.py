"""Puts the stand-in's arrays and kernels under the names that CuPy has for them."""

import math
import sys
import types

import numpy as np

from support import fake_cupy
from support.fake_cupy import arrays, device, kernels, libraries, random
from support.fake_cupy.arrays import REDUCTIONS, UFUNCS, call_library, elementwise_copy
from support.fake_cupy.device import Array, asarray

_arange = kernels.ufunc("cupy_arange", 2, 1, "out0 = in0 + i * in1")
_linspace = kernels.ufunc("cupy_linspace", 2, 1, "out0 = in0 + i * in1")


def _core():
    """Functions are looked up there at each call, as CuPy's Python code does."""
    return sys.modules["cupy._core"]


def empty_like(a, dtype=None, order="K", shape=None):
    return Array.laid_out_as(np.empty_like(a.values, dtype, order, shape=shape))


def full(shape, fill_value, dtype=float):
    array = Array.new(shape, dtype)
    array.fill(fill_value)
    return array


def arange(start, stop=None, step=1, dtype=None):
    start, stop = (0, start) if stop is None else (start, stop)
    out = Array.new(math.ceil((stop - start) / step), dtype or np.result_type(start, stop, step))
    return _arange(out.dtype.type(start), out.dtype.type(step), out, dtype=out.dtype)


def linspace(start, stop, num):
    out = _linspace(float(start), (stop - start) / (num - 1), Array.new(num))
    out[-1] = stop
    return out


def copyto(dst, src, where=None):
    elementwise_copy(src, dst, _where=where)


def concatenate(tup, axis=0, out=None, dtype=None, casting="same_kind"):
    return _core().concatenate_method(tup, axis, out, dtype, casting)


def tensordot(a, b, axes):
    """Only over the leading axes of both."""
    count = len(axes[0])
    assert axes == (tuple(range(count)),) * 2
    k, shape = math.prod(a.shape[:count]), a.shape[count:] + b.shape[count:]
    return _core().tensordot_core(a, b, None, a.size // k, b.size // k, k, shape)


class _GUFunc:
    """`cupy.matmul`. With any cast to make, it calls the function that it was given at import."""

    def __init__(self, function):
        self._ops_register = types.SimpleNamespace(_default_func=function)

    def __call__(self, a, b, out=None, dtype=None):
        if dtype is None and (out is None or out.dtype == a.dtype == b.dtype):
            return _core().matmul(a, b, out=out)
        if dtype is not None:
            a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
        return self._ops_register._default_func(a, b, out=out)


def _in_a_copy(method):
    def function(a, *args, **kwargs):
        result = a.copy()
        getattr(result, method)(*args, **kwargs)
        return result

    return function


def take_along_axis(a, indices, axis):
    others = [arange(n).reshape(-1, *[1] * (a.ndim - 1 - k)) for k, n in enumerate(a.shape)]
    return a[(*others[:axis], indices, *others[axis + 1 :])]


def scal(a, x):
    return call_library(np.multiply, None, None, a, x, out=x)


scal.__module__ = "cupy.cublas"


def _calling(method):
    return lambda a, *args, **kwargs: getattr(a, method)(*args, **kwargs)


_MODULES = {
    "cupy": {
        **UFUNCS,
        **{name: getattr(np, name) for name in ("dtype", "result_type", "int32", "int64")},
        **{name: getattr(np, name) for name in ("float16", "float32", "float64")},
        **{name: _calling(name) for name in ("sum", "prod", "ptp", "any", "all", "dot", "cumsum")},
        **{name: _calling(name) for name in ("argmax", "argmin", "argsort", "cumprod", "put")},
        **{name: _in_a_copy(name) for name in ("sort", "partition")},
        **{name: getattr(libraries, name) for name in ("bincount", "histogram", "searchsorted")},
        **{name: REDUCTIONS[name] for name in REDUCTIONS if not hasattr(arrays.ndarray, name)},
        **{f.__name__: f for f in (arange, concatenate, copyto, empty_like, full, linspace)},
        **{f.__name__: f for f in (take_along_axis, tensordot, libraries.unique)},
        **dict.fromkeys(("array", "asarray", "asanyarray"), asarray),
        "ndarray": arrays.ndarray,
        "ufunc": kernels.ufunc,
        "ElementwiseKernel": kernels.ElementwiseKernel,
        "ReductionKernel": kernels.ReductionKernel,
        "amax": _calling("max"),
        "amin": _calling("min"),
        "asnumpy": _calling("get"),
        "broadcast_to": arrays.broadcast_to,
        "argwhere": lambda a: _core()._routines_indexing._ndarray_argwhere(a),
        "moveaxis": lambda a, *axes: a.viewed(np.moveaxis(a.values, *axes)),
        "flip": lambda a, axis: a.viewed(np.flip(a.values, axis)),
        "lexsort": lambda keys: call_library(np.lexsort, keys.shape[1], int, keys),
        "empty": Array.new,
        "full_like": lambda a, value: full(a.shape, value, a.dtype),
        "hstack": lambda tup: concatenate(tup, 1),
        "matmul": _GUFunc(arrays.matmul),
        "ones": lambda shape, dtype=float: full(shape, 1, dtype),
        "stack": lambda tup: concatenate([part[None] for part in tup]),
        "vdot": lambda a, b: _core().tensordot_core(a, b, None, 1, 1, a.size, ()),
        "zeros": lambda shape, dtype=float: full(shape, 0, dtype),
    },
    "cupy._core": {
        "concatenate_method": arrays.concatenate_method,
        "matmul": arrays.matmul,
        "tensordot_core": arrays.tensordot_core,
    },
    "cupy._core._fusion_kernel": {"FusedKernel": kernels.FusedKernel},
    "cupy._core._reduction": {"_SimpleReductionKernel": kernels.SimpleReductionKernel},
    "cupy._core._routines_indexing": {"_ndarray_argwhere": arrays.argwhere},
    "cupy._core._routines_math": {"scan_core": arrays.scan_core},
    "cupy._manipulation": {},
    "cupy._manipulation.add_remove": {"_unique_1d": libraries.unique_1d},
    "cupy.cublas": {"scal": scal},
    "cupy.cuda": {
        "Function": kernels.Function,
        **dict.fromkeys(("PinnedMemory", "PinnedMemoryPointer"), object),
        "PinnedMemoryPool": fake_cupy.MemoryPool,
        "set_pinned_memory_allocator": lambda _: None,
    },
    "cupy.cuda.cufft": {"Plan1d": libraries.Plan1d, "get_current_plan": lambda: None},
    "cupy.cuda.memory": {"PooledMemory": fake_cupy.PooledMemory},
    "cupy.fft": {
        **libraries.TRANSFORMS,
        "config": types.SimpleNamespace(get_current_callback_manager=lambda: None),
    },
    "cupy.fft._fft": libraries.TRANSFORMS,
    "cupy.linalg": {**libraries.LINALG, "norm": lambda a: UFUNCS["sqrt"]((a * a).sum())},
    "cupy.random": {
        "Generator": random.Generator,
        "RandomState": random.RandomState,
        "default_rng": random.Generator,
    },
    "cupyx": {},
    "cupyx.scipy": {},
    "cupyx.scipy.ndimage": libraries.FILTERS,
}


def install(cuda, hook):
    """Only once in a process, as the gates change these classes for good."""
    cupy = fake_cupy.install(cuda)
    device.hook = hook
    for name, contents in _MODULES.items():
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    return cupy
