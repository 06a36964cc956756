from collections.abc import Callable, Iterable
from typing import Any

# `register` is told whether all operators are needed. Until this call, every kernel is on.
def attach(register: Callable[[bool], None], /) -> None: ...
def add_kernel(register_kernel: Callable[[], None], key: int, rereads: bool, /) -> None: ...

# Whether this thread's calls must be intercepted, whatever their size.
def is_needed() -> bool: ...

# Every operator is intercepted for the length of these calls.
def call_held(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
def call_held_for_all_threads(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any: ...
def drop_holds_of_other_threads() -> None: ...

# While there are any, no call is repeated.
def count_saved_tensor_hooks(change: int, /) -> None: ...

# `may_exceed_memory` is asked before a call that cannot be repeated, if it is attention or if
# `most_copies` of the largest allocation exceed memory. It gets the function, and the arguments
# as C does. `refusal` makes the error for a function whose launch named so many bytes.
def watch(
    functions: Iterable[Any],
    purity_of: Callable[[Any], int],
    may_exceed_memory: Callable[..., bool],
    most_copies: int,
    refusal: Callable[[Any, int], Exception],
    /,
) -> None: ...

# Raises that error, as a watched function does.
def call_guarded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
def pass_all_tensors_to_python() -> bool: ...
