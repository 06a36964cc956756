"""Has bitsandbytes' paged optimizers keep their state in ordinary tensors, which oversub pages.

They would use managed memory, which cannot go to disk, and exit the process if it is refused.
"""

import sys
from typing import Any

from oversub._native import gpu


def install() -> None:
    base = getattr(sys.modules["bitsandbytes.optim.optimizer"], "Optimizer8bit", None)
    if base is not None:
        base.is_paged = property(_pages_itself, _note_choice)


def _pages_itself(optimizer: Any) -> bool:
    """Asked at each use, since a GPU that oversub cannot page shows at the first allocation."""
    return bool(vars(optimizer).get("is_paged")) and gpu.stats().device_limit == 0


def _note_choice(optimizer: Any, is_paged: bool) -> None:
    vars(optimizer)["is_paged"] = is_paged
