"""Multiplies float32 matrices in pinned host memory with cuBLASXt: `cublas_xt.py STEPS`."""

import ctypes
import sys

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

SIDE = 23168
TILE = 7744  # a third of a side

library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def call(name: str, *arguments: object) -> None:
    if status := getattr(library, f"cublasXt{name}")(*arguments):
        raise RuntimeError(f"cublasXt{name} failed with status {status}")


def matrix(tensor: torch.Tensor) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(SIDE)


torch.manual_seed(0)
a, b, result = (torch.empty(SIDE, SIDE, pin_memory=True) for _ in range(3))
for operand in a, b:
    operand.copy_(torch.randn(SIDE, SIDE, device="cuda"))
torch.cuda.empty_cache()
handle = ctypes.c_void_p()
call("Create", ctypes.byref(handle))
call("DeviceSelect", handle, 1, (ctypes.c_int * 1)(0))
call("SetBlockDim", handle, TILE)
print("ready")

one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
sides = [ctypes.c_size_t(SIDE)] * 3
for step in range(int(sys.argv[1])):
    # Its matrices are by columns, so the operands change places.
    call("Sgemm", handle, 0, 0, *sides, one, *matrix(b), *matrix(a), zero, *matrix(result))
    print("step", step)
print("checksum", *(part.cuda().norm().item() for part in result.flatten().chunk(16)))
