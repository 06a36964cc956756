def begin_run(path: bytes, /) -> bytes:
    """Returns what went wrong, or nothing."""

def start(path: bytes, limit: int, /) -> bytes:
    """Returns what went wrong, or nothing."""

def stop() -> None: ...
def describe(key: bytes, value: bytes, /) -> None: ...
def environment_value(name: str, /) -> bytes:
    """As C code sees it, which `os.environ` does not follow."""
