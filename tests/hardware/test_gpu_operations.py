"""Library operations give their plain results when all that can be evicted is, at every launch."""

import numpy as np
import pytest
from batches import Batch, parameters

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]

FLAGS = ("--device-budget", "2G", "--host-budget", "8G", "--memory", "paged")
TORTURE = (("OVERSUB_TORTURE", "1"),)
OPERATIONS = [
    parameter
    for module in ("torch_operations", "cupy_operations", "cupy_libraries")
    for parameter in parameters(Batch(module), Batch(module, FLAGS, TORTURE))
]


@pytest.mark.parametrize("case_outcomes", OPERATIONS, indirect=True)
def test_torture(case_outcomes):
    plain, tortured = case_outcomes()
    assert plain["digests"], "the case returned nothing to compare"
    for expected, actual in zip(plain["digests"], tortured["digests"], strict=True):
        assert actual["layout"] == expected["layout"]
        magnitudes = np.array(expected["magnitudes"])
        assert np.isfinite(magnitudes).all() and magnitudes.any(), "the plain result is degenerate"
        error = np.abs(np.subtract(actual["sums"], expected["sums"]))
        wrong = np.flatnonzero(~(error <= expected["tolerance"] * magnitudes))
        assert not wrong.size, f"{wrong.size} of {error.size} blocks differ, from block {wrong[0]}"
    assert tortured["moved"] > 0, "nothing was paged, so nothing was tested"
