"""`cupy.ndarray`, and the routines behind its methods.

What matters is which calls a gate can see. CuPy's compiled code looks up kernels' `__call__` and
the array's methods, but calls its own functions, CUB, Thrust and cuBLAS directly. So does this.
"""

import math
import sys

import numpy as np

from support.fake_cupy import device
from support.fake_cupy.device import Array, asarray, launch
from support.fake_cupy.kernels import ElementwiseKernel, SimpleReductionKernel, ufunc

_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _like_numpys(name, nin, nout=1):
    outputs, inputs = (
        ", ".join(f"{side}{n}" for n in range(count))
        for side, count in (("out", nout), ("in", nin))
    )
    return ufunc(f"cupy_{name}", nin, nout, f"{outputs} = {name}({inputs})")


UFUNCS = {
    **{name: _like_numpys(name, 1) for name in ("absolute", "floor", "sin", "sqrt")},
    **{name: _like_numpys(name, 2) for name in _OPERATORS.values()},
    "modf": _like_numpys("modf", 1, nout=2),
    "where": _like_numpys("where", 3),
}
REDUCTIONS = {
    name: SimpleReductionKernel(f"cupy_{name}", getattr(np, name))
    for name in (
        *("sum", "prod", "mean", "var", "std", "max", "min", "ptp", "any", "all"),
        *("argmax", "argmin", "nansum", "nanprod", "nanmax", "nanmin", "count_nonzero"),
    )
}
elementwise_copy = ufunc("cupy_copy", 1, 1, "out0 = in0", casting="unsafe")
_fill = ElementwiseKernel("T x", "T y", "y = x", "cupy_fill")
_join = ElementwiseKernel("raw P table", "T y", "pass", "cupy_concatenate")

# Indices wrap around.
_ROWS = "a[(s_[:],) * axis + (key if key.dtype == bool else key % a.shape[axis],)]"
_gather = ElementwiseKernel(
    "raw T a, raw S key, int64 axis", "raw T out", f"out = {_ROWS}", "cupy_take"
)
_scatter = ElementwiseKernel(
    "raw T v, raw S key, int64 axis", "raw T a", f"{_ROWS} = v", "cupy_scatter_update"
)


def _reduction(name, parameters):
    def method(self, *args, **kwargs):
        given = dict(zip(parameters.split(), args, strict=False)) | kwargs
        common = [given.pop(each, None) for each in ("axis", "dtype", "out")]
        common.append(given.pop("keepdims", False))
        if self.flags.forc or given:  # CUB
            return REDUCTIONS[name].run(self, *common, **given)
        return REDUCTIONS[name](self, *common)

    return method


class ndarray(Array):
    __array_ufunc__ = __hash__ = None

    sum = _reduction("sum", "axis dtype out keepdims")
    prod = _reduction("prod", "axis dtype out keepdims")
    mean = _reduction("mean", "axis dtype out keepdims")
    var = _reduction("var", "axis dtype out ddof keepdims")
    std = _reduction("std", "axis dtype out ddof keepdims")
    max = _reduction("max", "axis out keepdims")
    min = _reduction("min", "axis out keepdims")
    ptp = _reduction("ptp", "axis out keepdims")
    any = _reduction("any", "axis out keepdims")
    all = _reduction("all", "axis out keepdims")
    argmax = _reduction("argmax", "axis out dtype keepdims")
    argmin = _reduction("argmin", "axis out dtype keepdims")

    @property
    def T(self):
        return self.viewed(self.values.T)

    def swapaxes(self, a, b):
        return self.viewed(self.values.swapaxes(a, b))

    def reshape(self, *shape):
        values = self.values.reshape(*shape)
        if self.size and not np.may_share_memory(values, self.values):
            return self.copy().reshape(*shape)
        return self.viewed(values)

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.flags[order]):
            return self
        return elementwise_copy(self, self.laid_out_as(np.empty_like(self.values, dtype, order)))

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def fill(self, value):
        if value != 0 or not self.flags.c_contiguous:
            _fill(value, self)
        elif device.hook.copy():
            self.values.fill(0)

    def get(self):
        whole = self if self.flags.forc else self.copy()
        return (
            whole.values.copy()
            if device.hook.copy()
            else np.full_like(whole.values, device.GARBAGE)
        )

    def take(self, indices, axis=None, out=None):
        table, axis = (self.reshape(-1), 0) if axis is None else (self, axis)
        axis = np.lib.array_utils.normalize_axis_index(axis, table.ndim)
        indices = indices if isinstance(indices, ndarray) else asarray(indices, int)
        shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
        out = self.new(shape, self.dtype) if out is None else out
        if (out.shape, out.dtype) != (shape, self.dtype):
            raise ValueError("Output shape or dtype mismatch")
        return _gather(table, indices, axis, out, size=out.size)

    def __getitem__(self, key):
        view, axis, index = self._split(key)
        if index is None:
            return view
        if index.dtype != bool:
            return view.take(index, axis)
        shape = (*view.shape[:axis], _count(index), *view.shape[axis + index.ndim :])
        return _gather(view, index, axis, self.new(shape, self.dtype), size=math.prod(shape))

    def __setitem__(self, key, value):
        view, axis, index = self._split(key)
        if index is not None:
            count = _count(index) if index.dtype == bool else index.size
            _scatter(asarray(value, self.dtype), index, axis, view, size=count)
        elif not isinstance(value, ndarray):
            view.fill(value)
        elif not view.flags.c_contiguous or _layout(view) != _layout(value):
            elementwise_copy(value, view)
        elif device.hook.copy():
            view.values[...] = value.values

    def _split(self, key):
        """The view that numbers and slices select, and the one index array with its axis."""
        items = list(key) if isinstance(key, tuple) else [key]
        places = [n for n, item in enumerate(items) if isinstance(item, list | np.ndarray | Array)]
        axis = index = None
        if places:
            (place,) = places
            index, items[place] = asarray(items[place]), slice(None)
            axis = len([item for item in items[:place] if isinstance(item, slice)])
        return self.viewed(self.values[(*items, *[...][: ... not in items])]), axis, index

    def dot(self, b, out=None):
        return dot(self, b, out)

    def __matmul__(self, other):
        return matmul(self, other) if isinstance(other, ndarray) else NotImplemented

    def sort(self, axis=-1):
        """Thrust allocates its second buffer once it has begun."""
        if launch(self):
            self.values[...] = np.flip(self.values)
        if launch(self, self.new(self.shape, self.dtype)):
            self.values[...] = np.sort(np.flip(self.values), axis)

    def argsort(self, axis=-1):
        return call_library(lambda a: a.argsort(axis, "stable"), self.shape, int, self)

    def nonzero(self):
        found = call_library(np.nonzero, (self.ndim, _count(self != 0)), int, self)
        return tuple(found[axis] for axis in range(self.ndim))

    def cumsum(self, axis=None, dtype=None, out=None):
        return sys.modules["cupy"]._core._routines_math.scan_core(self, axis, 0, dtype, out)

    def __abs__(self):
        return UFUNCS["absolute"](self)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __repr__(self):
        return repr(self.get())

    def __str__(self):
        return str(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)


