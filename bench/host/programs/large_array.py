"""Does one thing, named by its argument, to 4 GiB of random numbers."""

import sys

import numpy as np
from measured import measured

random = np.random.default_rng(0)
x = (
    random.integers(1 << 62, size=1 << 29)
    if sys.argv[1] == "sort_integers"
    else random.random(1 << 29)
)
rows = x.reshape(-1, 128 * 1024 // x.itemsize)
some_rows, places = random.integers(len(rows), size=4000), random.integers(len(x), size=10_000)


def update_elements():
    x[places] += 1
    return x[places[0]]


def sort():
    x.sort()
    return x[12345]


WORK = {
    "gather_rows": lambda: sum(rows[batch].sum() for batch in some_rows.reshape(-1, 40)),
    "sum_rows": lambda: sum(rows[row].sum() for row in some_rows),
    "gather_elements": lambda: x[places].sum(),
    "update_elements": update_elements,
    "sum_columns": lambda: sum(x[start :: 1 << 10].sum() for start in range(3)),
    "sort": sort,
    "sort_integers": sort,
}
with measured():
    print(WORK[sys.argv[1]]())
