"""Has a nanny start its workers with oversub's malloc, and never kill them for their size."""

import asyncio
import contextlib
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

from distributed import Nanny, NannyPlugin
from distributed.utils import get_mp_context

import oversub
from oversub.dask.worker import PluginConfig
from oversub.errors import OversubError
from oversub.runtime import host_arrays

_SPAWN_POLL = 0.005


class NannyPart(NannyPlugin):  # type: ignore[misc]
    """Without `config` it only prepares for a restart, and Dask stays in charge."""

    def __init__(self, config: PluginConfig | None) -> None:
        self._config = config

    def setup(self, nanny: Nanny) -> None:
        is_under_oversub = oversub.stats().host.limit > 0
        if not is_under_oversub and (method := get_mp_context().get_start_method()) != "spawn":
            raise OversubError(
                f"a worker made by {method} cannot be given oversub's malloc; set Dask's "
                "distributed.worker.multiprocessing-method to spawn, or use `oversub run`"
            )
        if not isinstance(nanny.instantiate, _Starter):
            nanny.instantiate = nanny.handlers["instantiate"] = _Starter(nanny)
        if self._config:
            if is_under_oversub:  # Else this launch would have its budget, and its workers another.
                oversub.start(budget_name=self._config.budget_name())
            nanny.memory_manager.memory_terminate_fraction = math.inf


class _Starter:
    """Stands in for `Nanny.instantiate`, through which every start and restart goes."""

    __name__ = "instantiate"

    def __init__(self, nanny: Nanny) -> None:
        self._nanny = nanny
        self._instantiate = nanny.instantiate
        self._terminate_fraction = nanny.memory_manager.memory_terminate_fraction

    async def __call__(self) -> Any:
        nanny = self._nanny
        if not any(isinstance(each, NannyPart) for each in nanny.plugins.values()):
            # Only now, since the worker that ran when the plugin was removed kept oversub.
            nanny.memory_manager.memory_terminate_fraction = self._terminate_fraction
            return await self._instantiate()
        with _preloading() as variables:
            # The worker applies these once it runs, so that its own children are not preloaded.
            for name in variables:
                nanny.env.setdefault(name, os.environ.get(name, ""))
            starting = asyncio.ensure_future(self._instantiate())
            try:
                while not starting.done() and not nanny.pid:
                    await asyncio.wait([starting], timeout=_SPAWN_POLL)
            except asyncio.CancelledError:
                starting.cancel()
                raise
        return await starting


_lock = threading.Lock()
_spawning = 0


@contextlib.contextmanager
def _preloading() -> Iterator[list[str]]:
    """multiprocessing can only pass on this process's environment. With a LocalCluster that is the
    user's own, so it is changed for no longer than it takes to spawn, and os.environ not at all."""
    global _spawning
    preload = host_arrays.launch_environment(os.environ)
    # The worker imports the user's script, and so perhaps Arrow, before oversub starts.
    changes = {"ARROW_DEFAULT_MEMORY_POOL": os.environ.get("ARROW_DEFAULT_MEMORY_POOL", "system")}
    changes |= preload
    with _lock:
        _spawning += 1
        for name, value in changes.items():
            os.putenv(name, value)
    try:
        yield list(preload)
    finally:
        with _lock:
            _spawning -= 1
            for name in () if _spawning else changes:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)