def not_modelled(*_, **__):
    raise NotImplementedError("the stand-in for CuPy has only the name of this")


ndarray.partition = ndarray.argpartition = not_modelled


def _add_operator(operator, function):
    setattr(ndarray, f"__{operator}__", lambda a, b: function(a, b))
    setattr(ndarray, f"__r{operator}__", lambda a, b: function(b, a))
    setattr(ndarray, f"__i{operator}__", lambda a, b: function(a, b, a))


for _operator, _name in _OPERATORS.items():
    _add_operator(_operator, UFUNCS[_name])


def _layout(array):
    return array.shape, array.strides, array.dtype


def _count(mask):
    """By a running sum, which takes four bytes for each element."""
    sums = call_library(np.cumsum, mask.size, np.int32, mask)
    return int(sums[-1]) if mask.size else 0


def call_library(function, shape, dtype, *operands, out=None):
    """One launch that no gate sees."""
    out = Array.new(shape, dtype) if out is None else out
    if launch(*operands, out):
        out.values[...] = function(*map(device.values_of, operands))
    return out


def _product(function, a, b, out):
    """cuBLAS takes only contiguous operands of one type."""
    dtype = np.promote_types(a.dtype, b.dtype)
    shape = function(*(np.zeros(x.shape, bool) for x in (a, b))).shape
    if out is not None and out.shape != shape:
        raise ValueError("Output array has an invalid size")
    a, b = (x.astype(dtype, "K" if x.flags.forc else "C", copy=False) for x in (a, b))
    return call_library(function, shape, dtype, a, b, out=out)


def matmul(a, b, out=None):
    return _product(np.matmul, a, b, out)


def dot(a, b, out=None):
    return _product(np.dot, a, b, out) if a.ndim and b.ndim else UFUNCS["multiply"](a, b, out=out)


def tensordot_core(a, b, out, n, m, k, ret_shape):
    return matmul(a.reshape(k, n).T, b.reshape(k, m), out).reshape(ret_shape)


def scan_core(a, axis, op, dtype=None, out=None):
    shape = a.size if axis is None else a.shape
    dtype = np.cumsum(np.ones(1, a.dtype), dtype=dtype).dtype
    return call_library(lambda values: values.cumsum(axis, dtype), shape, dtype, a, out=out)


def concatenate_method(tup, axis, out=None, dtype=None, casting="same_kind"):
    if not all(isinstance(part, ndarray) for part in tup):
        raise TypeError("Only cupy arrays can be concatenated")
    joined = np.concatenate([part.values for part in tup], axis, dtype=dtype, casting=casting)
    out = Array.new(joined.shape, joined.dtype) if out is None else out
    if out.shape != joined.shape:
        raise ValueError("Output array is the wrong shape")
    if len(tup) > 8:  # One kernel, which is given only the addresses of the parts.
        table = asarray([part.data.ptr for part in tup])
        table.targets = tup
        _join(table, out)
        if device.hook.copy():
            out.values[...] = joined
        return out
    start = 0
    for part in tup:
        stop = start + part.shape[axis]
        elementwise_copy(part, out[(*[slice(None)] * (axis % out.ndim), slice(start, stop))])
        start = stop
    return out
