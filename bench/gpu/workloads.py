"""What is measured, and the least time that each workload could take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from links import Links

MIB = 2**20
GIB = 2**30
PROGRAMS = Path(__file__).parent.parent / "programs"

# Each group has its own part of the published page. Only the first runs without `--all`.
GROUPS = "default", "variants", "operations", "disk", "slow_peers", "jax"
DEFAULT, VARIANTS, OPERATIONS, DISK, SLOW_PEERS, JAX = GROUPS
FLOOR, PLAIN, PEER, SECONDS = "floor", "plain", "peer", "s"
SETTLING_TARGET = 3  # the step by which a loop must run within 10% of its steady time


@dataclass(frozen=True)
class Workload:
    """A program that takes a count of steps, and prints once a step and once more at its end.

    It may print "ready" first, so that its set-up is timed apart from its first step.
    """

    name: str
    program: str
    target: float | None  # the time allowed, as a multiple of `against`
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
    against: str = FLOOR  # or PLAIN, its fastest PEER, SECONDS, or an earlier workload's name
    closing_print: bool = True
    # An untimed run comes first, or only the plain one would pay for compiling kernels.
    rehearsed: bool = False
    uneven: bool = False  # its steps differ by design, so the time is their mean
    slow: bool = False  # it gets three times the time limit
    group: str = DEFAULT
    title: str = ""  # of one that is in the headline table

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
    def checks_peers(self) -> bool:
        """Its peers take the same steps, and must print the same."""
        return self.against == PEER or self.group == OPERATIONS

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
        if self.against in (PLAIN, SECONDS):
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


def _llama_matrices(width: int, inner: int, layers: int, key_width: int = 1024) -> int:
    """Their elements, with the embedding's and the head's."""
    return width * (2 * 32000 + layers * (2 * width + 2 * key_width + 3 * inner))


LLAMA_WEIGHTS = 2 * _llama_matrices(3072, 8192, 27)


def _job(name: str, program: str, title: str, target: float = 1, **rest: Any) -> Workload:
    budgets = {"device_budget": int(3.1 * GIB), "host_budget": 12 * GIB}
    return Workload(name, program, target, warmup=5, steps=7, title=title, **budgets, **rest)


# Attention's backward pass adds in no fixed order, so training needs the wider tolerance.
LORA = _job(
    "lora",
    "lora_training.py",
    "a LoRA step on a Llama of 5.4 GiB",
    against=PEER,
    data=LLAMA_WEIGHTS,
    reads=2,
    tolerance=3e-4,
)
FINE_TUNING = _job(
    "fine_tuning",
    "fine_tuning.py",
    "a step of full fine-tuning, 4.9 GiB of weights and state",
    against=PEER,
    data=12 * _llama_matrices(2048, 5632, 6, key_width=2048),  # the weights and AdamW's state
    writes=1,
    tolerance=3e-4,
)
DIFFUSION = _job(
    "diffusion",
    "diffusion_transformer.py",
    "a step of a diffusion transformer of 5 GiB",
    against=PEER,
    data=2 * 24 * 12 * 3072**2,
    tolerance=1e-4,
)
GRAPH = _job(
    "graph", "graph_replay.py", "one CUDA graph through 5 GiB", 1.3, data=5 * GIB, tolerance=1e-4
)
JAX_ADAM = _job(
    "jax_adam",
    "jax_adam.py",
    "",
    3,
    data=6 * GIB,
    writes=1,
    tolerance=1e-3,  # each run chooses its kernels by timing them
    group=JAX,
)
ADAMW = Workload(
    "adamw_fused",
    "adamw_training.py",
    2,
    warmup=3,
    steps=5,
    data=5 * GIB,
    writes=1,
    arguments=("--fused",),
    tolerance=1e-4,
)


def _variant(job: Workload, name: str, arguments: str, **changes: Any) -> Workload:
    """The job in another form than the published one. It must be right, and has no target."""
    usual = {"target": None, "against": FLOOR, "group": VARIANTS, "title": "", "steps": 6}
    words = tuple(arguments.split())
    return replace(job, name=f"{job.name}_{name}", arguments=words, **usual | changes)


def _operation(name: str, target: float, **changes: Any) -> Workload:
    """One call whose operands exceed the GPU, in PyTorch or, if its name says so, in CuPy."""
    program = "large_cupy_operation.py" if name.startswith("cupy_") else "large_operation.py"
    job = _job(name, program, "", target, data=6 * GIB, group=OPERATIONS)
    usual = {"against": PLAIN, "tolerance": 1e-4, "warmup": 3, "steps": 3}
    return replace(job, **usual | {"arguments": (name.removeprefix("cupy_"),)} | changes)


def _long_context(name: str, arguments: tuple[str, ...], writes: int) -> Workload:
    budgets = {"device_budget": GIB, "host_budget": 3 * GIB}
    job = Workload(name, "long_context.py", 1.5, warmup=2, steps=2, data=10 * GIB, **budgets)
    return replace(job, arguments=arguments, writes=writes, slow=True, group=OPERATIONS)


PRODUCT = _operation("product_float32", 1.15)
EXPERTS = _operation(
    "experts", 1.5, program="mixture_of_experts.py", data=12 * 64 * 9 * MIB, arguments=(), warmup=4
)
VARYING_EXPERTS = replace(EXPERTS, name="experts_varying", arguments=("--vary",))


WORKLOADS = [
    LORA,
    FINE_TUNING,
    DIFFUSION,
    GRAPH,
    _variant(
        GRAPH,
        "spilled",
        "",
        device_budget=GIB,
        host_budget=3 * GIB,
        steps=2,
        warmup=2,
        group=DEFAULT,
    ),
    Workload(
        "llama",
        "llama_generate.py",
        1.1,
        warmup=2,
        steps=3,
        data=LLAMA_WEIGHTS,
        reads=8,  # each token reads all the weights
        title="8 tokens from a Llama of 5.4 GiB",
    ),
    Workload(
        "update",
        "update_in_place.py",
        1.15,
        warmup=4,
        steps=7,
        data=6 * GIB,
        writes=1,
        title="update 6 GiB of CuPy arrays in place",
    ),
    Workload("matmul", "matmul_chain.py", 1.1, warmup=2, steps=3, data=6 * GIB, tolerance=1e-4),
    ADAMW,
    replace(ADAMW, name="adamw_foreach", target=1.3, against=ADAMW.name, arguments=()),
    Workload("tiny_operations", "tiny_operations.py", 1.03, warmup=3, steps=120),
    Workload(
        "small_training",
        "small_training.py",
        1.02,
        warmup=3,
        steps=120,
        tolerance=1e-3,
        title="small training steps that fit",
    ),
    _variant(FINE_TUNING, "varying_lengths", "--vary-lengths", uneven=True),
    _variant(FINE_TUNING, "accumulating", "--accumulate 2"),
    _variant(FINE_TUNING, "evaluating", "--evaluate-every 2", uneven=True),
    _variant(FINE_TUNING, "compiled", "--compile", slow=True),
    _variant(
        LORA,
        "wider",
        "--width 4096 --layers 16 --batch 2 --deterministic",
        tolerance=0,
        data=2 * _llama_matrices(4096, 11008, 16),
    ),
    _variant(
        LORA,
        "tenfold",
        "--width 6144 --layers 73 --deterministic",
        tolerance=0,
        data=2 * _llama_matrices(6144, 16384, 73),
        device_budget=20 * GIB,
        host_budget=60 * GIB,
        warmup=3,
        steps=3,
        slow=True,
    ),
    JAX_ADAM,
    _variant(JAX_ADAM, "copying", "--copy", group=JAX),
    _variant(JAX_ADAM, "fits", "", group=JAX, device_budget=16 * GIB, steps=30),
    replace(JAX_ADAM, name="flax", program="flax_training.py", data=int(4.3 * GIB), slow=True),
    PRODUCT,
    _operation("cupy_product_float32", 1.15),
    _operation("product_bfloat16", 1.3, against=FLOOR, tolerance=1e-3),
    _operation("attention", 1.5, tolerance=1e-3),
    _operation("convolution", 2),
    _operation("cupy_filter", 2),
    *(_operation(name, 0.55, against=SECONDS) for name in ("sort", "cupy_sort")),
    *(_operation(name, 0.22, against=SECONDS) for name in ("fft", "cupy_fft")),
    *(_operation(name, 5) for name in ("embedding", "cupy_embedding")),
    EXPERTS,
    VARYING_EXPERTS,
    _long_context("kv_cache", (), writes=1),
    _long_context("kv_cache_static", ("--static",), writes=0),
    Workload("repeated_sum", "repeated_sum.py", 1.3, warmup=2, steps=3, data=12 * GIB, group=DISK),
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
        against=PLAIN,
        closing_print=False,
        slow=True,
        group=DISK,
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
            against=PLAIN if size == 10 else FLOOR,
            rehearsed=True,
            slow=True,
            group=DISK,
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
