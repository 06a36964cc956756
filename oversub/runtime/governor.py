"""The thread that keeps the host and spill limits in step with the machine.

It senses (`machine`), decides (`limits`) and tells the native ledger. Every Python process of a
budget (`budget`) has one. Keeping to the limits is native work, because this thread stops
whenever C code holds the GIL.
"""

import _thread
import contextlib
import gc
import os
from collections.abc import Callable

# By name, so that a program's mocks are not called from the governor's thread.
from os import fsencode, statvfs
from pathlib import Path
from time import monotonic, thread_time

from oversub._native import PeriodicThread, attribution
from oversub._native import host as native
from oversub.config.settings import Settings
from oversub.config.sizes import MIB, format_size
from oversub.errors import OversubError, SettingError
from oversub.runtime import budget, host_arrays, limits
from oversub.runtime.machine import Machine

_TICK = 0.25
_TICK_WHILE_A_NEIGHBOUR_GROWS = 0.05
# A task waits this many times as long as it ran, so each costs 0.25% of a core at most.
_IDLE_RATIO = 400
_OOM_SCORE_ADJ = 500
_NO_THREAD = "cannot start a thread; check ulimit -u and ulimit -v"


class _PeriodicTask:
    """Work that is repeated every `period` seconds, or less often if it is costly."""

    def __init__(self, work: Callable[[], None], period: float) -> None:
        self._work = work
        self._period = period
        self._due = 0.0

    def run_if_due(self, now: float) -> None:
        if now >= self._due:
            start = thread_time()
            self._work()
            cost = thread_time() - start
            self._due = now + min(max(self._period, _IDLE_RATIO * cost), 30 * self._period)


