"""One shuffled epoch over 0.9 GiB of images, with two workers."""

import torch
from measured import measured
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
dataset = TensorDataset(torch.rand(20_000, 3, 64, 64))
with measured():
    batches = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2)
    print(sum(float(images[:, 0, 0, 0].sum()) for (images,) in batches))
