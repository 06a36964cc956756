"""PyTorch's tensors, as the algorithms need them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from oversub.outofcore.call import Array
from oversub.outofcore.layout import Shape, View
from oversub.outofcore.pager import Pager
from oversub.outofcore.tiler import Tiler


class TorchTiler(Tiler):
    xp = torch
    array_type = torch.Tensor

    def __init__(self, pager: Pager, device_type: str = "cuda") -> None:
        super().__init__(pager)
        self.device_type = device_type

    def view(self, array: Array) -> View | None:
        if array.device.type != self.device_type or array.layout != torch.strided:
            return None
        storage, itemsize = array.untyped_storage(), array.itemsize
        try:
            memory = (storage.data_ptr(), storage.nbytes())
        except RuntimeError:  # It has no memory, like the zeros of forward differentiation.
            return None
        block, divisible = self.block_of(memory, borrowed=not storage.resizable())
        strides = tuple(stride * itemsize for stride in array.stride())
        first = memory[0] + array.storage_offset() * itemsize
        return View(first, tuple(array.shape), strides, itemsize, block, divisible)

    def may_exceed_device(self, arguments: Sequence[Any]) -> bool:
        """A quick test. With smaller operands, at most the result is written over the bus."""
        if not self.pager.may_exceed_device():
            return False
        size = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
        return size > self.pager.large and 4 * size > self.pager.device_budget()

    def empty(self, shape: Shape, like: Array, keep_order: bool = False) -> Array:
        order = list(range(len(shape)))
        if keep_order and like.ndim == len(shape):
            order.sort(key=lambda axis: (-like.stride(axis), like.shape[axis] == 1))
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(dtype)

    def widened(self, dtype: Any) -> Any:
        wider = {torch.half: torch.float, torch.bfloat16: torch.float, torch.chalf: torch.cfloat}
        return wider.get(dtype, dtype)

    def positions(self, mask: Array) -> Array:
        return mask.nonzero()[:, 0]

    def out_of_memory(self, need: int, message: str) -> Exception:
        error: Exception = torch.OutOfMemoryError(f"CUDA out of memory. {message}")
        return error

    def random_threads(self, device: Any) -> int:
        """How many threads a long random fill uses."""
        properties = torch.cuda.get_device_properties(device)
        blocks = properties.max_threads_per_multi_processor // 256
        return int(properties.multi_processor_count * blocks * 256)
