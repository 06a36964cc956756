"""Writes the reference page and JSON Schema: `python -m oversub.profiles.reference docs`."""

import json
import sys
from pathlib import Path
from typing import Any

from oversub.config.profiles.document import FORMAT_VERSION
from oversub.config.settings import DECLARED, PROFILE, Declaration

_PAGE = """\
<!-- Generated from oversub/config/settings.py by `python -m oversub.profiles.reference docs`. -->

# Settings

A setting has one name everywhere. Where it is given more than once, the first of these wins:

| Source | Example |
|---|---|
| A flag of [`oversub run`](running.md), for settings that have one | `--host-budget 12G` |
| A keyword | `oversub.start(host_budget="12G")` |
| An environment variable | `OVERSUB_HOST_BUDGET=12G` |
| A key in a [profile](profiles.md) | `host_budget: 12G` |

A keyword of `None` and an empty variable count as not given; `auto` overrides a value from a later
source. `oversub profile show` prints the settings in force. A bad value stops the start. An
`OVERSUB_*` variable that is a near miss for a setting is named, and for most settings stops the
start too.

## Sizes

| Written | Meaning |
|---|---|
| `12G`, `12g`, `12Gi`, `12 GiB` | 12 x 1024³ bytes; likewise `K`, `M`, `T` and `P` |
| `12GB` | 12 x 1000³ bytes |
| `1.5G` | Fractions of a byte are dropped |
| `75%` | A share of the tier: of RAM or the cgroup's limit, of the GPU, or of the free disk space |
| `2000000000`, `2e9` | Bytes. From 1 to under 1 MiB is refused: `12` is likely meant as `12G` |

A time is in seconds unless it ends in `ms`, `min` or `h`.

## Common settings

{common}

## Tuning

These have no flag.

{tuning}
"""


def page() -> str:
    declared = [*DECLARED.values(), PROFILE]
    return _PAGE.format(
        common=_table([each for each in declared if each.has_flag]),
        tuning=_table([each for each in declared if not each.has_flag]),
    )


def _table(declared: list[Declaration]) -> str:
    rows = ["| Name | Values | Default | Meaning |", "|---|---|---|---|"]
    for each in declared:
        # Between two dollar signs, some Markdown renderers see a formula.
        meaning = each.help.replace("$", r"\$")
        rows.append(f"| `{each.name}` | {each.type.accepts()} | `{each.default}` | {meaning} |")
    return "\n".join(rows)


def schema() -> dict[str, Any]:
    """Describes the clean form of a profile. oversub itself reads more spellings."""
    reference = PROFILE.type.schema()
    with_variables = {"type": "string", "pattern": r"\$"}
    settings = {
        name: {
            "description": each.help,
            "default": _as_json(each.default),
            "anyOf": [each.type.schema(), with_variables],
        }
        for name, each in DECLARED.items()
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "oversub profile",
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "version": {"description": "The version of this format.", "const": FORMAT_VERSION},
            "description": {"description": "Shown by `oversub profile list`.", "type": "string"},
            "extends": {
                "description": "Profiles to build on. Later ones win, and this file wins over all.",
                "anyOf": [reference, {"type": "array", "items": reference}],
            },
            **settings,
        },
    }


def _as_json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def files() -> dict[str, str]:
    return {"settings.md": page(), "profile.schema.json": json.dumps(schema(), indent=2) + "\n"}


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
