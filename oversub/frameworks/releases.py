"""Which releases of the frameworks can be served, and what the user is told of the others."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from oversub._native import notice
from oversub.errors import OversubError

_TITLES = {"cupy": "CuPy", "torch": "PyTorch"}
_OLDEST = {
    "cupy": (13, 5),  # before it, a pool's blocks take no attributes
    "torch": (2, 7),  # before it, kernels cannot be hidden from torch.compile
}


def require_supported(framework: Any) -> None:
    oldest = _OLDEST[framework.__name__]
    if tuple(map(int, re.findall(r"\d+", framework.__version__)[:2])) < oldest:
        raise OversubError(
            f"{_release(framework)} is too old for oversub, which needs {oldest[0]}.{oldest[1]}"
        )


@contextlib.contextmanager
def unless_unsupported(framework: Any, limitation: str) -> Iterator[None]:
    """Adapters reach into the framework, and a release that differs must still be able to page."""
    try:
        yield
    except OversubError as error:
        notice(f"{error}. {limitation}")
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        notice(f"oversub cannot adapt to {_release(framework)} ({error}). {limitation}")


def _release(framework: Any) -> str:
    return f"{_TITLES[framework.__name__]} {framework.__version__}"
