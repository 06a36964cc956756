"""Every setting, declared once. Flags, keywords, variables, profile keys and docs follow."""

# ruff: noqa: RUF009  (_declare returns a dataclass field)

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from oversub.config.setting_types import (
    Choice,
    Folder,
    Name,
    OrAuto,
    OrOff,
    OutputFile,
    ProfileReference,
    Seconds,
    SettingType,
    Size,
    SizeInSteps,
    SizeOrShare,
    Switch,
)
from oversub.config.sizes import MIB, Budget
from oversub.errors import SettingError

PREFIX = "OVERSUB_"


def _declare(type: SettingType[Any], default: str, help: str, *, flag: bool = False) -> Any:
    metadata = {"type": type, "default": default, "help": help, "has_flag": flag}
    return field(default=type.read(default, Path()), metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings in force. None is automatic."""

    host_budget: Budget | None = _declare(
        OrAuto(SizeOrShare(least=MIB)),
        "auto",
        "RAM that the program and its children may hold together. "
        "Automatic: what is available, less headroom.",
        flag=True,
    )
    device_budget: Budget | None = _declare(
        OrAuto(SizeOrShare(least=16 * MIB)),
        "auto",
        "Memory that oversub may hold on the GPU. Automatic: what is free, less headroom.",
        flag=True,
    )
    spill_budget: Budget | None = _declare(
        OrAuto(SizeOrShare()),
        "auto",
        "Disk space for what fits in neither; 0 turns spilling to disk off. "
        "Automatic: most of what is free.",
        flag=True,
    )
    spill_dir: Path | None = _declare(
        OrAuto(Folder()),
        "auto",
        "Folder for the spill file. Automatic: the first local disk among "
        "$SLURM_TMPDIR, $TMPDIR, /var/tmp and the user's cache folder.",
        flag=True,
    )
    memory: Literal["auto", "paged", "managed"] = _declare(
        Choice("auto", "paged", "managed"),
        "auto",
        "The kind of memory behind GPU allocations. "
        "Automatic: paged, or managed on a driver from before CUDA 12.",
        flag=True,
    )
    budget_name: str | None = _declare(
        OrOff(Name()),
        "off",
        "Share the budgets with your other launches that give this name.",
        flag=True,
    )
    trace: Path | None = _declare(
        OrOff(OutputFile()),
        "off",
        "Record allocations, moves and stalls in this file, for oversub report and oversub tune.",
        flag=True,
    )
    observe: bool = _declare(
        Switch(),
        "false",
        "Only watch: move nothing, apply no budget, and say at exit where the memory went.",
        flag=True,
    )
    quiet: bool = _declare(
        Switch(),
        "false",
        "Print errors only: no notices, and no summary at exit.",
        flag=True,
    )
    host_headroom: Budget | None = _declare(
        OrAuto(SizeOrShare()),
        "auto",
        "RAM left available to the rest of the machine.",
    )
    device_headroom: Budget | None = _declare(
        OrAuto(SizeOrShare()),
        "auto",
        "GPU memory that an automatic device budget leaves free.",
    )
    placement: Literal["adaptive", "static"] = _declare(
        Choice("adaptive", "static"),
        "adaptive",
        "Whether data moves to where it is used (adaptive) or stays where it was placed (static).",
    )
    overflow: Literal["paged", "refuse"] = _declare(
        Choice("paged", "refuse"),
        "paged",
        "When managed memory has filled the host budget, whether further arrays get paged memory, "
        "which can go to disk, or are refused.",
    )
    chunk_size: int | None = _declare(
        OrAuto(SizeInSteps(step=2 * MIB, most=256 * MIB)),
        "auto",
        "The unit in which data moves between tiers. Automatic: from the device budget.",
    )
    prefetch: bool = _declare(
        Switch(),
        "true",
        "Bring data to the GPU ahead of its predicted use.",
    )
    stall_timeout: float = _declare(
        Seconds(zero_allowed=False),
        "120",
        "How long a GPU call may wait for memory, with no progress, before it fails.",
    )
    grace_period: float = _declare(
        Seconds(zero_allowed=True),
        "10",
        "How long the program may stay over its host budget before oversub ends it.",
    )
    trace_limit: int = _declare(
        Size(least=MIB),
        "256M",
        "The largest that each process's trace file may grow.",
    )
    mem_get_info: Literal["real", "budget", "capacity"] = _declare(
        Choice("real", "budget", "capacity"),
        "real",
        "What cudaMemGetInfo tells the program: the real GPU, the device budget, "
        "or the capacity of all three tiers together.",
    )
    ipc: Literal["paged", "driver"] = _declare(
        Choice("paged", "driver"),
        "paged",
        "How arrays reach another process. paged: an array is held in place once sent, and the "
        "receiver must run under oversub too. driver: any process can open it, but GPU memory is "
        "not paged.",
    )
    inherit: bool = _declare(
        Switch(),
        "true",
        "Whether the programs that this one starts run under oversub too.",
    )
    torture: bool = _declare(
        Switch(),
        "false",
        "For testing: before every launch, evict all that may be evicted.",
    )
    hide: Literal["nothing", "host_mapping", "parameter_info", "both"] = _declare(
        Choice("nothing", "host_mapping", "parameter_info", "both"),
        "nothing",
        "Do without what older drivers lack: mapping host memory for kernels, telling the sizes "
        "of kernels' parameters, or both. For testing, or for a driver in which one is faulty.",
    )

    @classmethod
    def of(cls, given: Mapping[str, "Given"]) -> "Settings":
        return cls(**{name: each.value for name, each in given.items()})

    def as_text(self) -> dict[str, str]:
        """Each value as a user would write it."""
        return {name: each.type.write(getattr(self, name)) for name, each in DECLARED.items()}


class Given(NamedTuple):
    """A setting's value, and where it came from."""

    value: Any
    origin: str


class Declaration(NamedTuple):
    name: str
    type: SettingType[Any]
    default: str
    help: str
    has_flag: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return PREFIX + self.name.upper()

    def read(self, value: object, origin: str) -> Given:
        try:
            return Given(self.type.read(self.type.text_of(value), Path()), origin)
        except SettingError as error:
            raise SettingError(f"{origin}: {error}") from None


DECLARED = {each.name: Declaration(each.name, **each.metadata) for each in fields(Settings)}


PROFILE = Declaration(
    "profile",
    ProfileReference(),
    "default",
    "A named profile, or a YAML file of settings.",
    has_flag=True,
)
"""Given like a setting, but it stands for other settings, and no profile can hold it."""

OPTIONS = {**DECLARED, PROFILE.name: PROFILE}
NOT_WHEN_OBSERVING = ("host_budget", "device_budget", "spill_budget", "spill_dir", "budget_name")
FLAGS = {name: each for name, each in OPTIONS.items() if each.has_flag}
