"""Other ways to run the workloads, given the same limits. They are reported, and only oversub's
Dask plugin has a target."""

import statistics
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec

import pytest
import watch
from report import PeerResult
from runs import Run, failure
from workloads import PROGRAMS, WORKLOADS


@dataclass(frozen=True)
class Peer:
    """A program that prints once after its set-up and warm-up, and then once a step.

    Its step is the whole of the workload's, so that no time is extrapolated.
    """

    key: str
    tool: str
    workload: str
    needs: str
    command: str
    steps: int
    note: str = ""
    counts_cache: bool = False
    ends_with_checksum: bool = False
    rival: str | None = None  # for one that runs under oversub: the key of the peer it must beat

    @property
    def name(self):
        return f"{self.key}-{self.workload}"


PINNED = "peers/all_pinned.py {programs}/"
DASK = "peers/dask_cuda_arrays.py %d %s {device} {host} {folder}"
PEERS = [
    Peer("pinned", "all pinned", "update", "cupy", PINNED + "update_in_place.py 4", steps=3),
    Peer("pinned", "all pinned", "matmul", "cupy", PINNED + "matmul_chain.py 2", steps=1),
    Peer(
        "accelerate",
        "Accelerate",
        "llama",
        "accelerate",
        "llama_generate.py 3 --offload {device} {host}",
        steps=2,
    ),
    Peer(
        "memmap",
        "numpy.memmap",
        "repeated_sum",
        "cupy",
        "peers/memmap_sum.py 2 {folder}",
        steps=2,
        note="nothing limits its page cache, which the RAM peak includes",
        counts_cache=True,
    ),
]
for workload, kind, steps in (("update", "update", 5), ("repeated_sum", "sum", 3)):
    alone = Peer("dask", "Dask-CUDA", workload, "dask_cuda", DASK % (1, kind), steps=1)
    alone = replace(alone, ends_with_checksum=True)
    plugin = replace(alone, key="dask_plugin", tool="Dask + oversub", rival=alone.key, steps=steps)
    PEERS += [alone, replace(plugin, command=DASK % (steps, kind) + " plugin")]


def command_of(peer, workload, folder):
    limits = {"device": workload.device_budget, "host": workload.host_budget}
    program, *arguments = (
        word.format(programs=PROGRAMS, folder=folder, **limits) for word in peer.command.split()
    )
    return [str(PROGRAMS / program), *arguments]


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("peer", PEERS, ids=lambda peer: peer.name)
def test_peer(peer, report, spill_dir, time_limit, conclude):
    result = PeerResult(peer.name, peer.tool, peer.workload, peer.note)
    report.peers.append(result)
    if not find_spec(peer.needs):
        result.installed = False
        conclude(result)
        pytest.skip(f"{peer.needs} is not installed")
    workload = next(workload for workload in WORKLOADS if workload.name == peer.workload)
    # The whole cluster is under `oversub run`, so that its client and scheduler count too.
    oversub = (workload.flags(spill_dir), report.settings) if peer.rival else ()
    limit = 3 * time_limit  # some peers are far slower than oversub
    peaks = watch.Peaks(cache=peer.counts_cache)
    try:
        with (
            tempfile.TemporaryDirectory(dir=spill_dir, ignore_cleanup_errors=True) as folder,
            Run(command_of(peer, workload, folder), result.record, limit, *oversub) as run,
        ):
            run.step()
            with peaks:  # only now: what a peer takes to set up is not held against it
                for _ in range(peer.steps):
                    run.step()
            if peer.ends_with_checksum:
                run.allow(time_limit)
                run.step()
        result.seconds = statistics.median(result.record.seconds[1:][: peer.steps])
        result.device_peak, result.host_peak = peaks.device, peaks.host
        if peer.rival:
            result.judge(workload, report, f"{peer.rival}-{workload.name}")
    except Exception as error:
        result.problems.append(failure(error, result.record))
    peaks.await_release()
    conclude(result)
