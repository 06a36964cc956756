"""Python kernels in PyTorch's dispatcher, between autograd and the CUDA kernels."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

# By name, so that a release which lacks one is found out at start.
from torch._C import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    _AutoDispatchBelowADInplaceOrView,
    _DisableAutocast,
    _dispatch_get_registrations_for_dispatch_key,
    _dispatch_has_kernel_for_dispatch_key,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _EnableTorchFunction,
    _ForceDispatchKeyGuard,
    _is_torch_function_all_disabled,
    _is_torch_function_enabled,
)

from oversub._native import interception
from oversub.frameworks.torch.operator import Operator
from oversub.frameworks.torch.rules import pointwise_names, rereads, rule_for
from oversub.frameworks.torch.tiler import TorchTiler
from oversub.outofcore.call import Call
from oversub.outofcore.tiler import Rule

# Every thread's calls pass this key last, and only factories have kernels for it.
_KEY = torch._C.DispatchKey.BackendSelect
# Composites: the first launches by itself, and the others have rules.
_ALSO = ["aten::copy_", "aten::addr_", "aten::convolution", "aten::convolution_backward"]
# They take tensors and launch nothing.
_IDLE = {"record_stream", "is_set_to", "is_pinned", "_fused_sdp_choice", "set_", "resize_"}
_UNCHANGED = contextlib.nullcontext()


def prepare_for_interception() -> None:
    if not interception.pass_all_tensors_to_python():
        raise ImportError("this build cannot pass all of an operator's arguments to Python")


class Interceptor:
    def __init__(self, tiler: TorchTiler, before_call: Callable[[], None] = lambda: None) -> None:
        self._tiler = tiler
        self._before_call = before_call
        self._backend = getattr(torch._C.DispatchKey, tiler.device_type.upper())
        self._libraries: dict[str, Any] = {}
        self._thread = threading.local()
        self._registering = threading.RLock()

    def register(self, everything: bool = True) -> None:
        """Or else only the operators that must fit on the GPU.

        Safe while other threads dispatch: an entry is complete before it is marked as in use.
        """
        with self._registering:
            if not self._libraries:
                carrier = self._libraries["prims"] = torch.library.Library("prims", "FRAGMENT")
                carrier.define("oversub_with_numbers() -> ()")
                carrier.impl("oversub_with_numbers", self._run_carried, "CompositeExplicitAutograd")

            names = _dispatch_get_registrations_for_dispatch_key(self._backend.name) + _ALSO
            overloads = [op for op in map(_overload, dict.fromkeys(names)) if op and _launches(op)]
            pointwise = pointwise_names(overloads)
            for operator in map(Operator, overloads):
                if everything or rereads(operator):
                    self._add(operator, rule_for(operator, pointwise))

    def resume_in_child(self) -> None:
        self._registering = threading.RLock()
        interception.drop_holds_of_other_threads()

    def _add(self, operator: Operator, rule: Rule | None) -> None:
        op = operator.overload
        if op.namespace not in self._libraries:
            self._libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
        library, kernel = self._libraries[op.namespace], self._kernel(operator, rule)
        register = functools.partial(library.impl, op, kernel, _KEY.name, with_keyset=True)
        interception.add_kernel(register, int(_KEY), rereads(operator))

    def unregister(self) -> None:
        """Not safe while other threads dispatch."""
        while self._libraries:
            self._libraries.popitem()[1]._destroy()

    def _kernel(self, operator: Operator, rule: Rule | None) -> Callable[..., Any]:
        tiler, backend, before_call = self._tiler, self._backend, self._before_call

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            keyset = keyset.remove(_KEY)
            function = _Redispatch(operator, keyset, self._with_numbers)
            with DisableTorchFunction():
                if keyset.highestPriorityTypeId() != backend:
                    return function(*args, **kwargs)
                if not interception.is_needed() and not tiler.may_exceed_device(args):
                    return function(*args, **kwargs)
                before_call()
                call = Call(operator.name, function, args, kwargs, operator.writes)
                # For the rule's own operations. The operator's kernel does not run under these.
                with _AutoDispatchBelowADInplaceOrView(), _DisableAutocast():
                    return interception.call_held(tiler.handle, call, rule)

        hide_from_dynamo(kernel)
        return kernel

    def _with_numbers(self, function: Callable[[], Any]) -> Any:
        """Calls `function` where numbers are accepted for tensors.

        A Python kernel is given the 2 of `x % 2` as a number, and has to pass it on as the kind of
        tensor that takes no part in type promotion. PyTorch makes those only during calls to a few
        operators, among them all in the `prims` namespace.
        """
        slot = self._thread.slot = [function]
        torch.ops.prims.oversub_with_numbers.default()
        return slot.pop()

    def _run_carried(self) -> None:
        slot = self._thread.slot
        slot.append(slot.pop()())


class _Redispatch:
    """Goes on to the operator's own kernel, in the state that its caller left the thread in.

    That kernel may call other operators, which autograd, autocast and modes must see as usual.
    """

    __slots__ = ("_keyset", "_modes", "_subclasses", "_thread_keys", "_with_numbers", "operator")

    def __init__(self, operator: Operator, keyset: Any, with_numbers: Callable[..., Any]) -> None:
        self.operator = operator
        self._keyset = keyset
        self._with_numbers = with_numbers
        self._thread_keys = (
            _dispatch_tls_local_include_set(),
            _dispatch_tls_local_exclude_set(),
        )
        self._modes = not _is_torch_function_all_disabled()
        self._subclasses = _is_torch_function_enabled()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.operator.has_numbers_for_tensors(args, kwargs):
            return self._with_numbers(lambda: self._run(args, kwargs))
        return self._run(args, kwargs)

    def without_interception(self, *args: Any, **kwargs: Any) -> Any:
        """Only for a call that is going to fail, since factories need the key as well."""
        included, excluded = self._thread_keys
        self._thread_keys = included, excluded.add(_KEY)
        return self(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with (
            _ForceDispatchKeyGuard(*self._thread_keys),
            _EnableTorchFunction() if self._modes else _UNCHANGED,
            DisableTorchFunctionSubclass() if not self._subclasses else _UNCHANGED,
        ):
            return self.operator.overload.redispatch(self._keyset, *args, **kwargs)


def _overload(qualified_name: str) -> Any:
    namespace, _, name = qualified_name.partition("::")
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops, namespace), packet, None)
    return getattr(found, overload or "default", None)


def _launches(op: Any) -> bool:
    """Whether the operator works on tensors' data, with arguments that survive a trip to Python."""
    schema = op._schema
    return not (
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or schema.name.partition("::")[2] in _IDLE
        or "__torch__" in str(schema)
        or _dispatch_has_kernel_for_dispatch_key(op.name(), _KEY)
    )


def hide_from_dynamo(function: Callable[..., Any], callees_too: bool = True) -> None:
    """Otherwise torch.compile traces it, when a compiled function falls back to eager."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
