"""Ends a program whose `multiprocessing.Pool` has lost a worker to the budget.

Other pools raise an error. This one starts a new worker, and waits for the lost task for ever.
"""

import sys
from typing import Any

from oversub._native import ending


def install() -> None:
    pool = sys.modules["multiprocessing.pool"].Pool
    join_exited = getattr(pool, "_join_exited_workers", None)
    if join_exited is None:
        return

    def join_exited_workers(workers: list[Any]) -> Any:
        before = list(workers)
        any_exited = join_exited(workers)
        if any_exited and ending.just_ended_descendant() and not ending.was_asked():
            for worker in before:
                if worker.exitcode == ending.OUT_OF_MEMORY:
                    ending.ask(
                        f"process {worker.pid} was ended for lack of memory, and its "
                        "multiprocessing.Pool would wait for its task for ever"
                    )
                    break
        return any_exited

    pool._join_exited_workers = staticmethod(join_exited_workers)
