"""Pieces of one-line messages that quote what a user wrote."""

from collections.abc import Iterable

_LONGEST_QUOTE = 200


def printable(text: object) -> str:
    """`text` on one line, with terminal controls and invisible characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def quoted(text: object) -> str:
    shown = str(text)
    if len(shown) > _LONGEST_QUOTE:
        shown = shown[:_LONGEST_QUOTE] + "..."
    return f"'{printable(shown)}'"


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} or {last}" if first else last


def closest(word: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known word that `word` is most likely a typo for."""
    import difflib  # Only mistakes pay for the import.

    matches = difflib.get_close_matches(word[:_LONGEST_QUOTE], list(known), n=1, cutoff=likeness)
    return matches[0] if matches else None
