"""Python imports this at start-up, when `oversub run` has put this folder on PYTHONPATH."""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _import_launchers_oversub() -> None:
    """The launcher may have found oversub in the current folder, which is not on the path yet."""
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    ours = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    found = find_spec("oversub")
    if found and found.origin and os.path.samefile(found.origin, ours):
        return
    spec = spec_from_file_location("oversub", ours)
    assert spec and spec.loader
    sys.modules["oversub"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["oversub"])


def _start_oversub() -> BaseException | None:
    """Returns what the user's own sitecustomize raised, or the error for there being none."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    sys.path_importer_cache.pop(_FOLDER, None)

    imported_before = set(sys.modules)
    _import_launchers_oversub()
    from oversub import bootstrap

    launch = bootstrap.take_handover()
    outcome = None
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")
    except Exception as error:
        outcome = error
    if launch:
        bootstrap.start(launch)
    bootstrap.yield_module_names(set(sys.modules) - imported_before - {"sitecustomize"})
    return outcome


# Python would report an exception and then run the program with no budget.
try:
    _outcome = _start_oversub()
except KeyboardInterrupt:
    os._exit(130)
except BaseException as error:
    sys.excepthook(type(error), error, error.__traceback__)
    os._exit(1)
if _outcome:
    raise _outcome
