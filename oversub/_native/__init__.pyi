from . import doctor as doctor
from . import family as family
from . import gates as gates
from . import gpu as gpu
from . import host as host
from . import insight as insight
from . import notebook as notebook
from . import status as status
from . import trace as trace

def set_quiet(quiet: bool, /) -> None: ...
def format_bytes(size: int, /) -> str: ...
def notice(text: str, /) -> None: ...
