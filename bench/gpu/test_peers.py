"""Other ways to run the workloads, given the same limits. They are reported, and have no target."""

import statistics
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import watch
from report import PeerResult
from runs import Run, failure
from workloads import PROGRAMS, WORKLOADS


@dataclass(frozen=True)
class Peer:
    """A program that prints once after its set-up and warm-up, and then once a step."""

    key: str
    tool: str
    workload: str
    needs: str
    command: str
    steps: int
    parts: int = 1  # how many of its steps make one of the workload's
    note: str = ""
    counts_cache: bool = False

    @property
    def name(self):
        return f"{self.key}-{self.workload}"


PINNED = "peers/all_pinned.py {programs}/"
DASK = "peers/dask_cuda_arrays.py 1 %s {device} {host} {folder}"
PEERS = [
    Peer("pinned", "all pinned", "update", "cupy", PINNED + "update_in_place.py 4", steps=3),
    Peer(
        "pinned",
        "all pinned",
        "matmul",
        "cupy",
        PINNED + "matmul_chain.py 2 1",
        steps=1,
        parts=24,
        note="one product of the 24, its time x 24; the peaks are that product's",
    ),
    Peer(
        "accelerate",
        "Accelerate",
        "llama",
        "accelerate",
        "llama_generate.py 3 --tokens 2 --offload {device} {host}",
        steps=2,
        parts=4,
        note="two tokens of the eight, their time x 4",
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
    Peer("dask", "Dask-CUDA", "update", "dask_cuda", DASK % "update", steps=1),
    Peer("dask", "Dask-CUDA", "repeated_sum", "dask_cuda", DASK % "sum", steps=1),
]


def command_of(peer, folder):
    workload = next(workload for workload in WORKLOADS if workload.name == peer.workload)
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
    peaks = watch.Peaks(cache=peer.counts_cache)
    try:
        with (
            tempfile.TemporaryDirectory(dir=spill_dir, ignore_cleanup_errors=True) as folder,
            Run(command_of(peer, folder), result.record, time_limit) as run,
        ):
            run.step()
            with peaks:  # only now: what a peer takes to set up is not held against it
                for _ in range(peer.steps):
                    run.step()
        result.seconds = peer.parts * statistics.median(result.record.seconds[1:])
        result.device_peak, result.host_peak = peaks.device, peaks.host
    except Exception as error:
        result.problems.append(failure(error, result.record))
    peaks.await_release()
    conclude(result)
