"""bitsandbytes: 4-bit layers between layers that an 8-bit optimizer trains, on 1 GiB."""

import bitsandbytes as bnb
import torch

torch.manual_seed(0)
layers = []
for _ in range(12):
    frozen = bnb.nn.Linear4bit(2048, 2048, compute_dtype=torch.float32, quant_type="nf4")
    layers += [frozen, torch.nn.Linear(2048, 4096), torch.nn.Linear(4096, 2048)]
model = torch.nn.Sequential(*layers).cuda()
# What PagedAdamW8bit is under oversub. By itself it would take managed memory.
optimizer = bnb.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], 1e-4)
x = torch.randn(64, 2048, device="cuda")
for _ in range(3):
    optimizer.zero_grad()
    loss = (model(x) - 1).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
