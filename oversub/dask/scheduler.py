"""The plugin that users register. It lives in the scheduler, which alone sees every worker, and so
can look at them all before it changes any."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.core import clean_exception
from distributed.protocol import Serialized, deserialize
from distributed.protocol.pickle import dumps

from oversub.config import resolution
from oversub.config.wording import printable
from oversub.dask.nanny import NannyPart
from oversub.dask.worker import PluginConfig, WorkerPart, examine, start_oversub
from oversub.errors import OversubError

NAME = "oversub"
_RESTART_TIMEOUT = 120
_WORKERS_NAMED = 3


class Plugin(SchedulerPlugin):  # type: ignore[misc]
    """`client.register_plugin(Plugin(host_budget="12G"))` runs every worker, now and later, under
    oversub. Those on one host share its budgets, and Dask stops spilling, pausing and killing them.

    Takes the settings of `oversub.start`. Register it again to change some; the others stay as they
    were. Workers that `oversub run` did not start are restarted, so they must hold no data yet.
    """

    name = NAME

    def __init__(self, **settings: object) -> None:
        # A profile may be a file that only the workers have.
        resolution.resolve(**{name: v for name, v in settings.items() if name != "profile"})
        self.settings = {name: value for name, value in settings.items() if value is not None}

    async def start(self, scheduler: Scheduler) -> None:
        earlier = _registered(scheduler)
        if earlier:
            self.settings = earlier.settings | self.settings
        config = PluginConfig(self.settings, default_name=f"dask-{scheduler.id}")
        await _check(scheduler, config)
        try:
            await _enable(scheduler, config)
        except Exception:
            if not earlier:
                await _disable(scheduler)
            raise
        _forget(scheduler)
        _answer_removals(scheduler)
        _allow_large_inputs(scheduler)
        for worker in scheduler.workers:
            self.add_worker(scheduler, worker)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        scheduler.workers[worker].extra[NAME] = True


def _allow_large_inputs(scheduler: Scheduler) -> None:
    """The scheduler refuses a task whose inputs pass its worker's limit, unless that is 0.

    It is 0 only for that test, since adaptive scaling goes by the same limit.
    """
    usual = type(scheduler)._add_to_processing

    def add_to_processing(task: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        limit = worker.memory_limit
        if worker.extra.get(NAME):
            worker.memory_limit = 0
        try:
            return usual(scheduler, task, worker, *args, **kwargs)
        finally:
            worker.memory_limit = limit

    scheduler._add_to_processing = add_to_processing


async def _check(scheduler: Scheduler, config: PluginConfig) -> list[str]:
    """The workers that must restart. Raises OversubError if any cannot comply."""
    must_restart = await _ask(scheduler, examine, config)
    return [worker for worker, answer in must_restart.items() if answer]


async def _enable(scheduler: Scheduler, config: PluginConfig) -> None:
    """Dask's management of memory is turned off last, so an earlier failure leaves it on."""
    if NAME not in scheduler.nanny_plugins:
        await _register(scheduler.register_nanny_plugin, NannyPart(None))
    # Again, for the workers that were starting: registration has waited for them.
    restart = {"op": "restart", "timeout": _RESTART_TIMEOUT, "reason": "oversub-plugin"}
    replies = await _send(scheduler, restart, await _check(scheduler, config), nanny=True)
    _raise_for({worker: f"no restart: {_text(r)}" for worker, r in replies.items() if r != "OK"})
    await _ask(scheduler, start_oversub, config)
    await _register(scheduler.register_nanny_plugin, NannyPart(config))
    await _register(scheduler.register_worker_plugin, WorkerPart(config))


async def _register(register: Callable[..., Awaitable[Any]], part: object) -> None:
    _raise_for(_failures(await register(None, dumps(part), NAME, idempotent=False)))


async def _disable(scheduler: Scheduler) -> None:
    if NAME in scheduler.worker_plugins:
        await scheduler.unregister_worker_plugin(None, NAME)
    if NAME in scheduler.nanny_plugins:
        await scheduler.unregister_nanny_plugin(None, NAME)


def _registered(scheduler: Scheduler) -> Plugin | None:
    return next((each for each in scheduler.plugins.values() if isinstance(each, Plugin)), None)


def _forget(scheduler: Scheduler) -> None:
    for name in [name for name, each in scheduler.plugins.items() if isinstance(each, Plugin)]:
        scheduler.remove_plugin(name)


def _answer_removals(scheduler: Scheduler) -> None:
    """Dask does not tell a scheduler plugin of its removal. Removing any part removes all."""

    def answer(usual: Callable[[str], Awaitable[Any]]) -> Callable[[str], Awaitable[Any]]:
        async def unregister(name: str) -> Any:
            ours = _registered(scheduler)
            if not ours or (name != NAME and scheduler.plugins.get(name) is not ours):
                return await usual(name)
            _forget(scheduler)
            await _disable(scheduler)
            return {}

        return unregister

    scheduler.handlers.update(
        unregister_scheduler_plugin=answer(scheduler.unregister_scheduler_plugin),
        unregister_worker_plugin=answer(lambda n: scheduler.unregister_worker_plugin(None, n)),
        unregister_nanny_plugin=answer(lambda n: scheduler.unregister_nanny_plugin(None, n)),
    )


async def _ask(
    scheduler: Scheduler, function: Callable[..., Any], config: PluginConfig
) -> dict[str, Any]:
    """What `function` returns in each worker."""
    message = {"op": "run", "function": dumps(function), "args": dumps((config,))}
    replies = await _send(scheduler, message, list(scheduler.workers))
    # A worker that has left meanwhile is no obstacle.
    replies = {worker: reply for worker, reply in replies.items() if worker in scheduler.workers}
    _raise_for(_failures(replies))
    return {worker: _unpacked(reply["result"]) for worker, reply in replies.items()}


async def _send(
    scheduler: Scheduler, message: dict[str, Any], workers: Collection[str], *, nanny: bool = False
) -> dict[str, Any]:
    replies = scheduler.broadcast(msg=message, workers=workers, nanny=nanny, on_error="return")
    return dict(await replies)


def _unpacked(value: Any) -> Any:
    """The scheduler leaves what it receives as it came."""
    return deserialize(value.header, value.frames) if isinstance(value, Serialized) else value


def _failures(replies: Mapping[str, Any]) -> dict[str, str]:
    return {
        worker: _text(reply)
        for worker, reply in replies.items()
        if isinstance(reply, Exception) or reply["status"] != "OK"
    }


def _text(reply: Any) -> str:
    if not isinstance(reply, Mapping):
        return str(reply)
    _, error, _ = clean_exception(_unpacked(reply["exception"]))
    return str(error) if isinstance(error, OversubError) else str(reply["exception_text"])


def _raise_for(failures: Mapping[str, str]) -> None:
    if not failures:
        return
    by_cause: dict[str, list[str]] = {}
    for worker, cause in sorted(failures.items()):
        by_cause.setdefault(cause, []).append(worker)
    lines = [f"{_some_of(workers)}: {printable(cause)}" for cause, workers in by_cause.items()]
    raise OversubError("\n".join(["the plugin was not registered", *lines]))


def _some_of(workers: list[str]) -> str:
    rest = len(workers) - _WORKERS_NAMED
    return ", ".join(workers[:_WORKERS_NAMED]) + (f" and {rest} more" if rest > 0 else "")
