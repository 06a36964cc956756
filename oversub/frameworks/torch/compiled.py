"""Runs a graph of torch.compile eagerly, for a call whose data exceeds GPU memory and RAM.

Generated kernels cannot be tiled, and the graph's own operations can. If the estimate misses such
a call, it raises PyTorch's out-of-memory error.
"""

from __future__ import annotations

import collections
import functools
import math
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from oversub._native import interception
from oversub.frameworks.import_hooks import after_import
from oversub.frameworks.releases import unless_unsupported
from oversub.frameworks.torch.tiler import TorchTiler

# Libraries run these, on tensors that are in memory. Other results may be fused away, and a graph
# must not be run eagerly for the sake of a tensor that its compiled form never makes.
_UNFUSED = re.compile(r"linear|matmul|mm$|einsum|conv(_transpose)?\dd|attention|sort|topk|fft")
# The margin for budgets that shrink after a graph of fixed sizes was found to be small.
_SMALL_SHARE = 8
_OUTPUT_CODE = "torch._inductor.output_code"


def install(tiler: TorchTiler) -> None:
    backend = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    @functools.wraps(compile_graph)
    def with_fallback(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        return compile_with_fallback(
            tiler, graph, lambda: compile_graph(self, graph, *args, **kwargs)
        )

    backend.__call__ = with_fallback
    after_import(_OUTPUT_CODE, _guard_generated_code)


def _guard_generated_code() -> None:
    """Here rather than around the backend's result, to reach backward graphs on their threads."""
    with unless_unsupported(torch, "A compiled kernel that is too large ends all GPU work"):
        generated = sys.modules[_OUTPUT_CODE].CompiledFxGraph
        run = generated.__call__

        @functools.wraps(run)
        def run_guarded(*args: Any, **kwargs: Any) -> Any:
            return interception.call_guarded(run, *args, **kwargs)

        generated.__call__ = run_guarded


def compile_with_fallback(
    tiler: TorchTiler, graph: Any, compile_graph: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    need = _Need(graph, tiler.device_type)  # first, since the compiler rewrites the graph
    # Eagerly it would make the whole matrix of scores.
    must_fuse = any(_name(node) == "flex_attention" for node in graph.graph.nodes)
    compiled, capacity = compile_graph(), tiler.pager.capacity
    if must_fuse or (need.is_fixed and need(()) * _SMALL_SHARE <= capacity()):
        return compiled

    eager = functools.cache(lambda: _runnable(graph))

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        # The capacity is 0 until memory is first allocated.
        if 0 < capacity() < need(args):
            return interception.call_held(eager(), *args)
        return compiled(*args)

    # With this attribute of `compiled`, older releases would call that in place of `run`.
    vars(run).pop("_torchdynamo_orig_callable", None)
    return run


def _runnable(graph: Any) -> Any:
    """Dynamo's checkpoints leave it to the compiler to draw the same random numbers twice."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.op == "call_function" and _name(node) == "tag_activation_checkpoint":
                    node.target = _checkpoint
                    module.recompile()
    return graph


def _checkpoint(body: Callable[..., Any], *args: Any, **options: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    return checkpoint(body, *args, use_reentrant=False)


class _Need:
    """Bytes that a call holds at once, at the least, with its backward pass.

    Those are its inputs and results, and the two largest of the other tensors that are in memory.
    """

    def __init__(self, graph: Any, device_type: str) -> None:
        self._device_type = device_type
        nodes = list(graph.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        # Each size that may vary is also an input of the graph.
        self._symbols = {
            str(value.node.expr): position
            for position, node in enumerate(inputs)
            if isinstance(value := node.meta.get("example_value"), torch.SymInt)
        }
        self.is_fixed = not self._symbols
        self._seen: set[int] = set()
        self._for_lengths = functools.lru_cache(1024)(self._evaluate)
        outputs = nodes[-1].all_input_nodes
        # Parameters require gradients under no_grad too, where they get none.
        self._has_backward = any(getattr(x, "requires_grad", False) for x in _examples(outputs))
        self._held = self._sizes([*inputs, *outputs])
        unfused = [n for n in nodes if n.op.startswith("call") and _UNFUSED.search(_name(n))]
        self._passing = self._sizes(x for n in unfused for x in (n, *n.all_input_nodes))

    def __call__(self, args: tuple[Any, ...]) -> int:
        lengths = [args[at] for at in self._symbols.values()]
        # The ragged length of a nested tensor is not a number.
        return self._for_lengths(*[n if isinstance(n, int) else None for n in lengths])

    def _evaluate(self, *lengths: int | None) -> int:
        names = {"math": math, "torch": torch} | dict(zip(self._symbols, lengths, strict=True))

        def value(size: Any) -> int:
            try:
                return int(eval(size, names))
            except Exception:  # An estimate must not stop a call that may well fit.
                return 0

        held = sum(value(size) * count for size, count in self._held)
        passing = [value(size) for size, count in self._passing for _ in range(min(count, 2))]
        return held + sum(sorted(passing)[-2:])

    def _sizes(self, nodes: Iterable[Any]) -> list[tuple[Any, int]]:
        """Compiled expressions for the sizes of tensors not yet seen, and how many have each."""
        sizes: collections.Counter[str] = collections.Counter()
        for tensor in _examples(nodes):
            if type(tensor).__name__ != "FakeTensor" or tensor.device.type != self._device_type:
                continue
            if tensor.layout != torch.strided or not torch._C._has_storage(tensor):
                continue
            storage = tensor.untyped_storage()
            if storage._cdata not in self._seen:
                self._seen.add(storage._cdata)
                has_gradient = self._has_backward and tensor.requires_grad
                sizes[self._expression(storage.nbytes())] += 1 + has_gradient
        return [(compile(size, "<size>", "eval"), count) for size, count in sizes.items()]

    def _expression(self, size: Any) -> str:
        if isinstance(size, int):
            return str(size)
        from torch.utils._sympy.printers import PythonPrinter  # slow, but the compiler has it

        if not {str(symbol) for symbol in size.node.expr.free_symbols} <= self._symbols.keys():
            return "0"  # It depends on the data.
        try:
            return str(PythonPrinter().doprint(size.node.expr))
        except Exception:  # It cannot print every function.
            return "0"


def _examples(nodes: Iterable[Any]) -> list[Any]:
    return list(tree_leaves([node.meta.get("example_value") for node in nodes]))


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target))
