"""CuPy's sorts, scans, indexing, transforms, linear algebra and filters, past both budgets."""

import pytest
from batches import Batch, parameters

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

ROOMY = ("--device-budget", "3G", "--host-budget", "4G", "--memory", "paged")
# The host budget also holds the process itself, with the libraries that it loads.
TIGHT = ("--device-budget", "256M", "--host-budget", "1536M", "--memory", "paged")
SMALL_CHUNKS = (("OVERSUB_CHUNK_SIZE", "2M"),)
BATCHES = [
    *Batch("cupy_tiled_orders", ROOMY, SMALL_CHUNKS).in_shares(3),
    *Batch("cupy_tiled_libraries", ROOMY, SMALL_CHUNKS).in_shares(3),
    *Batch("cupy_tiled_factors", ROOMY, SMALL_CHUNKS).in_shares(2),
    Batch("cupy_spilled_orders", TIGHT),
    Batch("cupy_spilled_libraries", TIGHT),
]


@pytest.mark.parametrize(
    "case_outcomes", [case for batch in BATCHES for case in parameters(batch)], indirect=True
)
def test_operation(case_outcomes):
    case_outcomes()
