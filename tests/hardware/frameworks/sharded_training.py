"""Training on 1 GiB with one rank. TOOL is `fsdp`, or the ZeRO stage for DeepSpeed."""

import os
import tempfile

import torch

os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
folder = tempfile.TemporaryDirectory()
torch.distributed.init_process_group("nccl", f"file://{folder.name}/store", rank=0, world_size=1)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16))).cuda()

if os.environ["TOOL"] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for module in [*model, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

else:
    import deepspeed

    zero = {"stage": int(os.environ["TOOL"]), "reduce_bucket_size": 2**23}
    model = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-4),
        config={"train_batch_size": 64, "zero_optimization": zero},
    )[0]

    def step(loss):
        model.backward(loss)
        model.step()


x = torch.randn(64, 2048, device="cuda")
for _ in range(3):
    loss = (model(x) - 1).square().mean()
    step(loss)
    print(loss.item())
torch.distributed.destroy_process_group()
