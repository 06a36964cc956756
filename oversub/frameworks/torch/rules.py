"""Which rule tiles which PyTorch operator, and the rules for element-wise work and products."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from oversub.frameworks.torch import (
    attention,
    convolutions,
    decompositions,
    fills,
    independent,
    indexing,
    long_axes,
    losses,
    reductions,
)
from oversub.frameworks.torch.allocations import size_of
from oversub.frameworks.torch.operator import Operator, named, operator_of, outs, sized
from oversub.outofcore import elementwise, products
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import Box, Shape, broadcast
from oversub.outofcore.tiler import Rule, Tiler

# Element-wise, though PyTorch does not tag them so.
_UNTAGGED_POINTWISE = {
    *("fill", "zero", "masked_fill", "floor_divide", "rsub", "complex", "polar", "hardswish"),
    *("__ilshift_", "__irshift_", "__lshift_", "__rshift_", "_prelu_kernel", "gelu", "elu"),
    *("leaky_relu", "elu_backward", "leaky_relu_backward", "hardshrink_backward", "mish_backward"),
    *("hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "softplus_backward"),
    "softshrink_backward",
}
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_FUSED_OPTIMIZERS = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}


def pointwise_names(overloads: Sequence[Any]) -> set[str]:
    """Families, since the tag is often missing from the in-place and `out` forms."""
    tagged = {op._opname.removesuffix("_") for op in overloads if torch.Tag.pointwise in op.tags}
    return tagged | _UNTAGGED_POINTWISE


def rule_for(operator: Operator, pointwise: set[str]) -> Rule | None:
    family = operator.family
    if not family:
        return None
    if rules := [table[family] for table in _TABLES if family in table]:
        return rules[0] if len(rules) == 1 else functools.partial(_first_that_applies, rules)
    if "_foreach_" in family or family in _FUSED_OPTIMIZERS:
        return _foreach
    if family in pointwise and torch.Tag.nondeterministic_seeded not in operator.overload.tags:
        return _pointwise
    return None


def rereads(operator: Operator) -> bool:
    """Whether it reads its operands many times, and so is tiled to fit the GPU alone."""
    rules = (table.get(operator.family) for table in _TABLES)
    return operator.family in _MATRIX_PRODUCTS or any(getattr(r, "rereads", False) for r in rules)


def _first_that_applies(rules: Sequence[Rule], tiler: Tiler, call: Call) -> Any:
    for rule in rules:
        if (result := rule(tiler, call)) is not NotImplemented:
            return result
    return NotImplemented


def _pointwise(tiler: Tiler, call: Call) -> Any:
    if targets := outs(call):
        inputs = call.inputs(torch.Tensor)
        shape = broadcast([tuple(tensor.shape) for tensor in inputs])
        if shape and tiler.must_tile(inputs, math.prod(shape) * targets[0].itemsize):
            _size_outs(tiler, call, shape)
    if _overlaps_illegally(tiler, call):
        return tiler.launch(call)  # for PyTorch's own error
    return elementwise.elementwise(tiler, call)


def _size_outs(tiler: Tiler, call: Call, shape: Shape) -> None:
    """Gives `out` tensors of another shape the layout that the operator would."""
    inputs = call.inputs(torch.Tensor)
    if all(out.shape == shape or any(out is x for x in inputs) for out in outs(call)):
        return
    probe = call.with_arrays(torch.Tensor, tiler.corner)
    probe.kwargs |= {name: call.kwargs[name].new_empty(0) for name in operator_of(call).outs}
    tiler.launch(probe)
    for out, sample in zip(outs(call), outs(probe), strict=True):
        if out.shape != shape:
            layout = tiler.empty(shape, sample.to("meta"), keep_order=True)
            out.resize_(shape).as_strided_(shape, layout.stride())


def _overlaps_illegally(tiler: Tiler, call: Call) -> bool:
    for out in call.outputs(torch.Tensor):
        if not tiler.is_large(out):
            continue
        if any(stride == 0 and n > 1 for stride, n in zip(out.stride(), out.shape, strict=True)):
            return operator_of(call).family not in ("fill", "zero")
        for tensor in call.inputs(torch.Tensor):
            view, target = tiler.view(tensor), tiler.view(out)
            if view and target and view != target and view.may_overlap(target):
                return _is_dense(tensor) and _is_dense(out) and view.address != target.address
    return False


def _is_dense(tensor: Array) -> bool:
    return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def _copy(tiler: Tiler, call: Call) -> Any:
    target, source = call.args[:2]
    if not isinstance(source, torch.Tensor):
        return _pointwise(tiler, call)

    def form(tensor: Array) -> tuple[Any, ...]:
        return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg(), tensor.is_contiguous()

    if form(target) == form(source) and target.is_contiguous():
        return call()  # a plain memcpy, which the hook splits by itself
    if target.device == source.device:
        return _pointwise(tiler, call)
    # Between devices, PyTorch makes a contiguous temporary on each side.
    return elementwise.elementwise(tiler, call, scratch=max(target.itemsize, source.itemsize))


def _foreach(tiler: Tiler, call: Call) -> Any:
    """Takes the tensors of a foreach operator or a fused optimizer one at a time."""
    # `pow` may start with a number.
    tensors = next(each for each in call.args if isinstance(each, list))
    fresh = 0 if call.writes else sum(map(size_of, tensors))
    if not tiler.must_tile(call.arrays(torch.Tensor), fresh):
        return tiler.launch(call)
    operator = operator_of(call)
    is_pointwise = operator.family not in _FOREACH_REDUCTIONS and "_amp_" not in operator.family

    def single(name: str, value: Any, index: int) -> Any:
        if name == "scalars" or (isinstance(value, list) and value):
            return value[index : index + 1]
        return value

    results: list[Array] = []
    for index in range(len(tensors)):
        args = tuple(single(*pair, index) for pair in zip(operator.names, call.args, strict=False))
        kwargs = {name: single(name, value, index) for name, value in call.kwargs.items()}
        one = replace(call, args=args, kwargs=kwargs)
        results += tiler.handle(one, elementwise.elementwise if is_pointwise else None) or []
    return None if call.writes else results


def _cat(tiler: Tiler, call: Call) -> Any:
    tensors, dim = call.args[0], named(call).get("dim", 0)
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]  # those go with any shape
    shape = elementwise.concatenated_shape(parts, dim)
    if shape is None or len({tensor.device for tensor in parts}) > 1:
        return tiler.launch(call)
    if not tiler.must_tile(parts, math.prod(shape) * max(part.itemsize for part in tensors)):
        return NotImplemented
    sample = torch.cat(
        [tiler.corner(tensor) for tensor in tensors[:1] + _one_of_each(tensors)], dim
    )
    if not outs(call):
        out = tiler.empty(shape, sample, keep_order=True)
    elif torch.can_cast(sample.dtype, outs(call)[0].dtype):
        out = sized(outs(call)[0], shape)
    else:
        return tiler.launch(call)
    elementwise.concatenate(tiler, parts, dim % len(shape), out)
    return out


def _one_of_each(tensors: list[Array]) -> list[Array]:
    return list({(tensor.dtype, tensor.is_contiguous()): tensor for tensor in tensors}.values())


def _product(tiler: Tiler, call: Call) -> Any:
    """mm, bmm, dot and vdot, and addmm, addmv and baddbmm with their scaled bias."""
    arguments, family = named(call), operator_of(call).family
    bias = call.args[0] if "add" in family else None
    a, b = call.args[:2] if bias is None else call.args[1:3]
    dimensions = {"addmv": (2, 1), "dot": (1, 1), "vdot": (1, 1), "bmm": (3, 3), "baddbmm": (3, 3)}
    shape = products.product_shape(a, b)
    if shape is None or (a.ndim, b.ndim) != dimensions.get(family, (2, 2)):
        return tiler.launch(call)
    arrays = call.arrays(torch.Tensor)
    # cuBLAS may need contiguous copies of the operands.
    copies = sum(x.numel() for x in (a, b) if not _is_dense(x))
    if not products.must_tile(tiler, a, b, arrays, (math.prod(shape) + copies) * a.itemsize):
        return NotImplemented
    alike = len({(tensor.dtype, tensor.device) for tensor in arrays}) == 1
    if not alike or "out_dtype" in arguments or 0 in (*shape, a.shape[-1]):
        return NotImplemented
    if a.shape[:-2] != b.shape[:-2] or (
        bias is not None and broadcast([bias.shape, shape]) != shape
    ):
        return tiler.launch(call)
    if call.writes == (0,) and call.args[0].shape != shape:
        return tiler.launch(call)

    targets = call.outputs(torch.Tensor)
    out = sized(targets[0], shape) if targets else tiler.empty(shape, a)
    alpha, beta = arguments.get("alpha", 1), arguments.get("beta", 1)
    if not (out.is_floating_point() or out.is_complex()):
        alpha, beta = int(alpha), int(beta)  # as PyTorch's kernels do
    if bias is not None:
        bias = elementwise.unaliased(tiler, bias, [out])

    def finish(block: Array, box: Box) -> Array:
        # A factor of zero makes BLAS ignore its term, NaN included.
        if alpha == 0:
            block.zero_()
        elif alpha != 1:
            block *= alpha
        if bias is not None and beta != 0:
            block.add_(tiler.cut(bias, box), alpha=beta)
        return block

    # In half precision, a product may overflow before alpha has scaled it down.
    left = a.conj() if family == "vdot" else a
    products.matmul(tiler, left, b, out, out.dtype, finish, widen=alpha != 1)
    return out


def _addr(tiler: Tiler, call: Call) -> Any:
    """PyTorch knows `addr_` from `addr(out=)` by its arguments' addresses, which Python loses."""
    x, column, row = call.args[:3]
    if call.writes == (0,) and x.shape != (column.numel(), row.numel()):
        return call.function.without_interception(*call.args, **call.kwargs)  # type: ignore[attr-defined]
    return NotImplemented


def _equal(tiler: Tiler, call: Call) -> Any:
    a, b = call.args
    if a.shape != b.shape or a.device != b.device:
        return tiler.launch(call)
    return bool((a == b).all()) if tiler.must_tile([a, b], a.numel()) else NotImplemented


_RULES: dict[str, Rule] = {
    "addr": _addr,
    "copy": _copy,
    "cat": _cat,
    "equal": _equal,
    **dict.fromkeys((*_MATRIX_PRODUCTS, "dot", "vdot", "addmv"), _product),
}
# Where an operator has several rules, they are tried in this order.
_TABLES: Sequence[Mapping[str, Rule]] = (
    *(_RULES, fills.RULES, indexing.RULES, reductions.RULES, long_axes.RULES),
    *(independent.RULES, attention.RULES, convolutions.RULES, losses.RULES),
    *(indexing.LAST_RESORTS, decompositions.RULES),
)
