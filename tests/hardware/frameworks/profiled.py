"""Counts the kernels that torch.profiler records of work on 1 GiB, twice over."""

import torch

arrays = []
for _ in range(2):
    with torch.profiler.profile() as profile:
        arrays = arrays or [torch.ones(2**24, device="cuda") for _ in range(16)]
        for array in arrays:
            array.sin_()
        torch.cuda.synchronize()
    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    print(sum("sin_kernel" in event.name for event in on_gpu))
print(*(array.sin_().mean().item() for array in arrays))
