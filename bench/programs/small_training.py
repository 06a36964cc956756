"""Trains a small transformer encoder, three batches a step."""

import sys

import torch

torch.manual_seed(0)
with torch.device("cuda"):
    layers = [
        torch.nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True)
        for _ in range(4)
    ]
    model = torch.nn.Sequential(*layers)
    inputs, targets = torch.randn(2, 16, 128, 512)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

for step in range(int(sys.argv[1])):
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    print("step", step, loss.item())
print("checksum", sum(weight.detach().abs().sum().item() for weight in model.parameters()))
