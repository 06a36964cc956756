"""Decodes sixteen tokens a step. Each uses a sixteenth of 6.8 GiB of random bf16 experts."""

import argparse

import torch
from torch import nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

TOKENS = 16


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", type=int)
    parser.add_argument("--vary", action="store_true", help="another token, and route, each time")
    parser.add_argument("--experts", default="grouped_mm", help="or batched_mm, or eager")
    return parser


def make_model(experts: str) -> nn.Module:
    config = Qwen3MoeConfig(
        vocab_size=32000,
        hidden_size=2048,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_experts=64,
        num_experts_per_tok=4,
        moe_intermediate_size=768,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=experts
        ).eval()


@torch.no_grad()
def decode(model: nn.Module, options: argparse.Namespace) -> None:
    torch.cuda.synchronize()
    print("ready")
    for step in range(options.steps):
        cache, sums = None, []
        for token in torch.randint(32000 if options.vary else 1, (TOKENS, 1, 1), device="cuda"):
            output = model(token, past_key_values=cache)
            cache = output.past_key_values
            sums.append(output.logits.float().abs().sum().item())  # waits, as sampling would
        print("step", step)
    print("checksum", sum(sums))


if __name__ == "__main__":
    options = parser().parse_args()
    decode(make_model(options.experts), options)
