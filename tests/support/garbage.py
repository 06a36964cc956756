import contextlib
import gc


@contextlib.contextmanager
def leaving_no_cycles(kind):
    """An array in a reference cycle would hold its memory until Python next collects garbage."""
    gc.collect(0)
    gc.disable()
    try:
        yield
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(0)
        assert not sum(issubclass(type(each), kind) for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
