"""Runs an operator as PyTorch's own decomposition of it, into operators that can be tiled."""

from __future__ import annotations

from typing import Any

from torch._decomp import decomposition_table

from oversub.frameworks.torch.allocations import copies, is_too_large
from oversub.frameworks.torch.operator import checked_outs, operator_of
from oversub.outofcore.call import Call
from oversub.outofcore.tiler import Rule, Tiler

_ALLOCATED = copies(2)
# Unlike their decompositions, these take only an `out` of their input's type.
_STRICT = ("take", "renorm")


def _decompose(tiler: Tiler, call: Call) -> Any:
    decomposition = decomposition_table.get(operator_of(call).overload)
    if decomposition is None or not is_too_large(tiler, call, _ALLOCATED):
        return NotImplemented
    if operator_of(call).family in _STRICT:
        checked_outs(call, call.args[:1])
    return decomposition(*call.args, **call.kwargs)


# These get here only if one row, channel or group is too large by itself.
_OF_LONG_ROWS = (
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm_backward"),
    *("native_batch_norm", "native_batch_norm_backward", "native_group_norm"),
    *("native_group_norm_backward", "glu", "glu_backward", "roll"),
)
# cuDNN's two become native_batch_norm, since what they reserve for each other cannot be cut.
_OTHERS = ("cudnn_batch_norm", "cudnn_batch_norm_backward", "norm", "renorm", "trace", "take")

RULES: dict[str, Rule] = dict.fromkeys((*_OF_LONG_ROWS, *_OTHERS), _decompose)
