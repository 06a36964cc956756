"""Runs in the guest: each scenario that is named, under plain Python and under `oversub run`."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

JOB = Path(__file__).with_name("job.py")
CGROUP = Path("/sys/fs/cgroup")
LAUNCHERS = {"plain": [sys.executable], "oversub": [sys.executable, "-m", "oversub", "run"]}

# Takes a number of MiB for each line that it reads, at a pace that an emulated disk can match.
NEIGHBOUR = """
import hashlib, sys, time
held = []
for line in sys.stdin:
    for _ in range(int(line) // 4):
        held.append(b"x" * (4 << 20))
        hashlib.md5(held[-1])
        time.sleep(0.15)
    print("done", flush=True)
"""


def oom_kills():
    return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])


def start(command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen(command, **pipes, **options)


def ask(process, line):
    with contextlib.suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), f"{line}\n".encode())
    return process.stdout.readline().strip()


def run(launcher, mib, neighbour_mib=0, program=JOB, **options):
    before, started = oom_kills(), time.monotonic()
    with start([sys.executable, "-S", "-c", NEIGHBOUR]) as bystander:
        ask(bystander, 16)
        with start([*launcher, program, str(mib)], **options) as job:
            job.stdout.readline()
            ask(bystander, neighbour_mib)
            answer = ask(job, "")
        return {
            "mib": mib,
            "answer": answer,
            "status": job.returncode,
            "oom_kills": oom_kills() - before,
            "bystander_alive": ask(bystander, 0) == "done",
            "seconds": round(time.monotonic() - started),
        }


def whole_machine(launcher):
    return run(launcher, 576)


def container(launcher):
    """The limit is on the parent of the job's cgroup, and the disk is behind an overlay."""
    if not (CGROUP / "pod").exists():
        (CGROUP / "cgroup.subtree_control").write_text("+memory")
        (CGROUP / "pod/job").mkdir(parents=True)
        (CGROUP / "pod/memory.max").write_text("224M")
        for name in ("lower", "upper", "work", "merged"):
            os.mkdir(f"/var/tmp/{name}")
        layers = "lowerdir=/var/tmp/lower,upperdir=/var/tmp/upper,workdir=/var/tmp/work"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "o", "/var/tmp/merged"], check=True)
    enter = ["sh", "-c", f'echo $$ > {CGROUP}/pod/job/cgroup.procs && exec "$@"', "sh"]
    return run([*enter, *launcher], 320, env=os.environ | {"TMPDIR": "/var/tmp/merged"})


def growing_neighbour(launcher):
    return run(launcher, 256, neighbour_mib=208)


def three_workers(launcher):
    return run(launcher, 576, program=JOB.with_name("workers_job.py"))


if __name__ == "__main__":
    for scenario in (globals()[name] for name in sys.argv[1:]):
        for name, launcher in LAUNCHERS.items():
            print("RESULT", json.dumps([scenario.__name__, name, scenario(launcher)]), flush=True)
