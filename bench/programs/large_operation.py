"""Repeats one PyTorch operation whose operands and results take about 6 GiB."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

Work = Callable[[], torch.Tensor]


def product(side: int, dtype: torch.dtype) -> Work:
    a, b = (torch.randn(side, side, dtype=dtype) for _ in range(2))
    return lambda: a @ b


def attention() -> Work:
    """Forward and backward: eight tensors of 768 MiB."""
    *inputs, gradient = (torch.randn(12, 32, 8192, 128, dtype=torch.bfloat16) for _ in range(4))
    for tensor in inputs:
        tensor.requires_grad_()
    attend = functional.scaled_dot_product_attention
    return lambda: torch.autograd.grad(attend(*inputs), inputs, gradient)[0]


def convolution() -> Work:
    volume, weight = torch.randn(1, 1, 928, 928, 928), torch.randn(1, 1, 3, 3, 3)
    return lambda: functional.conv3d(volume, weight, padding=1)


def sort() -> Work:
    values = torch.randn(3 * 2**27)
    return lambda: values.sort().values


def fft() -> Work:
    volume = torch.randn(768, 768, 768, dtype=torch.complex64)
    return lambda: torch.view_as_real(torch.fft.fftn(volume))


def embedding() -> Work:
    """Twenty steps of SGD, each on 65,536 rows."""
    table = torch.nn.Embedding(12_000_000, 128, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.05)

    def update() -> torch.Tensor:
        for _ in range(20):
            rows = torch.randint(table.num_embeddings, (65536,), device="cuda")
            optimizer.zero_grad()
            table(rows).square().sum().backward()
            optimizer.step()
        return table(rows).detach()

    return update


OPERATIONS: dict[str, Callable[[], Work]] = {
    "product_float32": partial(product, 23168, torch.float32),
    "product_bfloat16": partial(product, 32768, torch.bfloat16),
    "attention": attention,
    "convolution": convolution,
    "sort": sort,
    "fft": fft,
    "embedding": embedding,
}

torch.manual_seed(0)
with torch.device("cuda"):
    work = OPERATIONS[sys.argv[2]]()
torch.cuda.synchronize()
print("ready")

for step in range(int(sys.argv[1])):
    result = None  # or two would be alive at once
    result = work()
    torch.cuda.synchronize()
    print("step", step)
print("checksum", *(part.norm(dtype=torch.float32).item() for part in result.flatten().chunk(16)))
