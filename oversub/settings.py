"""Every setting, declared once. Flags, keywords, variables, profile keys and docs follow."""

# ruff: noqa: RUF009  (_declare returns a dataclass field)

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from oversub.errors import SettingError
from oversub.setting_types import (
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
from oversub.sizes import MIB, Budget
from oversub.wording import closest, listed, quoted

_PREFIX = "OVERSUB_"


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
        "Automatic: paged, or managed if the driver is too old for that.",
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
        return _PREFIX + self.name.upper()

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

_OPTIONS = {**DECLARED, PROFILE.name: PROFILE}
# Variables that resemble any other setting belong to scripts that work, and only get a warning.
_NEAR_MISS_STOPS = (
    *("host_budget", "device_budget", "spill_budget", "spill_dir", "memory", "quiet", "profile"),
    *("host_headroom", "device_headroom", "placement", "overflow", "chunk_size", "prefetch"),
    *("stall_timeout", "grace_period", "torture"),
)
NOT_WHEN_OBSERVING = ("host_budget", "device_budget", "spill_budget", "spill_dir", "budget_name")
FLAGS = {name: each for name, each in _OPTIONS.items() if each.has_flag}


class Launch(NamedTuple):
    """What `oversub run` settled before the program began."""

    flags: dict[str, Given]
    profile: dict[str, Given]
    """Read once: the file may be a pipe, or relative to a folder that the program leaves."""

    @classmethod
    def from_flags(cls, values: Mapping[str, str]) -> "Launch":
        flags = {name: FLAGS[name].read(value, FLAGS[name].flag) for name, value in values.items()}
        _refuse_contradictions(flags)
        return cls(flags, _from_profile((_from_variables() | flags).get(PROFILE.name)))

    def to_json(self) -> list[dict[str, list[str]]]:
        return [_written(self.flags), _written(self.profile)]

    @classmethod
    def from_json(cls, layers: list[dict[str, list[str]]]) -> "Launch":
        return cls(*map(_read, layers))


class Inherited(NamedTuple):
    """What was in force in the parent process."""

    values: dict[str, Given]
    """Whatever this process is given for itself beats them."""
    flags: dict[str, Given]
    variables: dict[str, str]
    """Those that `values` accounts for. Read again, a relative path could lead elsewhere."""

    @classmethod
    def of(cls, in_force: Settings) -> "Inherited":
        defaults = Settings()
        changed = [name for name in DECLARED if getattr(in_force, name) != getattr(defaults, name)]
        names = [each.variable for each in _OPTIONS.values()]
        return cls(
            {name: Given(getattr(in_force, name), "the parent process") for name in changed},
            {name: given for name, given in _flags().items() if name in DECLARED},
            {name: os.environ[name] for name in names if name in os.environ},
        )

    def to_json(self) -> dict[str, Any]:
        layers = {"values": _written(self.values), "flags": _written(self.flags)}
        return {**layers, "variables": self.variables}

    @classmethod
    def from_json(cls, parts: Mapping[str, Any]) -> "Inherited":
        return cls(_read(parts["values"]), _read(parts["flags"]), parts["variables"])


def _written(layer: dict[str, Given]) -> dict[str, list[str]]:
    return {name: [_OPTIONS[name].type.write(v), origin] for name, (v, origin) in layer.items()}


def _read(layer: dict[str, list[str]]) -> dict[str, Given]:
    return {name: _OPTIONS[name].read(text, origin) for name, (text, origin) in layer.items()}


_launch: Launch | None = None
_inherited: Inherited | None = None


def adopt(launch: Launch) -> None:
    """Make the command line count in every later `resolve` of this process."""
    global _launch
    _launch = launch


def inherit(inherited: Inherited) -> None:
    """Make the parent's settings count in every later `resolve` of this process."""
    global _inherited
    _inherited = inherited


def resolve(**keywords: object) -> Settings:
    """Flags beat keywords, then come variables, the profile and defaults. None is "not given"."""
    return Settings(**{name: given.value for name, given in explain(**keywords).items()})


def explain(**keywords: object) -> dict[str, Given]:
    """The value and origin of every setting, as `resolve` would find them."""
    flags = _flags()
    given = _from_variables() | _from_keywords(keywords) | flags
    if _launch and (PROFILE.name in flags or keywords.get(PROFILE.name) is None):
        profile = _launch.profile
    else:
        profile = _from_profile(given.get(PROFILE.name))
    given = (_inherited.values if _inherited else {}) | profile | given
    return {
        name: given.get(name) or each.read(each.default, "default")
        for name, each in DECLARED.items()
    }


def of_parent() -> Settings:
    """The defaults, if there is no parent under oversub."""
    values = _inherited.values if _inherited else {}
    return Settings(**{name: given.value for name, given in values.items()})


def _flags() -> dict[str, Given]:
    source = _launch or _inherited
    return source.flags if source else {}


def _refuse_contradictions(layer: dict[str, Given]) -> None:
    if "observe" not in layer or not layer["observe"].value:
        return
    for name in NOT_WHEN_OBSERVING:
        if name in layer and layer[name].value is not None:
            raise SettingError(
                f"{layer['observe'].origin} moves nothing and applies no budget, so "
                f"{layer[name].origin} would have no effect; leave one of the two out"
            )


def _from_profile(reference: Given | None) -> dict[str, Given]:
    if reference is None and _inherited:
        return {}
    from oversub import profiles  # Profiles are read against the declarations above.

    if reference is None:
        return profiles.load_default()
    return profiles.load(reference.value, reference.origin)


def _from_keywords(keywords: Mapping[str, object]) -> dict[str, Given]:
    for name in keywords:
        if name not in _OPTIONS:
            guess = closest(name.lower(), _OPTIONS)
            fix = f"did you mean {guess}?" if guess else f"use {listed(_OPTIONS)}"
            raise SettingError(f"there is no setting {quoted(name)}; {fix}")
    given = {
        name: _OPTIONS[name].read(value, name)
        for name, value in keywords.items()
        if value is not None
    }
    _refuse_contradictions(given)
    return given


def _from_variables() -> dict[str, Given]:
    # A mistyped limit must not pass for no limit.
    for mistake in _near_misses(_NEAR_MISS_STOPS):
        raise SettingError(mistake)
    accounted_for = _inherited.variables if _inherited else {}
    return {
        name: each.read(text, each.variable)
        for name, each in _OPTIONS.items()
        if (text := os.environ.get(each.variable, "")).strip()
        if text != accounted_for.get(each.variable)
    }


def doubtful_variables() -> list[str]:
    """A warning for each variable that looks like a setting and is none."""
    return _near_misses(_OPTIONS)


def _near_misses(names: Collection[str]) -> list[str]:
    known = {each.variable for each in _OPTIONS.values()}
    return [
        f"there is no variable {quoted(variable)}; did you mean {_PREFIX}{guess.upper()}?"
        for variable, text in os.environ.items()
        if variable.upper().startswith(_PREFIX) and text.strip() and variable not in known
        if (guess := closest(variable[len(_PREFIX) :].lower(), names, likeness=0.88))
    ]
