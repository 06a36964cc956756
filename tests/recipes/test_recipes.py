"""Runs what docs/recipes.md shows, with smaller sizes."""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support import processes
from support.outside import Watch

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).with_name("programs")
MIB = 1 << 20

pytestmark = pytest.mark.timeout(300)


def needs(*modules):
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def recipes(title, language, **sizes):
    """A section's blocks in that language, with other sizes for flags such as `host_budget`."""
    section = (ROOT / "docs/recipes.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    for name, size in sizes.items():
        section, count = re.subn(
            rf'({name.replace("_", "[-_]")}( |="))\d+G', rf"\g<1>{size}", section
        )
        assert count
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


class Kitchen:
    """A folder to run in, with `oversub` and any stand-ins first on the PATH."""

    def __init__(self, folder, on_gpu):
        self.folder = folder
        (folder / "bin").mkdir()
        self.add_command("oversub", f'exec {shlex.quote(sys.executable)} -m oversub "$@"')
        path = [str(folder / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]
        self.variables = {
            "PATH": os.pathsep.join(path),
            "OVERSUB_SHARED_DIR": folder,
            "OMP_NUM_THREADS": 1,
            "HF_HUB_OFFLINE": 1,
            **({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        }

    def add_command(self, name, script):
        (self.folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def cook(self, script, program, **variables):
        """With `program` as train.py. Returns what was said, and the peak of all its processes."""
        shutil.copy(PROGRAMS / program, self.folder / "train.py")
        environment = processes.environment("real", self.variables | variables)
        with processes.Process(["bash", "-ec", script], env=environment, cwd=self.folder) as shell:
            with Watch(lambda: tree_of(shell.popen.pid)) as watch:
                said = shell.finish(280).stderr
            print(said)
            return said, watch.peak

    def reports(self):
        return [json.loads(file.read_text()) for file in self.folder.glob("*.json")]


def tree_of(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return []


@pytest.fixture
def kitchen(tmp_path, driver):
    return Kitchen(tmp_path, on_gpu=driver == "real")


def outside_a_container(command, root):
    """What the image would run for this `docker run`, with each volume as a folder under `root`."""
    [dockerfile] = recipes("Docker", "dockerfile")
    entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    parser = argparse.ArgumentParser()
    parser.add_argument("--init", action="store_true")
    for option in ("--gpus", "--memory", "--shm-size", "-v", "-e"):
        parser.add_argument(option, action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args(shlex.split(command.replace("\\\n", "").removeprefix("docker run")))
    words = ["env", *given.e, *entry_point, *given.arguments]
    for inside in (volume.split(":")[1] for volume in given.v):
        Path(f"{root}{inside}").mkdir()
        words = [re.sub(f"(^|=){inside}$", rf"\g<1>{root}{inside}", word) for word in words]
    return shlex.join(words)


def test_docker_spills_to_its_volume(kitchen):
    command = outside_a_container(recipes("Docker", "sh")[0], kitchen.folder)
    # The variable stands in for --memory, since only tests/oom has a cgroup of its own.
    _, peak = kitchen.cook(command, "ranks.py", RANKS=1, OVERSUB_HOST_BUDGET="192M")
    [report] = kitchen.reports()
    assert str(kitchen.folder / "spill") in report["spilled_to"]
    assert peak < 1.05 * 192 * MIB


def test_docker_containers_share_a_named_budget(kitchen):
    command = outside_a_container(recipes("Docker", "sh", host_budget="256M")[1], kitchen.folder)
    _, peak = kitchen.cook(f"{command} & {command}; wait $!", "ranks.py", RANKS=2)
    first, second = kitchen.reports()
    assert first["budget"] == second["budget"]
    assert first["budget"].startswith(str(kitchen.folder / "budgets"))
    assert peak < 1.05 * 256 * MIB


def test_the_extras_that_the_recipes_install_exist():
    extras = re.findall(r"(?:oversub|/src)\[(\w+)]", (ROOT / "docs/recipes.md").read_text())
    declared = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert extras and set(extras) <= set(declared)


SRUN = """set -e
for rank in $(seq 0 $((SLURM_NTASKS_PER_NODE - 1))); do
  SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" & tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task"; done"""


def test_slurm_tasks_share_their_nodes_memory(kitchen):
    [script] = recipes("Slurm", "bash")
    tasks = int(re.search(r"#SBATCH --ntasks-per-node=(\d+)", script)[1])
    kitchen.add_command("srun", SRUN)
    (scratch := kitchen.folder / "scratch").mkdir()
    job = {"JOB_ID": 4711, "NTASKS_PER_NODE": tasks, "MEM_PER_NODE": 400, "TMPDIR": scratch}
    variables = {f"SLURM_{name}": value for name, value in job.items()}
    _, peak = kitchen.cook(script, "ranks.py", RANKS=tasks, **variables)
    reports = kitchen.reports()
    assert [report["limit"] for report in reports] == [360 * MIB] * tasks
    assert len({report["budget"] for report in reports}) == 1
    assert all(str(scratch) in report["spilled_to"] for report in reports)
    assert peak < 400 * MIB


@needs("torch")
def test_torchrun(kitchen):
    [command] = recipes("torchrun", "sh", host_budget="900M")
    loopback = {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    said, peak = kitchen.cook(command, "ddp.py", **loopback)
    first, second = kitchen.reports()
    assert first == second == pytest.approx(list(range(8)), abs=1e-3)
    assert "spilling" in said and peak < 1.05 * 900 * MIB


def train_both_ways(kitchen, command, on_gpu):
    (folder := kitchen.folder / "plain").mkdir()
    plain = Kitchen(folder, on_gpu)
    with ThreadPoolExecutor() as beside:
        plain_run = beside.submit(
            plain.cook, f"{shlex.quote(sys.executable)} train.py", "trainer.py"
        )
        said, peak = kitchen.cook(command, "trainer.py")
        plain_run.result()
    [expected], [losses] = plain.reports(), kitchen.reports()
    assert expected[0] > expected[1] > expected[2]
    assert losses == pytest.approx(expected, rel=1e-3)
    return said, peak


@needs("transformers", "accelerate")
def test_trainer(kitchen):
    [command] = recipes("Hugging Face Trainer", "sh", host_budget="700M")
    said, peak = train_both_ways(kitchen, command, on_gpu=False)
    assert "spilling" in said and peak < 1.05 * 700 * MIB


@needs("transformers", "accelerate")
@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_trainer_on_the_gpu(kitchen):
    [command] = recipes("Hugging Face Trainer", "sh", device_budget="256M", host_budget="6G")
    said, _ = train_both_ways(kitchen, command, on_gpu=True)
    assert "spilling GPU data to host memory" in said


def compute_with_dask(command, registration):
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    import oversub

    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet}
    with (
        LocalCluster(n_workers=0, **options) as cluster,
        Client(cluster) as client,
        processes.Process(
            ["bash", "-c", command], env=os.environ | {"SCHEDULER": cluster.scheduler_address}
        ),
    ):
        client.wait_for_workers(2, timeout=120)
        exec(registration, {"client": client})
        x = da.arange(2**26, chunks=2**22).persist()
        wait(x)
        assert x.sum().compute() == x.size * (x.size - 1) // 2
        with pytest.raises(MemoryError):
            client.submit(bytearray, 2**46).result()
        return list(client.run(oversub.stats).values())


@needs("distributed")
def test_dask(kitchen, run):
    [command] = recipes("Dask", "sh", host_budget="448M")
    [registration] = recipes("Dask", "python", host_budget="448M")
    local = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --local-directory ."
    command = f"{command.strip()} {local}"
    options = {"driver": "real", "env": kitchen.variables, "timeout": 280}
    stats = run(compute_with_dask, command, registration, **options).value
    assert [each.host.limit for each in stats] == [448 * MIB] * 2
    assert all(each.spill.peak for each in stats)