class Governor:
    """`root` is where /proc and the cgroup mounts are looked for."""

    def __init__(
        self,
        settings: Settings,
        spill_dir: Path | None,
        *,
        root: Path = Path("/"),
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._settings = settings
        self._spill_dir = spill_dir
        self._root = root
        self._clock = clock
        self._machine = Machine(root)
        self._reading = self._machine.read()
        self._read_at = clock()
        self._contention = 0.0
        self._shortages = native.usage().shortages
        self._pressure_callbacks: list[Callable[[], object]] = []
        self._relieved_at = -float("inf")
        self._tasks = [
            _PeriodicTask(self._machine.find_limits, period=2),
            _PeriodicTask(self._set_spill_limit, period=1),
        ]
        self._budget: budget.SharedBudget | None = None
        self._unnamed_budget = os.environ.get(budget.VARIABLE)
        self._lock = _thread.allocate_lock()
        self._thread: PeriodicThread | None = None
        self._has_failed = False

    def start(self, inherited: bool = False) -> None:
        """Join a budget, set the limits, then keep them current. `inherited` says that the settings
        are a parent's, and so are no reason to complain."""
        with self._lock:
            self._join(self._settings, inherited)
            self._put_in_force(self._settings)
        self._raise_oom_score()
        if not native.start_watchdog():
            raise OversubError(_NO_THREAD)
        host_arrays.attach(self._spill_dir)
        if not self._start_thread():
            raise OversubError(_NO_THREAD)

    def update(self, settings: Settings) -> None:
        """Put new settings in force, or raise OversubError and keep the old ones. A new size is for
        all of the budget's processes, and a new name moves this one to that budget."""
        with self._lock:
            if self._budget is None:
                self._require_working_room(settings)
            elif settings.budget_name != self._settings.budget_name:
                self._join(settings, inherited=False)
            else:
                self._resize(self._budget, settings)
            self._put_in_force(settings)

    def stop(self) -> None:
        """Stop watching. The limits stay as they are."""
        thread, self._thread = self._thread, None
        if thread and thread.stop():
            native.stop_watchdog()

    def resume_in_child(self) -> None:
        """Call it after a fork, which leaves the thread behind."""
        self._lock = _thread.allocate_lock()
        if self._thread:
            native.watch_this_fork()
            # With no thread of its own, it follows the limits that the other governors set.
            self._start_thread()

    @property
    def limitation(self) -> str | None:
        """Why the budget is not shared with children, if it is not."""
        return self._budget.limitation if self._budget else None

    def on_pressure(self, callback: Callable[[], object]) -> None:
        """Have `callback` called on the governor's thread when host memory is short, to empty a
        pool. It is called once a second at most, and must not use `threading`."""
        self._pressure_callbacks.append(callback)

    def tick(self) -> None:
        """One round of sensing, deciding and acting."""
        with self._lock:
            for task in self._tasks:
                task.run_if_due(self._clock())
            self._sense()
            self._set_host_limits()
        self._relieve_pressure()
        attribution.warn_of_stalls_if_due()

    def _start_thread(self) -> bool:
        try:
            self._thread = PeriodicThread(self._watch, _TICK, gc)
        except RuntimeError:
            return False
        return True

    def _watch(self) -> float:
        """Returns the seconds until the next call."""
        try:
            before = native.usage().host.limit
            self.tick()
            if native.usage().host.limit < before - before // 500:
                return _TICK_WHILE_A_NEIGHBOUR_GROWS
        except (MemoryError, OSError):
            pass  # The program's shortage of memory or descriptors is ours too, and passes.
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                native.alert(f"the limits cannot follow the machine's free memory: {error!r}")
        return _TICK

    def _join(self, settings: Settings, inherited: bool) -> None:
        shared = budget.open_budget(settings.budget_name, self._unnamed_budget)
        try:
            sizes = shared.sizes()
            if not inherited:
                agreed = {name: size or getattr(settings, name) for name, size in sizes.items()}
                sets_size = agreed["host_budget"] != sizes["host_budget"]
                self._require_working_room(
                    budget.with_sizes(settings, agreed), shared.fixed_elsewhere() * sets_size
                )
            shared.join(settings, inherited=inherited)
        except BaseException:
            shared.close()
            raise
        self._budget = shared
        self._unnamed_budget = self._unnamed_budget if budget.name_of(shared.path) else shared.path

    def _resize(self, shared: budget.SharedBudget, settings: Settings) -> None:
        asked = {name: getattr(settings, name) for name in budget.SIZES}
        new = {name: size for name, size in asked.items() if size != getattr(self._settings, name)}
        if "host_budget" in new or settings.host_headroom != self._settings.host_headroom:
            resized = budget.with_sizes(settings, shared.sizes() | new)
            self._require_working_room(resized, shared.fixed_elsewhere())
        shared.resize(new)

    def _put_in_force(self, settings: Settings) -> None:
        self._settings = settings
        self._set_host_limits()
        self._set_spill_limit()

    def _in_force(self) -> Settings:
        return self._budget.in_force(self._settings) if self._budget else self._settings

    def _decide(self, settings: Settings, held: native.Holdings) -> limits.HostLimits:
        return limits.host_limits(
            settings,
            self._reading,
            limits.Held(
                held.anonymous, held.swapped, held.pinned, held.movable, held.charged_to_cgroup
            ),
            self._contention,
        )

    def _require_working_room(self, settings: Settings, fixed_elsewhere: int = 0) -> None:
        self._sense()
        held = native.observe(ask_others=False)
        _require_working_room(self._decide(settings, held), held.own_fixed + fixed_elsewhere)

    def _sense(self) -> None:
        reading, now = self._machine.read(), self._clock()
        self._contention = limits.next_contention(
            self._contention, self._reading, reading, now - self._read_at
        )
        self._reading, self._read_at = reading, now

    def _set_host_limits(self) -> None:
        decided = self._decide(self._in_force(), native.observe(ask_others=False))
        native.set_host_limits(
            decided.limit,
            decided.signal_at,
            decided.end_at,
            self._settings.grace_period,
            fsencode(decided.cause),
        )

    def _set_spill_limit(self) -> None:
        if self._spill_dir is None:
            native.set_spill_limit(0, "--spill-dir", False)
            return
        # If the folder has gone, the files in it are still open, and the last limit stands.
        with contextlib.suppress(OSError):
            disk = statvfs(self._spill_dir)
            free, reserved = disk.f_bavail * disk.f_frsize, native.usage().spill.used
            settings = self._in_force()
            limit = limits.spill_limit(settings, free, reserved)
            as_asked = settings.spill_budget is not None and limit < free + reserved
            cause = "--spill-budget" if as_asked else "the disk's free space"
            native.set_spill_limit(limit, cause, True)

    def _relieve_pressure(self) -> None:
        shortages, now = native.usage().shortages, self._clock()
        if shortages == self._shortages or now < self._relieved_at + 1:
            return
        self._shortages, self._relieved_at = shortages, now
        for callback in list(self._pressure_callbacks):
            try:
                callback()
            except MemoryError:
                continue
            except Exception as error:
                self._pressure_callbacks.remove(callback)
                native.alert(f"cannot empty a memory pool: {error!r}")

    def _raise_oom_score(self) -> None:
        """Pinned chunks are in no RSS, so the kernel would otherwise kill another process."""
        path = self._root / "proc/self/oom_score_adj"
        with contextlib.suppress(OSError, ValueError):
            if int(path.read_bytes()) < _OOM_SCORE_ADJ:
                path.write_bytes(b"%d" % _OOM_SCORE_ADJ)


def _require_working_room(decided: limits.HostLimits, unmovable: int) -> None:
    needed = unmovable + limits.WORKING_ROOM
    if decided.limit >= needed:
        return
    holds = f"the program holds {format_size(unmovable)} already"
    if decided.cause == "--host-budget":
        raise SettingError(
            f"a host budget of {format_size(decided.limit)} is too small: {holds}; "
            f"raise --host-budget to {needed // MIB + 8}M or more"
        )
    raise SettingError(
        f"{decided.cause} leaves {format_size(decided.limit)}, which is too little: {holds} "
        f"and needs {format_size(needed)}; free some memory, or lower OVERSUB_HOST_HEADROOM"
    )
