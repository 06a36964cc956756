"""Holds 14.9 GiB on the CPU, and as much on the GPU."""

import torch

torch.manual_seed(0)
x = torch.rand(100000, 40000).to("cuda")
x.pow_(2)
print(x)
