"""Pieces of the out-of-memory errors that are raised in Python."""

import os

from oversub._native import insight as native


def host_cure(enough: str) -> str:
    """What would give the process a host limit of that size."""
    cure = native.host_cure()
    if cure.startswith("Raise"):
        return f"r{cure[1:]} to at least {enough}"
    return f"{cure[0].lower()}{cure[1:]}, to leave it at least {enough}"


def with_holders(message: str) -> str:
    """Also records the error in the trace."""
    message += native.describe_gpu_holders()
    native.trace_out_of_memory(os.fsencode(message))
    return message
