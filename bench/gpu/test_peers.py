"""Other ways to run the workloads, given the same limits. They run before test_workloads.py,
which holds the jobs to their times. Only oversub's Dask plugin has a target of its own."""

import statistics
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec

import pytest
import watch
from report import PeerResult
from runs import Run, failure
from workloads import (
    DEFAULT,
    DIFFUSION,
    EXPERTS,
    FINE_TUNING,
    LORA,
    PRODUCT,
    PROGRAMS,
    SLOW_PEERS,
    VARYING_EXPERTS,
    WORKLOADS,
)


@dataclass(frozen=True)
class Peer:
    """A program that prints `warmup` times as it sets up and warms up, and then once a step.

    Its step is the whole of the workload's, so that no time is extrapolated.
    """

    key: str
    tool: str
    workload: str
    needs: str
    command: str
    steps: int
    warmup: int = 1
    group: str = DEFAULT
    variables: tuple[tuple[str, str], ...] = ()
    note: str = ""
    counts_cache: bool = False
    ends_with_checksum: bool = False
    rival: str | None = None  # for one that runs under oversub: the key of the peer it must beat

    @property
    def name(self):
        return f"{self.key}-{self.workload}"


def rival_of(job, key, tool, needs, command):
    """It takes the job's own steps, so that it prints what the plain run does."""
    command = f"peers/{command}".replace("STEPS", str(job.warmup + job.steps))
    # With fixed segments, PyTorch would lose some of the budget between them.
    variables = (("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),)
    return Peer(key, tool, job.name, needs, command, job.steps, job.warmup, job.group, variables)


PINNED = "peers/all_pinned.py {programs}/"
DASK = "peers/dask_cuda_arrays.py %d %s {device} {host} {folder}"
PEERS = [
    rival_of(
        LORA,
        "swapping",
        "block swapping by hand",
        "peft",
        "block_swapping.py STEPS --budget {device}",
    ),
    rival_of(
        FINE_TUNING,
        "fsdp",
        "FSDP2 with CPU offload",
        "transformers",
        "fsdp_offload.py STEPS {device}",
    ),
    rival_of(
        DIFFUSION,
        "diffusers",
        "diffusers' group offloading",
        "diffusers",
        "group_offloading.py STEPS {device}",
    ),
    rival_of(PRODUCT, "cublas_xt", "cuBLASXt", "torch", "cublas_xt.py STEPS"),
    *(
        rival_of(
            job,
            "expert_cache",
            "an expert cache by hand",
            "transformers",
            " ".join(["expert_cache.py STEPS --budget {device}", *job.arguments]),
        )
        for job in (EXPERTS, VARYING_EXPERTS)
    ),
    Peer("pinned", "all pinned", "update", "cupy", PINNED + "update_in_place.py 4", steps=3),
    Peer(
        "pinned",
        "all pinned",
        "matmul",
        "cupy",
        PINNED + "matmul_chain.py 2",
        steps=1,
        group=SLOW_PEERS,
    ),
    Peer(
        "accelerate",
        "Accelerate",
        "llama",
        "accelerate",
        "llama_generate.py 2 --offload {device} {host}",
        steps=1,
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
        group=SLOW_PEERS,
    ),
]
for workload, kind, steps in (("update", "update", 5), ("repeated_sum", "sum", 3)):
    alone = Peer("dask", "Dask-CUDA", workload, "dask_cuda", DASK % (1, kind), steps=1)
    alone = replace(alone, ends_with_checksum=True, group=SLOW_PEERS)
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
    result = PeerResult(peer.name, peer.tool, peer.workload, peer.note, group=peer.group)
    report.peers.append(result)
    if not find_spec(peer.needs):
        result.installed = False
        conclude(result)
        pytest.skip(f"{peer.needs} is not installed")
    workload = next(workload for workload in WORKLOADS if workload.name == peer.workload)
    # The whole cluster is under `oversub run`, so that its client and scheduler count too.
    flags = workload.flags(spill_dir) if peer.rival else None
    variables = report.settings if peer.rival else dict(peer.variables)
    limit = 3 * time_limit  # some peers are far slower than oversub
    peaks = watch.Peaks(cache=peer.counts_cache)
    try:
        with (
            tempfile.TemporaryDirectory(dir=spill_dir, ignore_cleanup_errors=True) as folder,
            Run(command_of(peer, workload, folder), result.record, limit, flags, variables) as run,
        ):
            for _ in range(peer.warmup):
                run.step()
            with peaks:  # only now: what a peer takes to set up is not held against it
                for _ in range(peer.steps):
                    run.step()
            if peer.ends_with_checksum:
                run.allow(time_limit)
                run.step()
        result.seconds = statistics.median(result.record.seconds[peer.warmup :][: peer.steps])
        result.device_peak, result.host_peak = peaks.device, peaks.host
        if peer.rival:
            result.judge(workload, report, f"{peer.rival}-{workload.name}")
    except Exception as error:
        result.problems.append(failure(error, result.record))
    peaks.await_release()
    conclude(result)
