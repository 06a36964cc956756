"""The traced program's GPU memory at one moment, and what a launch's arguments mean in it."""

import bisect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from oversub.config.sizes import MIB

SMALLEST_PAGED = 2 * MIB
# An operation that is made of several kernels has written its result within so many.
_YOUNG_FOR = 4


@dataclass(slots=True, eq=False)
class Block:
    """An allocation from the driver, or an array that a pool has cut from one."""

    address: int
    size: int
    name: int
    """The allocation's number in the script, or -1 if it is too small to be paged."""
    offset: int
    born: int
    """How many launches came before it."""
    is_new: bool = True
    is_shared: bool = False
    """A pool has cut arrays from it."""


class Operand(NamedTuple):
    name: int
    offset: int
    size: int
    is_read: bool
    is_written: bool


class _Blocks:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._by_start: dict[int, Block] = {}

    def add(self, each: Block) -> None:
        if each.address not in self._by_start:
            bisect.insort(self._starts, each.address)
        self._by_start[each.address] = each

    def pop(self, address: int) -> Block | None:
        found = self._by_start.pop(address, None)
        if found:
            del self._starts[bisect.bisect_left(self._starts, address)]
        return found

    def find(self, address: int) -> Block | None:
        if found := self._by_start.get(address):
            return found
        if index := bisect.bisect(self._starts, address):
            found = self._by_start[self._starts[index - 1]]
            return found if address < found.address + found.size else None
        return None


class Heap:
    def __init__(self) -> None:
        self._allocations = _Blocks()
        self._arrays = _Blocks()
        self._names = 0
        self._launches = 0
        self._latest_birth = -1
        self.paged = 0
        self.peak = 0

    def allocate(self, address: int, size: int) -> Block:
        name = -1
        if size >= SMALLEST_PAGED:
            name, self._names = self._names, self._names + 1
            self.paged += _whole_granules(size)
            self.peak = max(self.peak, self.paged)
        self._allocations.add(block := Block(address, size, name, 0, self._launches))
        self._latest_birth = self._launches
        return block

    def free(self, address: int) -> Block | None:
        block = self._allocations.pop(address)
        if block and block.name >= 0:
            self.paged -= _whole_granules(block.size)
        return block

    def hand_out(self, address: int, size: int) -> Block | None:
        if (allocation := self._allocations.find(address)) is None:
            return None
        allocation.is_new, allocation.is_shared = False, True
        offset = address - allocation.address
        self._arrays.add(array := Block(address, size, allocation.name, offset, self._launches))
        self._latest_birth = self._launches
        return array

    def take_back(self, address: int) -> Block | None:
        array = self._arrays.pop(address)
        return array if array and self._holds(array) else None

    def allocation_at(self, address: int) -> Block | None:
        return self._allocations.find(address)

    def _holds(self, array: Block) -> bool:
        allocation = self._allocations.find(array.address)
        return allocation is not None and allocation.name == array.name

    def _block_at(self, address: int) -> Block | None:
        if (allocation := self._allocations.find(address)) is None:
            return None
        array = self._arrays.find(address)
        return array if array and array.name == allocation.name else allocation

    def note_written(self, address: int) -> None:
        if block := self._block_at(address):
            block.is_new = False

    def launch(self, words: Iterable[int], is_elementwise: bool) -> tuple[Operand, ...]:
        """The paged memory that these argument words name."""
        named = Counter(filter(None, map(self._block_at, words)))
        written = self._guess_written(named, is_elementwise)
        operands = tuple(
            Operand(block.name, block.offset, block.size, not block.is_new, block in written)
            for block in named
            if block.name >= 0
        )
        for block in named:
            block.is_new = False
        self._launches += 1
        return operands

    def _guess_written(self, named: Counter[Block], is_elementwise: bool) -> list[Block]:
        """No trace says what a kernel wrote, but the way that frameworks use memory tells much."""
        if results := [block for block in named if block.is_new]:
            return results
        if is_elementwise and (in_place := [block for block in named if named[block] > 1]):
            return in_place
        young = [block for block in named if self._launches - block.born < _YOUNG_FOR]
        if young or self._latest_birth == self._launches:
            return young
        # A small operand may be the result. An optimizer's arrays come in sets of one size.
        if any(block.size < SMALLEST_PAGED or block.is_shared for block in named):
            sizes = Counter(block.size for block in named)
            return [
                block
                for block in named
                if block.size < SMALLEST_PAGED or block.is_shared or sizes[block.size] > 1
            ]
        return list(named)


def _whole_granules(size: int) -> int:
    return -(-size // SMALLEST_PAGED) * SMALLEST_PAGED
