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

_UNARY = ("absolute", "conjugate", "exp", "floor", "isfinite", "sin", "sqrt")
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
    **{name: _like_numpys(name, 1) for name in _UNARY},
    **{name: _like_numpys(name, 2) for name in (*_OPERATORS.values(), "minimum", "maximum")},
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
_PLACE = "(i // (cdim * rdim) * adim + indices % adim) * rdim + i % rdim"
_take = ElementwiseKernel(
    "raw T a, S indices, int64 ldim, int64 cdim, int64 rdim, int64 adim",
    "T out",
    f"out = a.flat[{_PLACE}]",
    "cupy_take",
)
_SCATTERS = {
    op: ElementwiseKernel(
        "T v, S indices, int64 cdim, int64 rdim, int64 adim", "raw T a", code, f"cupy_scatter_{op}"
    )
    for op, code in {
        "update": f"a.flat[{_PLACE}] = v",
        "add": f"add.at(a, unravel_index({_PLACE}, a.shape), v)",
    }.items()
}
_PUTS = {
    mode: ElementwiseKernel(
        "S ind, raw T vals, int64 n_vals, int64 n",
        "raw U data, raw bool err" if mode == "raise" else "raw U data",
        f"ok = (-n <= ind) & (ind < n) | {mode != 'raise'}; err = ~ok.all(); "
        f"put(data, ind[ok], vals.flat[i[ok] % n_vals], {mode!r})",
        f"cupy_put_{mode}",
    )
    for mode in ("raise", "wrap", "clip")
}
_MASKED = "a[(s_[:],) * axis + (mask,)]"
_select = ElementwiseKernel(
    "raw T a, raw bool mask, int64 axis", "raw T out", f"out = {_MASKED}", "cupy_getitem_mask"
)
_assign = ElementwiseKernel(
    "raw T v, raw bool mask, int64 axis", "raw T a", f"{_MASKED} = v", "cupy_scatter_update_mask"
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

    @property
    def real(self):
        return self.viewed(self.values.real)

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
        start = 0 if axis is None else np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        indices = indices if isinstance(indices, ndarray) else asarray(indices, int)
        return self._take(indices, start, self.ndim if axis is None else start + 1, out)

    def compress(self, condition, axis=None, out=None):
        return self.take(argwhere(asarray(condition))[:, 0], axis, out)

    def put(self, indices, values, mode="wrap"):
        values = values if isinstance(values, ndarray) else asarray(values, self.dtype)
        failed = [asarray(False)] if mode == "raise" else []
        _PUTS[mode](asarray(indices).reshape(-1), values, values.size, self.size, self, *failed)
        if any(failed):
            raise IndexError("invalid entry in indices array")

    def __getitem__(self, key):
        view, start, stop, index = self._split(key)
        if index is None:
            return view
        if index.dtype != bool:
            return view._take(index, start, stop)
        shape = (*view.shape[:start], _count(index), *view.shape[stop:])
        return _select(view, index, start, self.new(shape, self.dtype), size=math.prod(shape))

    def __setitem__(self, key, value):
        _scatter_op(self, key, value, "update")

    def _scatter_op(self, key, value, op):
        _scatter_op(self, key, value, op)

    def _take(self, indices, start, stop, out=None):
        indices, shape, sizes = self._around(indices, start, stop)
        out = self.new(shape, self.dtype) if out is None else out
        if (out.shape, out.dtype) != (shape, self.dtype):
            raise ValueError("Output shape or dtype mismatch")
        return _take(self._reduced_view(), indices, *sizes, out)

    def _around(self, indices, start, stop):
        """The indices with an axis for each of the result's, its shape, and the kernels' sizes."""
        lead, trail = self.shape[:start], self.shape[stop:]
        sizes = map(math.prod, (lead, indices.shape, trail, self.shape[start:stop]))
        spread = indices[(*[None] * len(lead), ..., *[None] * len(trail))]
        return spread, (*lead, *indices.shape, *trail), list(sizes)

    def _reduced_view(self):
        return self.reshape(-1) if self.flags.c_contiguous else self

    def _split(self, key):
        """The view that numbers and slices select, and the axes of it that one array indexes.

        That array is a mask, or stands for index arrays that were next to each other.
        """
        items = list(key) if isinstance(key, tuple) else [key]
        places = [n for n, item in enumerate(items) if isinstance(item, list | np.ndarray | Array)]
        if not places:
            return self.viewed(self.values[(*items, *[...][: ... not in items])]), 0, 0, None
        given = [asarray(items[n]) for n in places]
        width = sum(each.ndim if each.dtype == bool else 1 for each in given)
        before, after = items[: places[0]], items[places[0] + len(places) :]
        view = self[(*before, *[slice(None)] * width, *after)]
        start = sum(isinstance(item, slice) for item in before)
        start = view.ndim - width - len(after) if ... in before else start
        lengths = view.shape[start : start + width]
        if len(given) == 1:
            if given[0].dtype == bool and given[0].shape != lengths:
                raise IndexError("boolean index did not match indexed array")
            return view, start, start + width, given[0]
        flat = 0
        indices = [i for each in given for i in (_nonzero(each) if each.dtype == bool else [each])]
        for index, length in zip(indices, lengths, strict=True):
            flat = flat * length + index % length
        return view, start, start + width, flat

    def dot(self, b, out=None):
        return dot(self, b, out)

    def __matmul__(self, other):
        return matmul(self, other) if isinstance(other, ndarray) else NotImplemented

    def sort(self, axis=-1, kind=None):
        """Thrust allocates its second buffer once it has begun."""
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        np.zeros((1,) * self.ndim).sort(axis, kind)
        if launch(self):
            self.values[...] = np.flip(self.values)
        if launch(self, self.new(self.shape, self.dtype)):
            self.values[...] = np.sort(np.flip(self.values), axis)

    def argsort(self, axis=-1, kind=None):
        np.zeros((1,) * self.ndim).argsort(axis, kind)
        shape = self.size if axis is None else self.shape
        return call_library(lambda a: a.argsort(axis, "stable"), shape, int, self.copy())

    def partition(self, kth, axis=-1):
        np.zeros(self.shape[axis]).partition(kth)
        self.sort(axis)

    def argpartition(self, kth, axis=-1):
        np.zeros(self.size if axis is None else self.shape[axis]).partition(kth)
        return self.argsort(axis)

    def nonzero(self):
        return _nonzero(self)

    def cumsum(self, axis=None, dtype=None, out=None):
        return sys.modules["cupy"]._core._routines_math.scan_core(self, axis, 0, dtype, out)

    def cumprod(self, axis=None, dtype=None, out=None):
        return sys.modules["cupy"]._core._routines_math.scan_core(self, axis, 1, dtype, out)

    def conj(self):
        return UFUNCS["conjugate"](self)

    def tolist(self):
        return self.get().tolist()

    def __float__(self):
        return float(self.get())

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


def _scatter_op(a, key, value, op):
    view, start, stop, index = a._split(key)
    if index is None:
        if not isinstance(value, ndarray):
            view.fill(value)
        elif not view.flags.c_contiguous or _layout(view) != _layout(value):
            elementwise_copy(value, view)
        elif device.hook.copy():
            view.values[...] = value.values
    elif index.dtype == bool:
        shape = (*view.shape[:start], _count(index), *view.shape[stop:])
        values = broadcast_to(asarray(value, a.dtype), shape)
        _assign(values, index, start, view, size=values.size)
    else:
        index, shape, (_, *sizes) = view._around(index, start, stop)
        spread = (broadcast_to(each, shape) for each in (asarray(value, a.dtype), index))
        _SCATTERS[op](*spread, *sizes, view._reduced_view())


def broadcast_to(a, shape):
    return a.viewed(np.broadcast_to(a.values, shape))


def argwhere(a):
    return call_library(np.argwhere, (_count(a != 0), a.ndim), int, a)


def _nonzero(a):
    rows = argwhere(a)
    return tuple(rows[:, axis] for axis in range(a.ndim))


UFUNCS["add"].at = lambda a, key, value: a._scatter_op(key, value, "add")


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
    """In place, in a converted copy."""
    function = (np.cumsum, np.cumprod)[op]
    dtype = function(np.ones((1,) * a.ndim, a.dtype), axis, dtype).dtype
    result = a.astype(dtype, "C") if out is None else elementwise_copy(a, out)
    result = result.reshape(-1) if axis is None else result
    call_library(
        lambda values: function(values, axis, values.dtype), None, None, result, out=result
    )
    return result if out is None else out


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
