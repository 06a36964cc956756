"""Which stretch of its input a convolution or a pooling needs for a stretch of its output."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    """One spatial axis.

    A tile is computed with the padding of the whole. Its input starts on a multiple of the stride,
    so its outputs line up with the whole's, and those that its own padding spoils are cropped.
    """

    length: int  # of the input
    reach: int  # of the kernel, with its dilation
    stride: int
    padding: int
    rounds_up: bool = False  # whether a last window may hang over the end

    def outputs(self, inputs: int) -> int:
        last, rest = divmod(inputs + 2 * self.padding - self.reach, self.stride)
        if self.rounds_up:
            last += rest > 0
            last -= last * self.stride >= inputs + self.padding
        return last + 1

    def source(self, cut: slice) -> slice:
        """The inputs for these outputs, which are never fewer than the kernel's reach."""
        start = max(0, cut.start * self.stride - self.padding)
        stop = max((cut.stop - 1) * self.stride - self.padding, start) + self.reach
        if stop > self.length or cut.stop == self.outputs(self.length):
            stop = self.length
        start = max(0, min(start, stop - self.reach))
        return slice(start - start % self.stride, stop)

    def origin(self, source: slice) -> int:
        """Which output of the whole is the first of a tile with these inputs."""
        return int(source.start // self.stride)

    def margins(self, cut: slice) -> tuple[int, int]:
        """How many outputs the tile has before the wanted ones, and after them."""
        source = self.source(cut)
        first = self.origin(source)
        return cut.start - first, first + self.outputs(source.stop - source.start) - cut.stop


@dataclass(frozen=True)
class TransposedWindow(Window):
    output_padding: int = 0

    def outputs(self, inputs: int) -> int:
        return (inputs - 1) * self.stride - 2 * self.padding + self.reach + self.output_padding

    def source(self, cut: slice) -> slice:
        stride = self.stride
        first_to_reach = -((self.reach - 1 - cut.start - self.padding) // stride)
        last_to_reach = (cut.stop - 1 + self.padding) // stride
        last_to_cover = -((self.outputs(1) - cut.stop) // stride)
        start = max(0, min(first_to_reach, cut.start // stride, self.length - 1))
        return slice(start, min(max(last_to_reach, last_to_cover) + 1, self.length))

    def origin(self, source: slice) -> int:
        return int(source.start * self.stride)
