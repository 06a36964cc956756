"""A call's arguments, however they were passed."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from oversub.outofcore.call import Call

signature = functools.cache(inspect.signature)


def bind(call: Call, parameters: str, **defaults: Any) -> list[Any]:
    """The arguments in order; by default None for those not given. Notes that `out` is written."""
    names = parameters.split()
    if "out" in names:
        call.writes = (names.index("out"), "out")
    given = defaults | dict(zip(names, call.args, strict=False)) | call.kwargs
    return [given.get(name) for name in names]


def by_name(call: Call) -> dict[str, Any]:
    """Every argument, for a function that is written in Python."""
    bound = signature(call.function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
