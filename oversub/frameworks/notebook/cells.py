"""Makes a cell that outgrows host memory fail, so that the kernel and its variables live on.

An array that does not fit is refused. For any other growth the watchdog interrupts the cell with a
signal, and if that is not heeded, small blocks are refused too: but never to the kernel's own code.
"""

import contextlib
import functools
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from oversub._native import notebook as native
from oversub.config.sizes import MIB
from oversub.frameworks import import_hooks

_SIGNAL = signal.SIGRTMIN + 7
# However full memory is, a cell such as `del x` must run.
_ROOM_FOR_A_CELL = 4 * MIB
_ROOM_TO_UNWIND = 16 * MIB
_KERNEL_PACKAGES = ("ipykernel", "IPython", "debugpy", "_pydev", "pydevd", "zmq")
_CURE = "The kernel and its variables are intact. Free some with del, or change the budget"


@functools.cache
def protect_when_there_is_a_shell() -> None:
    def watch_shells() -> None:
        shell_type = sys.modules["IPython.core.interactiveshell"].InteractiveShell
        if shell_type.initialized():
            protect(shell_type.instance())
            return
        initialise = shell_type.init_magics

        @functools.wraps(initialise)
        def initialise_and_protect(shell: Any) -> None:
            initialise(shell)
            protect(shell)

        shell_type.init_magics = initialise_and_protect

    import_hooks.after_import("IPython.core.interactiveshell", watch_shells)


def protect(shell: Any) -> None:
    """oversub must have started. Does nothing the second time."""
    # Python gives signals to the main thread alone.
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and not hasattr(shell, "_oversub_guard"):
        shell._oversub_guard = _Guard(shell)


class _Guard:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # We may be inside a cell that began before us.
        self._in_cell = self._is_users_code(sys._getframe())
        native.set_in_cell(self._in_cell)
        native.set_kernel_threads(_kernel_threads())
        signal.signal(_SIGNAL, self._interrupt)
        native.run_cells_here(_SIGNAL)

        self._run_code, shell.run_code = shell.run_code, self.run_code
        self._show_traceback, shell.showtraceback = shell.showtraceback, self.show_traceback
        shell.events.register("pre_execute", self._before_cell)
        shell.events.register("post_execute", self._after_cell)

    async def run_code(self, *arguments: Any, **keywords: Any) -> Any:
        with self._refusals(allowed=True):
            return await self._run_code(*arguments, **keywords)

    def show_traceback(self, *arguments: Any, **keywords: Any) -> None:
        with self._refusals(allowed=False):
            error = sys.exc_info()[1]
            if error and _is_out_of_memory(error) and (reason := native.take_failure()):
                self._explain(error, reason)
                # IPython keeps the traceback, and with it locals that no `del` could reach.
                for each in _with_causes(error):
                    traceback.clear_frames(each.__traceback__)
                    _leave_out_our_handler(each.__traceback__)
            self._show_traceback(*arguments, **keywords)

    def _before_cell(self) -> None:
        native.set_kernel_threads(_kernel_threads())
        native.take_failure()
        native.grant(_ROOM_FOR_A_CELL)

    def _after_cell(self) -> None:
        if not self._is_users_code(sys._getframe()):
            self._in_cell = False
            native.set_in_cell(False)

    @contextlib.contextmanager
    def _refusals(self, *, allowed: bool) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self._in_cell = self._in_cell, allowed
        native.set_in_cell(allowed)
        try:
            yield
        finally:
            self._in_cell = before
            native.set_in_cell(before)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._is_users_code(frame) and native.cell_must_fail():
            native.grant(_ROOM_TO_UNWIND)
            raise MemoryError

    def _is_users_code(self, frame: FrameType | None) -> bool:
        while frame and frame.f_globals is not self._shell.user_global_ns:
            frame = frame.f_back
        return frame is not None

    def _explain(self, error: BaseException, reason: str) -> None:
        text = f"oversub: {reason}.\n{_CURE}: %oversub host_budget=SIZE"
        if type(error) is MemoryError and not error.args:
            error.args = (text,)
        elif sys.version_info >= (3, 11):
            error.add_note(text)
        else:
            print(text, file=sys.stderr)


def _leave_out_our_handler(entry: TracebackType | None) -> None:
    while entry and entry.tb_next:
        if entry.tb_next.tb_frame.f_code is _Guard._interrupt.__code__:
            entry.tb_next = None
        entry = entry.tb_next


def _with_causes(error: BaseException) -> list[BaseException]:
    errors = [error]
    while (cause := errors[-1].__cause__ or errors[-1].__context__) and cause not in errors:
        errors.append(cause)
    return errors


def _is_out_of_memory(error: BaseException) -> bool:
    """PyTorch raises RuntimeError, and C++ libraries whatever they turn bad_alloc into."""
    return any(
        isinstance(each, MemoryError) or "alloc" in str(each) for each in _with_causes(error)
    )


def _kernel_threads() -> list[int]:
    threads = [
        thread.native_id
        for thread in threading.enumerate()
        for code in (type(thread), getattr(thread, "_target", None))
        if thread.native_id and (getattr(code, "__module__", "") or "").startswith(_KERNEL_PACKAGES)
    ]
    # ZeroMQ's threads abort the process if they are refused memory.
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_bytes().startswith(b"ZMQbg"):
                threads.append(int(task.name))
    return threads
