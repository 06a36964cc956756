"""Chooses between paged and managed memory, from the settings and the driver's version."""

import os
from dataclasses import dataclass

from oversub.config.settings import Settings
from oversub.errors import OversubError, SettingError

# The hook needs CUPTI 12. What else a driver can do is tried as the pager starts.
_OLDEST_FOR_PAGING = 12000
_DRIVER_FOR_PAGING = 535


@dataclass(frozen=True)
class Kind:
    managed: bool
    overflows: bool = False
    """Whether managed memory goes on in paged memory past the host budget."""
    limitation: str | None = None
    """What the user must be told, if the driver is too old for what the settings would give."""


def choose(settings: Settings, cuda_version: int) -> Kind:
    """`cuda_version` is 0 without a driver."""
    kind = _kind_for(settings, cuda_version)
    # Managed memory can hang a shared GPU, so whoever runs the program gets the last word on it.
    if kind.managed and cuda_version and os.getenv("OVERSUB_MEMORY", "").strip().lower() == "paged":
        raise SettingError(
            f"memory: {settings.memory} would use managed memory, which OVERSUB_MEMORY=paged "
            "rules out; unset the variable to allow it"
        )
    return kind


def _kind_for(settings: Settings, cuda_version: int) -> Kind:
    if not 0 < cuda_version < _OLDEST_FOR_PAGING:
        managed = settings.memory == "managed"
        return Kind(managed, overflows=managed and settings.overflow == "paged")
    too_old = (
        f"this NVIDIA driver supports CUDA {cuda_version // 1000}.{cuda_version % 1000 // 10}, "
        "which is too old for paged memory"
    )
    cure = f"install driver {_DRIVER_FOR_PAGING} or newer"
    if settings.memory == "paged":
        raise OversubError(f"{too_old}: {cure}")
    if settings.memory == "managed" and settings.overflow == "refuse":
        return Kind(managed=True)
    lost = "GPU arrays must fit in the host budget and never go to disk"
    if settings.memory == "auto":
        lost = (
            f"managed memory is used: {lost}, the device budget is only a target, "
            "and what exceeds the GPU moves only on faults, which is slow"
        )
    return Kind(managed=True, limitation=f"{too_old}, so {lost}. To have it, {cure}")
