"""Generates a token a step for each of 20 sequences, whose KV cache takes 10 GiB."""

import argparse

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

BATCH, HEADS, CONTEXT, HEAD_WIDTH = 20, 4, 8192, 128

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--static", action="store_true", help="the default cache is copied to grow")
options = parser.parse_args()

config = LlamaConfig(
    vocab_size=8000,
    hidden_size=HEADS * HEAD_WIDTH,
    intermediate_size=1024,
    num_hidden_layers=32,
    num_attention_heads=HEADS,
    max_position_embeddings=2 * CONTEXT,
)
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.backends.cuda.enable_cudnn_sdp(False)  # PyTorch does not count it as deterministic.
torch.set_default_device("cuda")
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
cache = StaticCache(config, CONTEXT + 64) if options.static else DynamicCache(config=config)
for layer in range(config.num_hidden_layers):  # stands for a long prompt
    keys = torch.randn(BATCH, HEADS, CONTEXT, HEAD_WIDTH, dtype=torch.bfloat16)
    cache.update(keys, keys, layer)
del keys
torch.cuda.synchronize()
print("ready")

tokens = torch.randint(config.vocab_size, (BATCH, 1))
for step in range(options.steps):
    logits = model(tokens, past_key_values=cache).logits
    tokens = logits.argmax(-1)
    print("step", step, *tokens.flatten().tolist())
# Attention averages over so many keys that it would hide a few wrong ones.
prompts = (x[:, :, :CONTEXT] for layer in cache.layers for x in (layer.keys, layer.values))
bits = sum(x.view(torch.int32).sum(dtype=torch.int32).item() for x in prompts)
print("checksum", logits.float().abs().sum().item(), bits)
