"""One intercepted call, in a form that can be made again on parts of its arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

Array = Any  # CuPy's, PyTorch's or NumPy's


@dataclass(slots=True)
class Call:
    name: str  # for messages
    function: Callable[..., Any]  # the framework's own
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    writes: tuple[int | str, ...] = ()  # positions and keywords of the arguments that it changes

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def arrays(self, kind: type) -> list[Array]:
        return list(_arrays_in((*self.args, *self.kwargs.values()), kind))

    def inputs(self, kind: type) -> list[Array]:
        return list(_arrays_in([v for key, v in self._items() if key not in self.writes], kind))

    def outputs(self, kind: type) -> list[Array]:
        return list(_arrays_in([v for key, v in self._items() if key in self.writes], kind))

    def with_arrays(
        self, kind: type, change: Callable[[Array], Array], inputs_only: bool = False
    ) -> Call:
        """An array that is passed twice stays one object, which is how CuPy sees `x += 1`."""
        changed: dict[int, Array] = {}

        def once(array: Array) -> Array:
            if id(array) not in changed:
                changed[id(array)] = change(array)
            return changed[id(array)]

        visit = functools.partial(_map_arrays, kind, once)
        kept = self.writes if inputs_only else ()
        args = tuple(v if i in kept else visit(v) for i, v in enumerate(self.args))
        kwargs = {key: v if key in kept else visit(v) for key, v in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def _items(self) -> list[tuple[int | str, Any]]:
        return [*enumerate(self.args), *self.kwargs.items()]


# Not a closure: a recursive one is a cycle, which would keep the arrays until Python collects it.
def _map_arrays(kind: type, change: Callable[[Array], Array], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_arrays(kind, change, item) for item in value)
    return change(value) if isinstance(value, kind) else value


def _arrays_in(values: Any, kind: type) -> Iterator[Array]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif type(value) in (list, tuple):
            yield from _arrays_in(value, kind)
