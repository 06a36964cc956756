"""A pager of kilobytes, so that small arrays on the CPU have to be tiled."""

import threading


class ModelPager:
    def __init__(self, capacity=64 * 1024, device=32 * 1024, granule=128, large=2048):
        self.granule = granule
        self.large = large
        self._capacity = capacity
        self._device = device
        self.thread = threading.local()
        self.is_crowded = False

    def capacity(self):
        return self._capacity

    def device_budget(self):
        return self._device

    def maps_host(self):
        return True

    def host_budget(self):
        return self._capacity - self._device

    def may_exceed_device(self):
        return self.is_crowded

    def allocation_of(self, address):
        return 0, 0

    def footprint(self, ranges):
        spans = sorted((a // self.granule, -(-(a + n) // self.granule)) for a, n in ranges if n)
        chunks = reached = 0
        for first, end in spans:
            chunks += max(0, end - max(first, reached))
            reached = max(reached, end)
        return chunks * self.granule

    def spilled(self, ranges):
        """Arbitrary, which shuffles the tiles."""
        return hash(tuple(ranges)) % 3

    def prefetch(self, address, size):
        assert size > 0

    def leave_in_place(self, allocation):
        self.thread.in_place = allocation

    def declare(self, ranges, guarded):
        cancelled = getattr(self.thread, "cancelled", 0)
        self.thread.__dict__.update(declared=ranges, guarded=guarded, cancelled=0)
        return cancelled
