"""Finds profiles, and merges each with those that it extends."""

import os
from pathlib import Path

from oversub.config.setting_types import read_path
from oversub.config.settings import Given
from oversub.config.wording import closest, listed, printable, quoted
from oversub.errors import SettingError

MOST_FILES = 32
"""For one profile and all that it extends, counting a file each time that it is named."""

_SHIPPED = Path(__file__).with_name("shipped")
_SUFFIXES = (".yaml", ".yml")


def named() -> dict[str, Path]:
    """Profiles by name. One of the user's takes the place of a shipped one."""
    return dict(sorted((_named_in(_SHIPPED) | _users_own()).items()))


def describe(path: Path) -> str:
    """The profile's description, or what is wrong with it."""
    from oversub.config.profiles.document import read_profile

    try:
        return read_profile(path, "profile").description
    except SettingError as error:
        return f"(unusable) {error}"


def load_default() -> dict[str, Given]:
    # The shipped default sets nothing, which spares most runs the import of a YAML parser.
    return load("default", "profile") if "default" in _users_own() else {}


def load(reference: str, origin: str) -> dict[str, Given]:
    """The settings of the profile with this name or path. `origin` says who asks for it."""
    from oversub.config.profiles.document import read_profile

    values: dict[str, Given] = {}
    files_read = 0

    def merge(reference: str, origin: str, chain: list[Path]) -> None:
        nonlocal files_read
        try:
            path = _find(reference, chain[-1] if chain else None)
        except SettingError as error:
            raise SettingError(f"{origin}: {error}") from None
        if any(_same_file(path, earlier) for earlier in chain):
            cycle = " -> ".join(printable(each.name) for each in [*chain, path])
            raise SettingError(
                f"{origin}: the profiles form a cycle, {cycle}; remove {quoted(reference)} here"
            )
        files_read += 1
        if files_read > MOST_FILES:
            raise SettingError(
                f"{origin}: a profile may draw on {MOST_FILES} files at most; merge some of them"
            )
        profile = read_profile(path, origin)
        for base in profile.extends:
            merge(base.value, base.origin, [*chain, path])
        values.update(profile.values)

    merge(reference, origin, [])
    return values


def _find(reference: str, extended_by: Path | None) -> Path:
    folder = extended_by.parent if extended_by else Path()
    name = reference.strip().lower()
    if "/" in name or name.endswith(_SUFFIXES):
        return read_path(reference, folder)
    known = named()
    if name in known:
        # The user's desktop.yaml can build on the shipped profile whose place it takes.
        if extended_by and _same_file(known[name], extended_by):
            return _named_in(_SHIPPED).get(name, known[name])
        return known[name]
    if os.path.isfile(folder / reference):
        return read_path(reference, folder)
    files = [reference + suffix for suffix in _SUFFIXES]
    guess = next((file for file in files if os.path.isfile(folder / file)), closest(name, known))
    fix = f"did you mean {guess}?" if guess else f"give a file, or {listed(known)}"
    raise SettingError(f"there is no profile {quoted(reference)}; {printable(fix)}")


def _same_file(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _users_own() -> dict[str, Path]:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return _named_in(Path(config, "oversub", "profiles")) if os.path.isabs(config) else {}


def _named_in(folder: Path) -> dict[str, Path]:
    try:
        paths = sorted(folder.iterdir(), reverse=True)  # So that x.yaml wins over x.yml.
    except OSError:
        return {}
    return {
        path.stem.lower(): path
        for path in paths
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
    }
