"""Training that outgrows small budgets, with a leak to find in its report.

oversub run --device-budget 2G --host-budget 5G --trace job.trace examples/traced_training.py
oversub report job.trace
"""

import torch
from torch import nn

WIDTH, DEPTH, BATCH, STEPS = 4096, 14, 4096, 40

layers = [nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(DEPTH)]
model = nn.Sequential(*(part for layer in layers for part in (layer, nn.GELU())))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
history = []

for step in range(STEPS):
    batch = torch.randn(BATCH, WIDTH, device="cuda")
    output = model(batch)
    loss = nn.functional.mse_loss(output, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append(output.detach() - batch)
    print(f"step {step}: loss {loss.item():.4f}")
