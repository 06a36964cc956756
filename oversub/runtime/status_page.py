"""Publishes the page from which `oversub top` reads this process's status."""

import contextlib
import os

from oversub._native import status
from oversub.errors import OversubError
from oversub.runtime.shared_folder import user_folder


def publish() -> None:
    """Show this process in `oversub top`. Later calls do nothing, except in a forked child."""
    # No program should fail for want of being shown. `top` and `doctor` report the folder's fault.
    with contextlib.suppress(OversubError):
        status.start(os.fsencode(user_folder()))
