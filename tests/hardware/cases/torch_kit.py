"""The few words of PyTorch that the shared cases need."""

import torch
from support import COOLING_LAUNCHES, noise

OutOfMemoryError = torch.OutOfMemoryError

torch.set_num_threads(2)  # several batches run at once


def synchronize():
    torch.cuda.synchronize()


def reset():
    synchronize()
    torch.cuda.empty_cache()
    torch.manual_seed(0)


def cool():
    """Launches until no earlier operand is left on the GPU."""
    scratch = torch.zeros(1, device="cuda")
    for _ in range(COOLING_LAUNCHES):
        scratch += 1


def cold(values, dtype=None):
    tensor = torch.as_tensor(values, dtype=dtype).to("cuda")
    cool()
    return tensor


def random(*shape, seed=0, dtype=None):
    return cold(noise(*shape, seed=seed), dtype)


def empty(size):
    return torch.empty(size // 4, device="cuda")


def full(size, value):
    return torch.full((size // 4,), float(value), device="cuda")


def on_new_stream():
    return torch.cuda.stream(torch.cuda.Stream())
