"""Trains a Llama whose weights, gradients and optimizer state come to 550 MiB."""

import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=4096,
    hidden_size=512,
    intermediate_size=2048,
    num_hidden_layers=8,
    num_attention_heads=8,
)
tokens = torch.randint(config.vocab_size, (8,))
arguments = TrainingArguments(
    "output",
    max_steps=3,
    per_device_train_batch_size=1,
    learning_rate=1e-4,
    optim="adamw_torch_fused",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
examples = [{"input_ids": tokens, "labels": tokens}] * 3
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=examples)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
Path("losses.json").write_text(json.dumps(losses))
