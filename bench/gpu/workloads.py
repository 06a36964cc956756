"""What is measured, and the least time that each workload could take."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from links import Links

MIB = 2**20
GIB = 2**30
PROGRAMS = Path(__file__).parent.parent / "programs"


@dataclass(frozen=True)
class Workload:
    """A program that takes a count of steps, and prints once a step and once more at its end."""

    name: str
    program: str
    target: float  # the time allowed, as a multiple of the floor
    warmup: int
    steps: int
    data: int = 0  # bytes that one pass goes through; 0 for work that fits
    reads: int = 1  # passes in a step that read the data
    writes: int = 0  # passes in a step that change it
    arguments: tuple[str, ...] = ()
    tolerance: float = 1e-6  # relative, for the fractions it prints; integers must be equal
    device_budget: int = 2 * GIB
    host_budget: int = 6 * GIB
    # The time is the whole process's, and `reads` and `writes` count the passes of all its steps.
    start_to_exit: bool = False
    against_plain: bool = False  # the target is a multiple of the plain time, whatever the links
    closing_print: bool = True
    # An untimed run comes first, or only the plain one would pay for compiling kernels.
    rehearsed: bool = False

    @property
    def prints(self) -> int:
        return self.warmup + self.steps + self.closing_print

    @property
    def command(self) -> list[str]:
        return [str(PROGRAMS / self.program), str(self.warmup + self.steps), *self.arguments]

    def flags(self, spill_dir: Path) -> list[str]:
        """For `oversub run`."""
        return [
            *("--device-budget", str(self.device_budget)),
            *("--host-budget", str(self.host_budget)),
            *("--spill-dir", str(spill_dir)),
            *("--memory", "paged"),
        ]

    @property
    def fits(self) -> bool:
        return self.data <= self.device_budget

    def crossing(self) -> dict[str, int]:
        """Bytes that must cross each link in a step: the data, less the budgets above the link."""
        past_device = max(0, self.data - self.device_budget)
        past_host = max(0, past_device - self.host_budget)
        return {
            "to_device": past_device * self.reads,
            "to_host": past_device * self.writes,
            "from_spill": past_host * self.reads,
            "to_spill": past_host * self.writes,
        }

    def floor(self, plain_seconds: float, links: Links) -> tuple[float, str]:
        """The slowest of the plain run, the bus and the disk, and which of them that is."""
        if self.against_plain:
            return plain_seconds, "plain"
        crossing = self.crossing()
        both_ways = min(crossing["to_device"], crossing["to_host"])
        bus = (
            both_ways / links.both_ways
            + (crossing["to_device"] - both_ways) / links.to_device
            + (crossing["to_host"] - both_ways) / links.to_host
        )
        disk = crossing["from_spill"] / links.disk_read + crossing["to_spill"] / links.disk_write
        return max((plain_seconds, "plain"), (bus, "bus"), (disk, "disk"))


LLAMA_WEIGHTS = 2 * 2_914_685_952

WORKLOADS = [
    Workload("tiny_operations", "tiny_operations.py", 1.03, warmup=3, steps=120),
    Workload("small_training", "small_training.py", 1.03, warmup=3, steps=120, tolerance=1e-3),
    Workload("update", "update_in_place.py", 1.3, warmup=4, steps=7, data=6 * GIB, writes=1),
    Workload("matmul", "matmul_chain.py", 1.1, warmup=2, steps=3, data=6 * GIB, tolerance=1e-4),
    # Each of a step's eight tokens reads all the weights.
    Workload("llama", "llama_generate.py", 1.2, warmup=2, steps=3, data=LLAMA_WEIGHTS, reads=8),
    Workload(
        "adamw_foreach",
        "adamw_training.py",
        2,
        warmup=3,
        steps=5,
        data=5 * GIB,
        writes=1,
        tolerance=1e-4,
    ),
    Workload(
        "adamw_fused",
        "adamw_training.py",
        2,
        warmup=3,
        steps=5,
        data=5 * GIB,
        writes=1,
        arguments=("--fused",),
        tolerance=1e-4,
    ),
    Workload("repeated_sum", "repeated_sum.py", 1.3, warmup=2, steps=3, data=12 * GIB),
    Workload(
        "large_tensor",
        "large_tensor.py",
        2.5,
        warmup=0,
        steps=1,
        data=16 * 10**9,
        writes=2,
        tolerance=0,
        device_budget=4 * GIB,
        host_budget=12 * GIB,
        start_to_exit=True,
        against_plain=True,
        closing_print=False,
    ),
    # The fill writes, the squaring reads and writes, and each of the two reductions reads.
    *(
        Workload(
            f"large_array_{size}G",
            "large_array.py",
            target,
            warmup=0,
            steps=4,
            data=size * GIB,
            reads=3,
            writes=2,
            arguments=(str(size),),
            tolerance=1e-4,
            start_to_exit=True,
            against_plain=size == 10,
            rehearsed=True,
        )
        for size, target in ((10, 4), (20, 1.5))
    ),
]

SMALL_BUDGET = 512 * MIB


def _against_static(name: str, program: str, times_budget: float, **rest: Any) -> Workload:
    data = int(times_budget * SMALL_BUDGET)
    return Workload(name, program, 1.1, data=data, device_budget=SMALL_BUDGET, **rest)


# Smaller data takes more passes, so that each run is timed for about as long.
SWEEP = [
    _against_static(
        f"sweep_{times:g}x",
        "size_sweep.py",
        times,
        warmup=2,
        steps=40 if times < 1 else 4,
        arguments=(str(round(times * 10)), str(passes)),
    )
    for times, passes in ((0.5, 30), (0.9, 20), (1.1, 20), (1.5, 8), (2, 4), (4, 2), (8, 1))
]
IRREGULAR = [
    _against_static("skewed_access", "skewed_access.py", 2.5, warmup=1, steps=12, tolerance=1e-5),
    _against_static("changing_shapes", "changing_shapes.py", 2, warmup=1, steps=12, tolerance=1e-5),
    _against_static("phase_change", "phase_change.py", 2.5, warmup=1, steps=11),
    _against_static("conjugate_gradients", "conjugate_gradients.py", 2.25, warmup=1, steps=8),
    _against_static("convnet", "convnet_training.py", 2.25, warmup=2, steps=4, tolerance=1e-3),
]
NO_CLIFF = SWEEP + IRREGULAR
