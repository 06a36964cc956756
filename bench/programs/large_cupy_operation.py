"""Repeats one CuPy operation whose operands and results take 4.5 to 7 GiB."""

import sys
from collections.abc import Callable

import cupy
from cupyx.scipy import ndimage

Work = Callable[[], cupy.ndarray]

generator = cupy.random.default_rng(0)


def uniform(*shape: int) -> cupy.ndarray:
    return generator.random(shape, dtype=cupy.float32)


def product() -> Work:
    a, b = uniform(23168, 23168), uniform(23168, 23168)
    return lambda: a @ b


def gaussian_filter() -> Work:
    volume = uniform(928, 928, 928)
    return lambda: ndimage.gaussian_filter(volume, 2)


def sort() -> Work:
    values = uniform(3 * 2**27)
    return lambda: cupy.sort(values)


def fft() -> Work:
    volume = uniform(768, 768, 2 * 768).view(cupy.complex64)
    volume -= 0.5 + 0.5j
    return lambda: cupy.fft.fftn(volume)


def embedding() -> Work:
    """Twenty updates, each of 65,536 rows."""
    table = uniform(12_000_000, 128)

    def update() -> cupy.ndarray:
        for _ in range(20):
            rows = generator.integers(len(table), size=65536)
            cupy.add.at(table, rows, -0.1 * table[rows])
        return table[rows]

    return update


OPERATIONS: dict[str, Callable[[], Work]] = {
    "product_float32": product,
    "filter": gaussian_filter,
    "sort": sort,
    "fft": fft,
    "embedding": embedding,
}

work = OPERATIONS[sys.argv[2]]()
cupy.cuda.runtime.deviceSynchronize()
print("ready")

for step in range(int(sys.argv[1])):
    result = None  # or two would be alive at once
    result = work()
    cupy.cuda.runtime.deviceSynchronize()
    print("step", step)
print("checksum", *(float(cupy.linalg.norm(part)) for part in cupy.array_split(result, 16)))
