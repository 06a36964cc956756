"""Holds 256 MiB until $RANKS processes do, checks it, and reports."""

import json
import os
import time
from pathlib import Path

import numpy as np

import oversub

data = np.arange(2**25) + os.getpid()
Path(f"{os.getpid()}.full").touch()
while len(list(Path().glob("*.full"))) < int(os.environ["RANKS"]):
    time.sleep(0.05)
assert data.sum() == len(data) * (len(data) - 1) // 2 + len(data) * os.getpid()
files = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
report = {
    "limit": oversub.stats().host.limit,
    "budget": os.environ["_OVERSUB_BUDGET"],
    "spilled_to": [os.path.dirname(file) for file in files if file.endswith("(deleted)")],
}
Path(f"{os.getpid()}.json").write_text(json.dumps(report))
