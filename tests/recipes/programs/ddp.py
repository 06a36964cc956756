"""Fits a line with DDP, each rank on 384 MiB of its own samples."""

import json
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
batches = [torch.rand(2**19, 8) - 0.5 for _ in range(24)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=3)
for batch in batches:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch)[:, 0], batch @ torch.arange(8.0)).backward()
    optimizer.step()
Path(f"{dist.get_rank()}.json").write_text(json.dumps(model.module.weight[0].tolist()))
dist.destroy_process_group()
