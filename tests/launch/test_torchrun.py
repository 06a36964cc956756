"""`oversub run -- torchrun` with DDP gives the plain run's losses, inside one budget."""

import json
import shutil
import socket
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

TRAINING = Path(__file__).with_name("ddp_training.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def train(run, tmp_path):
    """Returns each rank's report, and what was said. Plain if there are no flags."""
    pytest.importorskip("torch")
    tool = shutil.which("torchrun", path=sysconfig.get_path("scripts"))
    torchrun = [tool] if tool else [sys.executable, "-m", "torch.distributed.run"]

    def train(ranks, job, *flags):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        options = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
        launcher = [sys.executable, "-m", "oversub", "run", *flags, "--"] if flags else []
        folder = tmp_path / ("paged" if flags else "plain")
        folder.mkdir()
        command = [*launcher, *torchrun, *options, TRAINING, *job]
        outcome = run(command, cwd=folder, env=LOOPBACK, timeout=110)
        reports = [json.loads((folder / f"rank-{n}.json").read_text()) for n in range(ranks)]
        print(reports, outcome.stderr)
        return reports, outcome.stderr

    return train


def losses(reports):
    return [report["losses"] for report in reports]


@pytest.mark.timeout(240)
def test_two_ranks_hold_more_than_their_one_host_budget(train):
    job = ("gloo", "cpu", 512)
    plain, _ = train(2, job)
    reports, said = train(2, job, "--host-budget", "960M", "--spill-dir", ".")
    assert losses(reports) == losses(plain) and plain[0] != plain[1]
    for report in reports:
        assert report["host"]["limit"] == 960 and report["host"]["peak"] <= 960 * 1.05
        assert report["spill"]["peak"] > 0
    assert said.count("peak use") == 1


@pytest.mark.gpu
@pytest.mark.timeout(120)
@pytest.mark.parametrize(("ranks", "backend"), [(2, "gloo"), (1, "nccl")])
def test_ranks_page_on_one_gpu(train, ranks, backend):
    job = (backend, "cuda", 768)
    with ThreadPoolExecutor() as beside:
        plain = beside.submit(train, ranks, job)
        reports, said = train(ranks, job, "--device-budget", "512M", "--host-budget", "8G")
    assert losses(reports) == losses(plain.result()[0])
    for report in reports:
        assert report["device"]["peak"] <= 512 and report["moved_to_host"] > 0
    assert said.count("spilling GPU data to host memory") == said.count("peak use") == 1
