"""Real Dask clusters on loopback, and what their workers say of themselves."""

import contextlib
import logging
import math
import os
import resource
import subprocess
import sys
import time

import dask
import numpy as np
from distributed import Client, LocalCluster
from distributed.spill import SpillBuffer

MIB = 1 << 20
LOOPBACK = "127.0.0.1"
# The scheduler's and the workers' HTTP servers start even with no dashboard.
QUIET = {
    "host": LOOPBACK,
    "protocol": "tcp",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
    "silence_logs": logging.ERROR,
}


@contextlib.contextmanager
def local_client(workers, kind=LocalCluster, **options):
    options = {"threads_per_worker": 1, "local_directory": os.getcwd(), **QUIET, **options}
    with (
        # Else the cluster gives up on a worker that is between restarts at the wrong moment.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        kind(n_workers=workers, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextlib.contextmanager
def dask_worker(client, *options, launcher=()):
    """`dask worker` in a process of its own, under `oversub` if `launcher` has words for it."""
    prefix = ["-m", "oversub", *launcher] if launcher else []
    command = [sys.executable, *prefix, "-m", "dask", "worker", client.scheduler.address]
    command += ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    command += ["--nthreads", "1", "--local-directory", os.getcwd(), *options]
    path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def block(value, mib=32):
    return np.full(mib * MIB // 8, value, dtype=np.int64)


def bounds(*blocks):
    return [(int(each.min()), int(each.max())) for each in blocks]


def state(dask_worker):
    import oversub

    stats, data = oversub.stats(), dask_worker.data
    return {
        "pid": os.getpid(),
        "sent": dask_worker.transfer_outgoing_count_total,
        "tasks": len(dask_worker.state.tasks),
        "limit": stats.host.limit,
        "peak": stats.host.peak,
        "read": 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock,
        "spilled": stats.spill.used,
        "budget": os.environ.get("_OVERSUB_BUDGET"),
        "dask_spills": isinstance(data, SpillBuffer) and data.n < math.inf,
        "dask_spilled": len(data.slow) if isinstance(data, SpillBuffer) else 0,
        "preload": os.environ.get("LD_PRELOAD") or None,
    }


def ask(client, what):
    return [answer[what] for answer in client.run(state).values()]


def nannies_kill(client):
    def kills(dask_worker):
        return dask_worker.memory_manager.memory_terminate_fraction < math.inf

    return list(client.run(kills, nanny=True).values())


def pauses(client):
    events = [event for topic in client.get_events().values() for _, event in topic]
    return [each for each in events if isinstance(each, dict) and each.get("status") == "paused"]
