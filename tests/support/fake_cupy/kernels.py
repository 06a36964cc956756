"""CuPy's kinds of kernel. Their code is Python, run by NumPy on all elements at once."""

import functools
import types

import numpy as np

from support.fake_cupy import device

_BUILTINS = vars(np) | {"float": np.float32, "double": np.float64}
_compiled = functools.cache(lambda code: compile(code, "<kernel>", "exec"))


def _evaluate(code, variables, shape):
    if "i" in _compiled(code).co_names:
        variables = variables | {"i": np.arange(np.prod(shape, dtype=int)).reshape(shape)}
    with np.errstate(all="ignore"):
        exec(_compiled(code), {"__builtins__": _BUILTINS}, variables)
    return variables


def _operand(value):
    if isinstance(value, np.ndarray | list):
        raise TypeError(f"Unsupported type {type(value)}")
    return value if value is None or np.isscalar(value) else device.asarray(value)


def _shape_of(operands, outputs):
    shape = np.broadcast_shapes(*(getattr(each, "shape", ()) for each in (*operands, *outputs)))
    if any(out.shape != shape for out in outputs):
        raise ValueError("Out shape is mismatched")
    return shape


def _sample(operand):
    """Has the operand's effect on the type of a result."""
    return np.ones(1, operand.dtype) if isinstance(operand, device.Array) else operand


class ufunc:
    _out_ops = None
    _loop_prep = _preamble = ""

    def __init__(self, name, nin, nout, routine, casting="same_kind"):
        self.name, self.nin, self.nout, self.nargs = name, nin, nout, nin + nout
        self._ops = types.SimpleNamespace(ops=[types.SimpleNamespace(routine=routine)])
        self._casting = casting

    def __call__(self, *args, out=None, _where=None, dtype=None):
        inputs, where = list(map(_operand, args[: self.nin])), _operand(_where)
        outputs = args[self.nin :] or (out if isinstance(out, tuple) else (out,) * self.nout)
        given = [each for each in outputs if each is not None]
        inputs = [each.copy() if _overlaps(each, given) else each for each in inputs]
        shape = _shape_of([*inputs, where], given)
        kinds = [each.dtype for each in self._results(map(_sample, inputs), (1,), dtype)]
        outputs = [
            device.Array.new(shape, kind) if each is None else each
            for each, kind in zip(outputs, kinds, strict=True)
        ]
        for each, kind in zip(outputs, kinds, strict=True):
            if not np.can_cast(kind, each.dtype, self._casting):
                raise TypeError(f"Cannot cast output operand from {kind} to {each.dtype}")
        if 0 not in shape and device.launch(*inputs, where, *outputs):
            results = self._results(map(device.values_of, inputs), shape, dtype)
            mask = True if where is None else where.values
            for each, result in zip(outputs, results, strict=True):
                np.copyto(each.values, result, "unsafe", mask)
        return outputs[0] if self.nout == 1 else tuple(outputs)

    def _results(self, inputs, shape, dtype):
        inputs = inputs if dtype is None else [np.asarray(each, dtype) for each in inputs]
        variables = {f"in{n}": each for n, each in enumerate(inputs)}
        variables = _evaluate(self._ops.ops[0].routine, variables, shape)
        return [np.asarray(variables[f"out{n}"], dtype) for n in range(self.nout)]


def _overlaps(operand, outputs):
    return isinstance(operand, device.Array) and any(
        operand is not out and np.may_share_memory(operand.values, out.values) for out in outputs
    )


class _UserKernel:
    def __init__(self, in_params, out_params, name):
        self.name = name
        self.in_params, self.out_params = map(self._parse, (in_params, out_params))
        self.nin, self.nout = len(self.in_params), len(self.out_params)
        self.nargs = self.nin + self.nout

    @staticmethod
    def _parse(text):
        return tuple(
            types.SimpleNamespace(raw=words[0] == "raw", ctype=words[-2], name=words[-1])
            for words in map(str.split, filter(None, text.split(",")))
        )

    def _bind(self, args):
        """The arguments by name with numbers converted, and the type of each parameter."""
        params = self.in_params + self.out_params
        given = {p.name: _operand(arg) for p, arg in zip(params, args, strict=False)}
        generic = {
            p.ctype: given[p.name].dtype
            for p in params
            if len(p.ctype) == 1 and isinstance(given.get(p.name), device.Array)
        }
        kinds = {p.name: np.dtype(generic.get(p.ctype, p.ctype)) for p in params}
        return {n: kinds[n].type(v) if np.isscalar(v) else v for n, v in given.items()}, kinds


