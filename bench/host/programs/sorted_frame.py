"""Sorts 16 million rows by a number, which gathers a column of strings at random."""

import numpy as np
import pandas as pd
import pyarrow as pa
from measured import measured

ROWS = 16_000_000
random = np.random.default_rng(0)
names = pa.array([f"city_{number}" for number in range(1000)]).take(random.integers(0, 1000, ROWS))
frame = pd.DataFrame({"value": random.random(ROWS), "city": pd.array(names, dtype="str")})
with measured():
    print(frame.sort_values("value").city.iloc[12345])
