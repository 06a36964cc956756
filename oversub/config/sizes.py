"""Sizes as people write them: 12G and 12GiB are binary, 12GB is decimal, 75% is of a limit."""

import re
from dataclasses import dataclass
from decimal import Context, Decimal

from oversub.config.wording import quoted
from oversub.errors import SettingError

MIB = 1 << 20
GIB = 1 << 30

# Leaves the native 64-bit counters room to add sizes together.
LARGEST_SIZE = 1 << 60

_PREFIXES = "KMGTP"
_UNITS = {"": 1, "B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, start=1)
    for suffix, base in [("", 1024), ("I", 1024), ("IB", 1024), ("B", 1000)]
}
_QUANTITY = re.compile(
    r"(?P<sign>[-+\N{MINUS SIGN}]?)\s*"
    r"(?P<number>(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?)"
    r"\s*(?P<unit>[A-Za-z]*|%)"
)
# The program may have given the thread's own context a low precision.
_ARITHMETIC = Context(prec=28)


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a fraction of a limit that is known only later."""

    size: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        if (self.size is None) == (self.fraction is None):
            raise ValueError("a budget has either a size or a fraction")

    def of(self, limit: int) -> int:
        """The budget in bytes. A size stands as it is, even above `limit`."""
        if self.size is not None:
            return self.size
        return int(_ARITHMETIC.multiply(Decimal(str(self.fraction)), limit))

    def __str__(self) -> str:
        """Text that `parse_budget` reads back as the same budget."""
        if self.size is not None:
            return spell_size(self.size)
        percent = _ARITHMETIC.multiply(Decimal(str(self.fraction)), 100)
        return f"{percent.normalize(_ARITHMETIC):f}%"


def parse_budget(text: str) -> Budget:
    """Read a size or a percentage."""
    number, unit = _split(text)
    if unit != "%":
        return Budget(size=parse_size(text))
    if number > 100:
        raise SettingError(f"{quoted(text)} is more than all there is; write 100% or less")
    return Budget(fraction=float(_ARITHMETIC.divide(number, 100)))


def parse_size(text: str) -> int:
    """Read a size in bytes, rounded down."""
    number, unit = _split(text)
    if unit == "%":
        raise SettingError(f"{quoted(text)} is a percentage; write a size such as 32M")
    if unit.upper() not in _UNITS:
        guess = unit[0].upper() if unit[0].upper() in _PREFIXES else "G"
        raise SettingError(
            f"{quoted(text)} has an unknown unit; did you mean {number}{guess}? "
            "The units are K, M, G, T and P, with or without iB or B"
        )
    # Nobody means a budget of twelve bytes.
    if not unit and 0 < number < MIB:
        guess = f"{(number * 100).normalize():f}% or " if number < 1 else ""
        guess += f"{number.normalize():f}{'G' if number < 256 else 'M'}"
        raise SettingError(f"{quoted(text)} has no unit, so it is bytes; did you mean {guess}?")
    size = int(_ARITHMETIC.multiply(number, _UNITS[unit.upper()]))
    if size > LARGEST_SIZE:
        raise SettingError(f"{quoted(text)} is more than the largest size, 1024P")
    return size


def _split(text: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        if re.search(r"[0-9],[0-9]", text):
            fix = "write decimals with a point and no thousands separator, such as 1.5G"
        else:
            fix = "write a number and a unit, such as 12G, 512M or 75%"
        raise SettingError(f"{quoted(text)} is not a size; {fix}")
    if match["sign"] not in ("", "+"):
        raise SettingError(f"{quoted(text)} is negative; leave out the minus sign")
    return Decimal(match["number"]), match["unit"]


def spell_size(size: int) -> str:
    """The exact size as one would type it: 12G, 1536M, 12GB."""
    if size == 0:
        return "0"
    units = [prefix + suffix for prefix in _PREFIXES for suffix in ("", "B")] + ["B"]
    unit = max((unit for unit in units if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]}{unit}"


def format_size(size: int) -> str:
    """A rounded size for messages, in the native code's form: 512 MiB, 1.50 GiB."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    unit = f"{_PREFIXES[power - 1]}iB" if power else "B"
    return f"{size / 1024**power:.{0 if power < 3 else 2}f} {unit}"
