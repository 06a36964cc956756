from collections.abc import Callable
from types import ModuleType

from . import attribution as attribution
from . import doctor as doctor
from . import ending as ending
from . import gates as gates
from . import gpu as gpu
from . import host as host
from . import launch_group as launch_group
from . import notebook as notebook
from . import status as status
from . import trace as trace

class PeriodicThread:
    def __init__(self, work: Callable[[], float], first_rest: float, gc: ModuleType, /) -> None: ...
    def stop(self) -> bool: ...

class SharedCopy:
    @staticmethod
    def create(size: int, /) -> SharedCopy | None: ...
    @staticmethod
    def are_too_many() -> bool: ...
    @property
    def path(self) -> str: ...

def surround_forks(
    fork: Callable[[], object],
    forkpty: Callable[[], object],
    before: Callable[[], Callable[[], object]],
    /,
) -> None: ...
def set_quiet(quiet: bool, /) -> None: ...
def format_bytes(size: int, /) -> str: ...
def notice(text: str, /) -> None: ...
