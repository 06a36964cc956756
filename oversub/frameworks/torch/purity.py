"""Which of PyTorch's functions can be called again, after an allocation has failed half-way."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch

# By name, so that a release which lacks one is found out at start.
from torch._C import _dispatch_has_kernel, _get_operation_overload, _jit_get_schemas_for_operator

ATTENTION = "scaled_dot_product_attention"


class Pure(IntEnum):
    """As in native/entry/python/torch_entry_points.cpp."""

    NEVER = 0
    WITHOUT_OUT = 1  # which may be one of the inputs
    WITHOUT_DROPOUT = 2


def purity_of(function: Any) -> Pure:
    name = function.__name__
    if name == ATTENTION:
        return Pure.WITHOUT_DROPOUT
    schemas = _jit_get_schemas_for_operator(f"aten::{name}")
    return Pure.NEVER if _is_in_place(name) or any(map(_has_effects, schemas)) else Pure.WITHOUT_OUT


def _is_in_place(name: str) -> bool:
    return name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")


def _has_effects(schema: Any) -> bool:
    """Whether it writes to an input or draws random numbers."""
    if not _dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".removesuffix(".")):
        return False  # It is TorchScript's, such as the `sort` of a list.
    for argument in schema.arguments:
        is_written = argument.alias_info and argument.alias_info.is_write and not argument.is_out
        # The normalisations update these, and their schemas do not say so.
        if is_written or argument.name.startswith("running_"):
            return True
    tags = _get_operation_overload(schema.name, schema.overload_name)[2]
    return torch.Tag.nondeterministic_seeded in tags