class ElementwiseKernel(_UserKernel):
    """A `raw` array keeps its shape, and is changed in place."""

    def __init__(self, in_params, out_params, operation, name="kernel", preamble="", **kwargs):
        super().__init__(in_params, out_params, name)
        self.no_return = kwargs.pop("no_return", False)
        self.operation, self.preamble, self.kwargs = operation, preamble, kwargs

    def __call__(self, *args, size=None, stream=None):
        bound, kinds = self._bind(args)
        inputs, outputs = (
            [bound[p.name] for p in params if not p.raw and p.name in bound]
            for params in (self.in_params, self.out_params)
        )
        shape = _shape_of(inputs, outputs) if size is None else (size,)
        for p in self.out_params:
            if p.name not in bound:
                bound[p.name] = device.Array.new(shape, kinds[p.name])
        if 0 not in shape and device.launch(*bound.values()):
            variables = {name: device.values_of(each) for name, each in bound.items()}
            variables = _evaluate(self.operation, variables, shape)
            for p in self.out_params:
                np.copyto(bound[p.name].values, variables[p.name], "unsafe")
        results = tuple(bound[p.name] for p in self.out_params)
        return None if self.no_return else results[0] if self.nout == 1 else results


class ReductionKernel(_UserKernel):
    """Only sums of a `map_expr` are modelled."""

    def __init__(self, in_params, out_params, map_expr, reduce_expr, post_map_expr, identity, name):
        super().__init__(in_params, out_params, name)
        assert (reduce_expr, identity) == ("a + b", "0")
        self._code = f"a = sum({map_expr}, axis); {post_map_expr}"

    def __call__(self, *args, out=None, axis=None):
        bound, kinds = self._bind(args[: self.nin])
        (result,) = self.out_params
        if out is None:
            shape = _reduced_shape(_shape_of(bound.values(), []), axis, keepdims=False)
            out = device.Array.new(shape, kinds[result.name])
        if device.launch(*bound.values(), out):
            variables = {name: device.values_of(each) for name, each in bound.items()}
            out.values[...] = _evaluate(self._code, variables | {"axis": axis}, ())[result.name]
        return out


class SimpleReductionKernel:
    def __init__(self, name, function):
        self.name, self._function = name, function

    def __call__(self, a, axis=None, dtype=None, out=None, keepdims=False):
        return self.run(a, axis, dtype, out, keepdims)

    def run(self, a, axis, dtype, out, keepdims, **options):
        options |= {} if dtype is None else {"dtype": dtype}
        shape = _reduced_shape(a.shape, axis, keepdims)
        if out is None:
            out = device.Array.new(
                shape, np.asarray(self._function(np.ones(2, a.dtype), **options)).dtype
            )
        elif out.shape != shape:
            raise ValueError("Out shape is mismatched")
        if device.launch(a, out):
            out.values[...] = self._function(a.values, axis=axis, keepdims=keepdims, **options)
        return out


def _reduced_shape(shape, axis, keepdims):
    everything = range(len(shape))
    axes = np.lib.array_utils.normalize_axis_tuple(everything if axis is None else axis, len(shape))
    return tuple(1 if a in axes else shape[a] for a in everything if keepdims or a not in axes)


class Function:
    """What a RawKernel calls. `work` takes the values of the arguments."""

    def __init__(self, work):
        self._work = work

    def __call__(self, grid, block, args):
        if device.launch(*args):
            self._work(*map(device.values_of, args))


class FusedKernel:
    def __init__(self, work):
        self._work = work

    def execute(self, args, shapes):
        if device.launch(*args):
            self._work(*map(device.values_of, args))
