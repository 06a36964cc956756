"""Starts oversub, and the user's own sitecustomize, in the Python that oversub is installed in."""

import os
import sys


def main() -> None:
    imported_before = set(sys.modules)
    handed_over = None
    is_child = "_OVERSUB_LAUNCH" not in os.environ
    if is_child and not _should_inherit():
        __import__("sitecustomize")
        return

    outcome = None
    try:
        _import_launchers_oversub()
        from oversub import handover

        if is_child:
            handover.restart_child()
        handed_over = handover.take()
        outcome = _import_users_sitecustomize()
        from oversub import bootstrap

        bootstrap.start(handed_over)
        bootstrap.yield_module_names(set(sys.modules) - imported_before - {"sitecustomize"})
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException as error:
        # Python would report the exception and then run the program with no budget.
        if handed_over or "_OVERSUB_LAUNCH" in os.environ:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        if sys.stderr:
            print(f"oversub: process {os.getpid()} runs without oversub: {error}", file=sys.stderr)
        outcome = outcome or _import_users_sitecustomize()
    if outcome:
        raise outcome


def _should_inherit() -> bool:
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


def _import_launchers_oversub() -> None:
    """The launcher may have found oversub in the current folder, which is not on the path yet."""
    from importlib.machinery import PathFinder

    ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    found = PathFinder.find_spec("oversub")
    if found and found.origin and os.path.samefile(found.origin, ours):
        return
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    found = find_spec("oversub")  # An editable installation has a finder of its own.
    if found and found.origin and os.path.samefile(found.origin, ours):
        return
    spec = spec_from_file_location("oversub", ours)
    assert spec and spec.loader
    sys.modules["oversub"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["oversub"])


def _import_users_sitecustomize() -> Exception | None:
    """Returns what it raised, or the error for there being none."""
    try:
        __import__("sitecustomize")
    except Exception as error:
        return error
    return None
