"""Every setting, declared once. Flags, keywords, variables, profile keys and docs follow."""

# ruff: noqa: RUF009  (_declare returns a dataclass field)

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from oversub.errors import SettingError
from oversub.setting_types import (
    Choice,
    Folder,
    OrAuto,
    Seconds,
    SettingType,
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
        "RAM that the whole process may hold. Automatic: what is available, less headroom.",
        flag=True,
    )
    device_budget: Budget | None = _declare(
        OrAuto(SizeOrShare(least=16 * MIB)),
        "auto",
        "Memory that oversub may hold on each GPU. Automatic: what is free, less headroom.",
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
    memory: Literal["auto", "paged"] = _declare(
        Choice("auto", "paged"),
        "auto",
        "The kind of memory behind GPU allocations.",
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

    def read(self, value: object, origin: str, folder: Path = Path()) -> Given:
        """Values of every Python type are read as text, so all sources share one syntax."""
        try:
            text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
            return Given(self.type.read(text, folder), origin)
        except SettingError as error:
            raise SettingError(f"{origin}: {error}") from None


DECLARED = {each.name: Declaration(each.name, **each.metadata) for each in fields(Settings)}


def resolve(**keywords: object) -> Settings:
    """Keywords beat variables, which beat defaults. None means "not given"."""
    given = _from_variables() | _from_keywords(keywords)
    return Settings(**{name: each.value for name, each in given.items()})


def _from_keywords(keywords: Mapping[str, object]) -> dict[str, Given]:
    for name in keywords:
        if name not in DECLARED:
            guess = closest(name.lower(), DECLARED)
            fix = f"did you mean {guess}?" if guess else f"use {listed(DECLARED)}"
            raise SettingError(f"there is no setting {quoted(name)}; {fix}")
    return {
        name: DECLARED[name].read(value, name)
        for name, value in keywords.items()
        if value is not None
    }


def _from_variables() -> dict[str, Given]:
    known = {each.variable: each for each in DECLARED.values()}
    given = {}
    for variable, text in os.environ.items():
        if not variable.upper().startswith(_PREFIX) or not text.strip():
            continue
        if variable in known:
            given[known[variable].name] = known[variable].read(text, variable)
        # A mistyped limit must not pass for no limit. Names unlike any setting are not ours.
        elif guess := closest(variable[len(_PREFIX) :].lower(), DECLARED, likeness=0.88):
            raise SettingError(
                f"there is no variable {quoted(variable)}; did you mean {_PREFIX}{guess.upper()}?"
            )
    return given
