"""Reads one profile file, and checks its keys and values against the declared settings."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from oversub.config.profiles.flat_yaml import Entry, Mistake, read_entries
from oversub.config.setting_types import expand_variables
from oversub.config.settings import DECLARED, Given
from oversub.config.wording import closest, listed, printable, quoted
from oversub.errors import SettingError

FORMAT_VERSION = 1
LARGEST_FILE = 64 * 1024

_KEYS = ["version", "description", "extends", *DECLARED]
# Keys are compared without case and separators: host-budget, Host Budget, hostBudget.
_BY_LETTERS = {key.replace("_", ""): key for key in _KEYS}


@dataclass
class Profile:
    description: str = ""
    extends: list[Given] = field(default_factory=list)
    values: dict[str, Given] = field(default_factory=dict)


def read_profile(path: Path, origin: str) -> Profile:
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise SettingError(f"{origin}: cannot read {quoted(path)} ({error.strerror})") from None
    if len(content) > LARGEST_FILE:
        raise SettingError(
            f"{printable(path)}: a profile may hold {LARGEST_FILE // 1024} KiB at most; "
            "is this the right file?"
        )
    # What a failed copy or a failed <(command) leaves must not pass for a profile with no limits.
    if not content.strip():
        raise SettingError(
            f"{printable(path)}:1: the file is empty; if that is meant, write version: 1 in it"
        )
    try:
        return _interpret(content, path)
    except Mistake as mistake:
        raise SettingError(f"{printable(path)}:{mistake.line}: {mistake.text}") from None


def _interpret(content: bytes, path: Path) -> Profile:
    # The version comes first: a later format's keys and values are not mistakes.
    entries = []
    for entry in read_entries(content):
        if _letters(entry.key) == "version":
            _check_version(entry)
        entries.append(entry)

    # A pipe has no folder for relative paths to start from.
    folder = path.parent if os.path.isfile(path) else Path()
    profile = Profile()
    lines: dict[str, int] = {}
    for entry in entries:
        key = _known_key(entry)
        if key in lines:
            raise Mistake(
                entry.line, f"{key} is already set on line {lines[key]}; keep one of the two"
            )
        lines[key] = entry.line
        origin = f"{printable(path)}:{entry.line}"
        try:
            if key == "description":
                profile.description = " ".join(_single(entry).split())
            elif key == "extends":
                bases = [entry.value] if isinstance(entry.value, str) else entry.value or []
                profile.extends = [Given(_cleaned(base), origin) for base in bases]
            elif key != "version":
                profile.values[key] = Given(_read_setting(key, entry, folder), origin)
        except SettingError as error:
            raise Mistake(entry.line, f"{key}: {error}") from None
    return profile


def _letters(key: str) -> str:
    return "".join(char for char in key.lower() if char not in "-_ ")


def _check_version(entry: Entry) -> None:
    text = str(entry.value).strip().removesuffix(".0")
    if text == str(FORMAT_VERSION):
        return
    if text.isdecimal() and text.strip("0"):
        problem = f"this profile is in format {quoted(text)}, which needs a newer oversub"
    else:
        problem = f"the version is that of the profile format; write version: {FORMAT_VERSION}"
    raise Mistake(entry.line, problem)


def _known_key(entry: Entry) -> str:
    letters = _letters(entry.key)
    if letters in _BY_LETTERS:
        return _BY_LETTERS[letters]
    if letters == "profile":
        fix = "to build on another profile, write extends"
    elif guess := closest(letters.removeprefix("oversub"), _BY_LETTERS):
        fix = f"did you mean {_BY_LETTERS[guess]}?"
    else:
        fix = f"use {listed(_KEYS)}"
    raise Mistake(entry.line, f"there is no setting {quoted(entry.key)}; {fix}")


def _read_setting(key: str, entry: Entry, folder: Path) -> object:
    declared = DECLARED[key]
    if entry.value is None:
        raise SettingError(
            f"YAML reads this as no value; write one (the default is {declared.default}), "
            "or remove the line"
        )
    return declared.type.read(_cleaned(_single(entry)), folder)


def _single(entry: Entry) -> str:
    if isinstance(entry.value, list):
        raise SettingError("this takes one value, not a list")
    return entry.value or ""


def _cleaned(text: str) -> str:
    """Almost any text is a valid path, so damage to a value has to be looked for."""
    text = text.strip()
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise SettingError(f"{quoted(text)} has bytes that are not text; save the file as UTF-8")
    if text.startswith(tuple("\u2018\u2019\u201a\u201c\u201d\u201e\u00ab")):
        raise SettingError(f"{quoted(text)} is in typographic quotes; use straight ones, or none")
    if "\n" in text:
        raise SettingError(
            f"{quoted(text)} runs over several lines; start every key in the same column"
        )
    return expand_variables(text)
