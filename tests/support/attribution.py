"""For tests of the breakdown, the holders and the out-of-memory errors."""

import ctypes
import re
import sys
import types

import oversub
from support.cuda import OUT, Statuses

_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def here(lines_ahead=0):
    """The caller's line, as a holder's `where` has it."""
    frame = sys._getframe(1)
    file = frame.f_code.co_filename.rpartition("/")[2]
    return f"{file}:{frame.f_lineno + lines_ahead} in {frame.f_code.co_name}"


def held():
    return [(each.where, each.what, each.count, each.size) for each in oversub.stats().holders]


def parts_of(breakdown):
    assert sum(part.size for part in breakdown.parts) == breakdown.used
    assert [part.basis for part in breakdown.parts].index("remainder") == len(breakdown.parts) - 1
    return {part.name: part for part in breakdown.parts}


def sizes_of(breakdown):
    return {name: part.size for name, part in parts_of(breakdown).items() if part.size}


def would_fit(message):
    """The largest request that an error says would work."""
    number, unit = re.search(r"[Uu]p to ([\d.]+) (\w+) would fit", message).groups()
    return int(float(number) * _UNITS[unit])


def load_nvml(path, **values):
    """The stand-in, with some of its variables set. Returns a reader of `initialised`."""
    library = ctypes.CDLL(path)
    for name, value in values.items():
        kind = ctypes.c_uint64 if name.endswith("_size") else ctypes.c_uint
        kind.in_dll(library, name).value = value
    return ctypes.c_int.in_dll(library, "initialised")


class FakeTorch:
    """PyTorch's module and its allocator's library, as far as oversub touches them."""

    def __init__(self, library):
        class OutOfMemoryError(RuntimeError):
            pass

        self.pool = Statuses(ctypes.CDLL(library))
        self.OutOfMemoryError = OutOfMemoryError
        self.__name__, self.__version__ = "torch", "2.11.0"
        self.version = types.SimpleNamespace(cuda="13.0")
        self.cuda = types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError, _lazy_call=id)
        self.autograd = types.SimpleNamespace(_engine_run_backward=self.pool.report_from_a_thread)
        self._C = types.SimpleNamespace(_accelerator_setAllocatorSettings=id)
        sys.modules["torch"] = self


def as_library(function, path="/lib/site-packages/torch/functional.py"):
    """The same function, as if it were defined in that file."""
    function.__code__ = function.__code__.replace(co_filename=path)
    return function


@as_library
def new_segment(torch, size):
    pointer = OUT()
    if torch.pool.new_segment(pointer, size):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return pointer.value


def treat_the_helpers_as_a_library():
    """So that a holder is a test's line, and not one of the support code that calls the driver."""
    for name in ("support.cuda", "support.paging", "support.fake_cupy"):
        for owner in vars(sys.modules.get(name, types)).values():
            if isinstance(owner, type) and owner.__module__ == name:
                for function in vars(owner).values():
                    if isinstance(function, types.FunctionType):
                        function.__code__ = _moved(function.__code__)


def _moved(code):
    inner = [_moved(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return code.replace(co_filename="/lib/site-packages/helpers.py", co_consts=tuple(inner))
