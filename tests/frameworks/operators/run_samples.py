"""Runs samples of each of PyTorch's operators: `run_samples.py FOLDER DEVICE STATE COUNT`.

Several of these share a folder. Each claims an operator by making its file, and fills that when the
operator is done, so an empty file names an operator that took its process down.
"""

import contextlib
import faulthandler
import itertools
import pickle
import random
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

OPERATOR_TIME_LIMIT = 100
SAMPLES_WITH_VARIANTS = 3
MOST_VALUES = 4096


def describe(value, with_values):
    """A result as (what must be equal, what must be close)."""
    if not isinstance(value, torch.Tensor):
        return repr(value), None
    form = f"{value.dtype} {value.layout} {value.device} {tuple(value.shape)}"
    if value.layout == torch.strided:
        form += f" strides {value.stride()}"
    if not with_values:
        return form, None
    values = value.detach().cpu().to_dense().resolve_conj().resolve_neg().flatten()
    values = values[:: 1 + values.numel() // MOST_VALUES]
    if values.is_floating_point() or values.is_complex():
        values = values.to(torch.cdouble if values.is_complex() else torch.double)
    return form, values.numpy().copy()


def forward(op, sample):
    return op(sample.input, *sample.args, **sample.kwargs)


def in_place(op, sample):
    return op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)


def backward(op, sample, weights_for=torch.ones_like):
    def differentiable(tree):
        return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]

    results = differentiable(sample.output_process_fn_grad(forward(op, sample)))
    inputs = differentiable((sample.input, sample.args, sample.kwargs))
    return torch.autograd.grad(results, inputs, list(map(weights_for, results)), allow_unused=True)


def tangent(op, sample):
    def function(x):
        return op(x, *sample.args, **sample.kwargs)

    return torch.func.jvp(function, (sample.input,), (sample.input,))


def runs(op, device, count):
    """Each way to call the operator, with its type and its number of samples."""
    supported = op.supported_dtypes(device)
    main = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    if main is None:
        return
    few = min(count, SAMPLES_WITH_VARIANTS)
    yield forward, main, count
    if torch.int64 in supported and main != torch.int64:
        yield forward, torch.int64, few
    if op.inplace_variant:
        yield in_place, main, few
    if op.supports_autograd and main in op.supported_backward_dtypes(device):
        yield backward, main, few
    if op.supports_forward_ad:
        yield tangent, main, 1


def outcomes(op, device, most, around_each_call):
    found = {}
    for call, dtype, count in runs(op, device, most):
        samples = op.sample_inputs(device, dtype, requires_grad=call is backward)
        name = f"{call.__name__} {dtype}"
        try:
            for number, sample in enumerate(itertools.islice(samples, count)):
                found[f"{name} sample {number}"] = outcome(call, op, sample, around_each_call)
        except Exception as error:
            found[f"{name} samples"] = [describe_error(error)]
    return found


def outcome(call, op, sample, context):
    try:
        with warnings.catch_warnings(record=True) as heard, context(sample):
            warnings.simplefilter("always")
            results = tree_leaves(call(op, sample))
    except Exception as error:
        return [describe_error(error)]
    repeatable = not any("deterministic" in str(warning.message) for warning in heard)
    return [describe(result, with_values=repeatable) for result in results]


def describe_error(error):
    first_line = re.sub(r"0x\w+", "an address", str(error).partition("\n")[0])
    return f"{type(error).__name__}: {first_line}", None


# Each state gives the context that a sample is run in.


@contextlib.contextmanager
def as_is():
    yield contextlib.nullcontext


@contextlib.contextmanager
def past_the_budgets():
    from oversub._native import gpu

    torch.zeros(1, device="cuda")  # the capacity is known from the first allocation on
    ballast = torch.empty(gpu.operand_capacity() + 2**28, dtype=torch.uint8, device="cuda")
    assert gpu.exceeds_memory()
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::mul.Tensor", "BackendSelect")
    yield contextlib.nullcontext
    del ballast


@contextlib.contextmanager
def on_the_cpu(tiled):
    sys.path.append(str(Path(__file__).parents[2]))
    from support.cpu_tiler import CpuTiler
    from support.model_pager import ModelPager

    from oversub.frameworks.torch.dispatch import Interceptor, prepare_for_interception

    def switched_on(sample):
        inputs = tree_leaves((sample.input, sample.args, sample.kwargs))
        size = sum(x.numel() * x.itemsize for x in inputs if isinstance(x, torch.Tensor))
        room = max(size, 1024) if tiled else 2**32
        tiler.pager = ModelPager(room, room, granule=8, large=32)
        return tiler.switched_on()

    tiler = CpuTiler(ModelPager())
    prepare_for_interception()
    interceptor = Interceptor(tiler)
    interceptor.register()
    yield switched_on


STATES = {
    "as-is": as_is,
    "past-the-budgets": past_the_budgets,
    "intercepted": lambda: on_the_cpu(tiled=False),
    "tiled": lambda: on_the_cpu(tiled=True),
}


def main(folder, device, state, count):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # So that the states do not all compile the same kernel at once, but share PyTorch's cache.
    operators = random.Random(Path(folder).name).sample(op_db, len(op_db))
    with STATES[state]() as around_each_call:
        # This also fills new memory, and makes the kernels that cannot repeat their results say so.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_warn_always(True)
        for op in operators:
            try:
                file = Path(folder, op.full_name).open("xb")  # noqa: SIM115
            except FileExistsError:
                continue
            print("running", op.full_name, flush=True)
            faulthandler.dump_traceback_later(OPERATOR_TIME_LIMIT, exit=True)
            found = outcomes(op, device, int(count), around_each_call)
            torch.ones(1, device=device).item()  # raises if the context is dead
            with file:
                pickle.dump(found, file)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*sys.argv[1:])
