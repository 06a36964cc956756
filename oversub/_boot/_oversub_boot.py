"""Starts oversub, and the user's own sitecustomize, in the Python that oversub is installed in."""

# Any import but of what Python starts with could find a module of the program's, or shadow one.

import _frozen_importlib
import _frozen_importlib_external
import _signal  # type: ignore[import-not-found]
import os
import sys


def main() -> None:
    launch = None
    is_child = "_OVERSUB_LAUNCH" not in os.environ
    if is_child and not _should_inherit():
        __import__("sitecustomize")
        return

    outcome = None
    searched = set(sys.path_importer_cache)
    try:
        _import_launchers_oversub()
        from oversub.launch import reexec

        if is_child:
            reexec.restart_child()
        launch = reexec.restore()
        outcome = _import_users_sitecustomize()
        if sys.warnoptions:
            # As Python is about to. The modules that -W names are the program's imports, not ours.
            __import__("warnings")
        from oversub.launch import bootstrap

        bootstrap.start(launch)
        for folder in sys.path_importer_cache.keys() - searched - set(sys.path):
            del sys.path_importer_cache[folder]
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException as error:
        # Python would report the exception and then run the program with no budget.
        if launch or "_OVERSUB_LAUNCH" in os.environ:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        if sys.stderr:
            print(f"oversub: process {os.getpid()} runs without oversub: {error}", file=sys.stderr)
        outcome = outcome or _import_users_sitecustomize()
    if outcome:
        raise outcome


def _should_inherit() -> bool:
    if not _process_is_starting():
        return False
    if os.environ.get("OVERSUB_INHERIT", "").strip().lower() in ("false", "no", "off", "0"):
        return False
    try:
        if not sys.orig_argv or not os.path.samefile("/proc/self/exe", sys.executable):
            return False  # Another program embeds this Python.
    except OSError:
        return False
    # The script, module or code. Neither our own command nor this helper holds any data.
    program = sys.orig_argv[-min(len(sys.argv), len(sys.orig_argv))]
    return not (
        os.path.basename(program) in ("oversub", "-moversub")
        or program.startswith("from multiprocessing.resource_tracker import ")
    )


def _process_is_starting() -> bool:
    """`site` also runs in each subinterpreter, and whenever a program calls it."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    if frame.f_globals is not vars(_frozen_importlib):
        return False
    try:
        _signal.set_wakeup_fd(_signal.set_wakeup_fd(-1))
    except ValueError:  # Only the main interpreter may, and Python 3.11 has no other way to ask.
        return False
    return True


def _import_launchers_oversub() -> None:
    """The launcher may have found oversub in the current folder, which is not on the path yet."""
    ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    found = _frozen_importlib._find_spec("oversub", None)  # type: ignore[attr-defined]
    if found and found.origin and os.path.samefile(found.origin, ours):
        return
    spec = _frozen_importlib_external.spec_from_file_location("oversub", ours)
    assert spec and spec.loader
    sys.modules["oversub"] = _frozen_importlib.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["oversub"])


def _import_users_sitecustomize() -> Exception | None:
    """Returns what it raised, or the error for there being none."""
    try:
        __import__("sitecustomize")
    except Exception as error:
        return error
    return None
