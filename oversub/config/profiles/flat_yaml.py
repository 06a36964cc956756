"""Reads the YAML of a profile: keys whose values are text, or lists of text.

It works from the parser's events and builds no objects, so a file can neither run code nor grow
through aliases. Values stay text: YAML's own guesses (012 is ten, 1:30 is ninety) do not apply.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from oversub.config.wording import printable, quoted


class Entry(NamedTuple):
    line: int
    key: str
    value: str | list[str] | None


class Mistake(Exception):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(line, text)
        self.line = line
        self.text = text


def read_entries(content: bytes) -> Iterator[Entry]:
    # YAML and JSON tell encodings apart alike. A comment in a legacy one does no harm, and values
    # are checked for replaced bytes.
    text = _tidy(content.decode(json.detect_encoding(content), errors="replace"))
    try:
        yield from _Reader(text).entries()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        character = quoted(text[error.position])
        raise Mistake(line, f"{character} is not text; save the profile as plain UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise _explain(error) from None


_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"
# PyYAML takes only the space as a separator. Blanks within a value are left as they are.
_SEPARATING_BLANKS = re.compile(r"(?:^|(?<=[-:,]))\s+|(?<!\s)\s+(?=[#:])")


def _tidy(text: str) -> str:
    """Undo what editors and web pages do to text, and keep every line's number."""
    text = text.rstrip("\x1a").translate(dict.fromkeys(map(ord, _INVISIBLE)))
    return "".join(
        _SEPARATING_BLANKS.sub(lambda blanks: " " * len(blanks[0]), line.rstrip()) + "\n"
        for line in re.split(r"\r\r\n|\r\n|\r|\n", text)
    )


_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool"))}
_FLAT = "write each setting at the top level, as key: value, with a space after the colon"


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events = yaml.parse(text, Loader=yaml.BaseLoader)
        self._anchored: dict[str, str | None] = {}
        self._line = 1

    def entries(self) -> Iterator[Entry]:
        seen_settings = False
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.MappingStartEvent):
                if seen_settings:
                    raise Mistake(self._line, "a profile is one document; remove the --- above")
                seen_settings = True
                yield from self._mapping()
            elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                raise Mistake(self._line, _FLAT)

    def _next(self) -> Any:
        try:
            event: Any = next(self._events)
        except (ValueError, OverflowError):  # PyYAML's own, for the likes of "\UFFFFFFFF".
            raise Mistake(self._line, "an escape or number here is out of range") from None
        self._line = event.start_mark.line + 1
        if getattr(event, "tag", None) not in _PLAIN_TAGS:
            raise Mistake(
                self._line, f"a profile is plain data; remove the tag {quoted(event.tag)}"
            )
        return event

    def _mapping(self) -> Iterator[Entry]:
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            line = self._line
            key = self._scalar(event) or ""
            event = self._next()
            if isinstance(event, yaml.SequenceStartEvent):
                yield Entry(line, key, list(self._items()))
            else:
                yield Entry(line, key, self._scalar(event))

    def _items(self) -> Iterator[str]:
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            yield self._scalar(event) or ""

    def _scalar(self, event: Any) -> str | None:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchored:
                raise Mistake(
                    self._line,
                    f"the alias {quoted(f'*{event.anchor}')} must stand for a single value "
                    "defined above; write the value itself",
                )
            return self._anchored[event.anchor]
        if not hasattr(event, "value"):
            raise Mistake(self._line, f"this is nested too deeply; {_FLAT}")
        value: str | None = event.value
        if event.style is None and event.value in _NULLS:
            value = None
        elif event.style is None:
            # YAML joins an indented line to the value above. Keep the break, so that it shows.
            source = self._text[event.start_mark.index : event.end_mark.index]
            value = source if "\n" in source else value
        if event.anchor:
            self._anchored[event.anchor] = value
        return value


def _explain(error: yaml.MarkedYAMLError) -> Mistake:
    mark = error.context_mark if error.context and "scanning" in error.context else None
    mark = mark or error.problem_mark
    line = mark.line + 1 if mark else 1
    problem = printable(error.problem)
    if "mapping values" in problem or "<block" in problem:
        fix = "start every key in the same column, and quote a value that holds a colon"
    elif "quoted scalar" in (error.context or ""):
        fix = "close the quotes, and use single ones around a backslash"
    else:
        fix = f"{_FLAT}, and quote a value that begins with a symbol"
    return Mistake(line, f"this is not valid YAML ({problem}); {fix}")
