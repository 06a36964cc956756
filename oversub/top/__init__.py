"""`oversub top`: a view of this user's jobs, from the status page that each process publishes."""

import contextlib
import os

from oversub.errors import OversubError


def publish() -> None:
    """Show this process in `oversub top`. Later calls do nothing, except in a forked child."""
    from oversub._native import status
    from oversub.shared_folder import user_folder

    # No program should fail for want of being shown. `top` and `doctor` report the folder's fault.
    with contextlib.suppress(OversubError):
        status.start(os.fsencode(user_folder()))
