"""Four trees on two threads, each from a twentieth of the rows of a 763 MiB table."""

import numpy as np
from measured import measured
from sklearn.ensemble import RandomForestClassifier

with measured():
    table = np.random.default_rng(0).random((2_000_000, 100), dtype=np.float32)
    labels = table[:, 0] + table[:, 1] > 1
    model = RandomForestClassifier(4, max_depth=6, max_samples=100_000, n_jobs=2, random_state=0)
    print(model.fit(table, labels).score(table[:1000], labels[:1000]))
