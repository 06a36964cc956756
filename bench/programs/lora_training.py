"""Trains LoRA adapters on a Llama with 5.4 GiB of random bf16 weights, with checkpointing."""

import argparse
import math
import os

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

VOCABULARY = 32000
LENGTH = 1024

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--width", type=int, default=3072)
parser.add_argument("--layers", type=int, default=27)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--deterministic", action="store_true")


def build(options: argparse.Namespace) -> PeftModel:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.width,
        intermediate_size=256 * math.ceil(options.width * 8 / 3 / 256),
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 128,
        num_key_value_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, LoraConfig(r=16, task_type="CAUSAL_LM")).train()


def train(model: PeftModel, options: argparse.Namespace) -> None:
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4)
    torch.cuda.synchronize()
    print("ready")
    for step in range(options.steps):
        tokens = torch.randint(VOCABULARY, (options.batch, LENGTH), device="cuda")
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step", step, loss.item())
    print("checksum", sum(weight.detach().norm().item() for weight in adapters))


if __name__ == "__main__":
    options = parser.parse_args()
    if options.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    train(build(options), options)
