"""A DDP job for torchrun that knows nothing of oversub until it reports, to rank-N.json.

Arguments: backend, device, and how many MiB of training data each rank holds on that device.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

backend, device, mebibytes = sys.argv[1], sys.argv[2], int(sys.argv[3])
WIDTH, ROWS = 1024, 4096  # A shard is 16 MiB, and a gradient bucket large enough to be paged.

if device == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group(backend)
rank = dist.get_rank()
torch.manual_seed(0)
layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

torch.manual_seed(1 + rank)
shards = [torch.rand(ROWS, WIDTH, device=device) for _ in range(mebibytes // 16)]
dist.barrier()  # All ranks hold their data at once.
losses = []
for shard in shards:
    batch = shard.view(16, -1, WIDTH).mean(dim=1)
    loss = (model(batch) - batch[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

report = {"losses": losses}
if oversub := sys.modules.get("oversub"):
    stats = oversub.stats()
    for name in ("device", "host", "spill"):
        tier = getattr(stats, name)
        report[name] = {"peak": tier.peak >> 20, "limit": tier.limit >> 20}
    report["moved_to_host"] = stats.moved.to_host >> 20
Path(f"rank-{rank}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
