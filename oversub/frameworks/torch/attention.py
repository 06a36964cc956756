"""Signatures of fused attention, which is independent along batch and head."""

from __future__ import annotations

from oversub.frameworks.torch.allocations import copies, size_of
from oversub.frameworks.torch.operator import Arguments, named
from oversub.frameworks.torch.signatures import Independent, Signature
from oversub.outofcore.call import Call
from oversub.outofcore.dimensions import Axis, scaled
from oversub.outofcore.tiler import Rule


def _attention(text: str) -> Rule:
    """In `text`, h is the key's head, and H the group of the query's heads that share it."""

    def signature(arguments: Arguments) -> Signature | None:
        query, key = arguments["query"], arguments["key"]
        # Which scores are dropped depends on the numbers of their batch and head.
        if arguments["dropout_p"] or arguments.get("return_debug_mask"):
            return None
        if not query.ndim == key.ndim == 4 or not key.shape[1]:
            return None
        group = Axis("h", scaled(query.shape[1] // key.shape[1]))
        return Signature(text, spans={"H": group}, lengths={"h": key.shape[1]})

    return Independent(signature, _allocated_by_attention, rereads=True)


def _allocated_by_attention(call: Call) -> int:
    """A mask is left out unless it has a gradient: it is broadcast, and is read where it lies."""
    arguments = named(call)
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    if "out" not in arguments:
        return 2 * size_of(query)
    # The query's gradient is summed in float32, and the key's is made for every head of a group.
    group = query.shape[1] // max(key.shape[1], 1) if query.ndim == key.ndim == 4 else 1
    allocated = 5 * size_of(query) + (1 + group) * (size_of(key) + size_of(value))
    if "grad_input_mask" in arguments and arguments["grad_input_mask"][3]:
        allocated += size_of(arguments["attn_bias"])
    return int(allocated)


def _mask_of_layer(arguments: Arguments) -> str:
    """One of type 0 is the same for every sequence."""
    return "n" if arguments["mask_type"] in (1, 2) else ""


def _allocated_by_layer(call: Call) -> int:
    """These make the whole matrix of scores."""
    arguments, x = named(call), call.args[0]
    if x.ndim != 3:
        return 0
    heads = arguments.get("num_head", arguments.get("num_heads"))
    hidden = arguments["ffn_bias_1"].numel() if "ffn_bias_1" in arguments else 0
    keys = arguments.get("key", x).shape[-2]
    per_token = 2 * (heads * keys + hidden) + 6 * x.shape[2]
    return int(copies(1)(call) + x.shape[0] * x.shape[1] * per_token * x.itemsize)


FUSED = {
    "flash_attention": "bH, bh, bh -> bH, bH, , , , , , , ",
    "flash_attention_backward": "bH, bH, bh, bh, bH, bH, , , , -> bH, bh, bh",
    "efficient_attention": "bH, bh, bh, ?bH.. -> bH, bH, , ",
    "efficient_attention_backward": "bH, bH, bh, bh, bH, bH, bH, , -> bH, bh, bh, bH",
    "cudnn_attention": "bH, bh, bh, ?bH.. -> bH, bH, , , , , , , ",
    "cudnn_attention_backward": "bH, bH, bh, bh, bH, bH, , , ?bH.., , -> bH, bh, bh",
    "flash_attention_for_cpu": "bH, bh, bh, ?bH.. -> bH, bH",
    "flash_attention_for_cpu_backward": "bH, bH, bh, bh, bH, bH, ?bH.. -> bH, bh, bh",
}

RULES: dict[str, Rule] = {
    **{f"_scaled_dot_product_{name}": _attention(text) for name, text in FUSED.items()},
    # What torch.nn's layers call for inference.
    "_native_multi_head_attention": Independent(
        lambda arguments: f"n, n, n, , , , , {_mask_of_layer(arguments)} -> n, n",
        _allocated_by_layer,
    ),
    "_transformer_encoder_layer_fwd": Independent(
        lambda arguments: f"n, {', ' * 12}{_mask_of_layer(arguments)} -> n", _allocated_by_layer
    ),
}
