"""Finds the settings in force, from flags, keywords, variables, a profile and a parent process."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from oversub.config.settings import (
    DECLARED,
    FLAGS,
    NOT_WHEN_OBSERVING,
    OPTIONS,
    PREFIX,
    PROFILE,
    Given,
    Settings,
)
from oversub.config.wording import closest, listed, quoted
from oversub.errors import SettingError

# Variables that resemble any other setting belong to scripts that work, and only get a warning.
_NEAR_MISS_STOPS = (
    *("host_budget", "device_budget", "spill_budget", "spill_dir", "memory", "quiet", "profile"),
    *("host_headroom", "device_headroom", "placement", "overflow", "chunk_size", "prefetch"),
    *("stall_timeout", "grace_period", "torture"),
)


class Preset(NamedTuple):
    """Settings that `oversub run`, or a parent process, settled before the program began."""

    flags: dict[str, Given]
    values: dict[str, Given]
    """A launch's profile, or what the parent had in force. Variables and keywords beat them."""
    variables: dict[str, str]
    """Those that `values` accounts for. Read again, a relative path could lead elsewhere."""

    @classmethod
    def for_launch(cls, texts: Mapping[str, str]) -> "Preset":
        """Reads the profile now: it may be a pipe, or in a folder that the program leaves."""
        flags = read_flags(texts)
        _refuse_contradictions(flags)
        return cls(flags, _from_profile((_from_variables() | flags).get(PROFILE.name)), {})

    @classmethod
    def for_children(cls, in_force: Settings) -> "Preset":
        defaults = Settings()
        changed = [name for name in DECLARED if getattr(in_force, name) != getattr(defaults, name)]
        names = [each.variable for each in OPTIONS.values()]
        return cls(
            {name: given for name, given in _flags().items() if name in DECLARED},
            {name: Given(getattr(in_force, name), "the parent process") for name in changed},
            {name: os.environ[name] for name in names if name in os.environ},
        )

    def to_json(self) -> dict[str, Any]:
        layers = {"flags": _written(self.flags), "values": _written(self.values)}
        return {**layers, "variables": self.variables}

    @classmethod
    def from_json(cls, parts: Mapping[str, Any]) -> "Preset":
        return cls(_read(parts["flags"]), _read(parts["values"]), parts["variables"])


def read_flags(texts: Mapping[str, str]) -> dict[str, Given]:
    return {name: FLAGS[name].read(text, FLAGS[name].flag) for name, text in texts.items()}


def _written(layer: dict[str, Given]) -> dict[str, list[str]]:
    return {name: [OPTIONS[name].type.write(v), origin] for name, (v, origin) in layer.items()}


def _read(layer: dict[str, list[str]]) -> dict[str, Given]:
    return {name: OPTIONS[name].read(text, origin) for name, (text, origin) in layer.items()}


_launch: Preset | None = None
_inherited: Preset | None = None


def adopt(launch: Preset) -> None:
    """Make the command line count in every later `resolve` of this process."""
    global _launch
    _launch = launch


def inherit(inherited: Preset) -> None:
    """Make the parent's settings count in every later `resolve` of this process."""
    global _inherited
    _inherited = inherited


def resolve(**keywords: object) -> Settings:
    """Flags beat keywords, then come variables, the profile and defaults. None is "not given"."""
    return Settings.of(explain(**keywords))


def explain(**keywords: object) -> dict[str, Given]:
    """The value and origin of every setting, as `resolve` would find them."""
    flags = _flags()
    given = _from_variables() | _from_keywords(keywords) | flags
    if _launch and (PROFILE.name in flags or keywords.get(PROFILE.name) is None):
        profile = _launch.values
    else:
        profile = _from_profile(given.get(PROFILE.name))
    given = (_inherited.values if _inherited else {}) | profile | given
    return {
        name: given.get(name) or each.read(each.default, "default")
        for name, each in DECLARED.items()
    }


def of_parent() -> Settings:
    """The defaults, if there is no parent under oversub."""
    return Settings.of(_inherited.values if _inherited else {})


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
    from oversub.config import profiles  # A child that inherits its settings needs none.

    if reference is None:
        return profiles.load_default()
    return profiles.load(reference.value, reference.origin)


def _from_keywords(keywords: Mapping[str, object]) -> dict[str, Given]:
    for name in keywords:
        if name not in OPTIONS:
            guess = closest(name.lower(), OPTIONS)
            fix = f"did you mean {guess}?" if guess else f"use {listed(OPTIONS)}"
            raise SettingError(f"there is no setting {quoted(name)}; {fix}")
    given = {
        name: OPTIONS[name].read(value, name)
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
        for name, each in OPTIONS.items()
        if (text := os.environ.get(each.variable, "")).strip()
        if text != accounted_for.get(each.variable)
    }


def doubtful_variables() -> list[str]:
    """A warning for each variable that looks like a setting and is none."""
    return _near_misses(OPTIONS)


def _near_misses(names: Collection[str]) -> list[str]:
    known = {each.variable for each in OPTIONS.values()}
    return [
        f"there is no variable {quoted(variable)}; did you mean {PREFIX}{guess.upper()}?"
        for variable, text in os.environ.items()
        if variable.upper().startswith(PREFIX) and text.strip() and variable not in known
        if (guess := closest(variable[len(PREFIX) :].lower(), names, likeness=0.88))
    ]
