"""The few driver calls that the checks make. None of them allocates managed memory."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

NO_DEVICE = 100
STUB_LIBRARY = 34
DRIVER_MISMATCH = 803


class Attribute(IntEnum):
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MANAGED_MEMORY = 83
    CONCURRENT_MANAGED_ACCESS = 89
    VIRTUAL_MEMORY_MANAGEMENT = 102


class DriverError(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Driver:
    def __init__(self) -> None:
        """Raises OSError if there is none."""
        self._library = ctypes.CDLL("libcuda.so.1")

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            word = c_char_p()
            self._library.cuGetErrorName(status, byref(word))
            spelled = word.value.decode() if word.value else f"error {status}"
            raise DriverError(f"{name} failed with {spelled}", status)

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """For a call whose first argument is its result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result

    def device(self, ordinal: int) -> c_int:
        self.call("cuInit", 0)
        device: c_int = self.get(c_int, "cuDeviceGet", ordinal)
        return device

    def open_context(self, ordinal: int) -> None:
        context = self.get(c_void_p, "cuDevicePrimaryCtxRetain", self.device(ordinal))
        self.call("cuCtxSetCurrent", context)

    def attribute(self, device: c_int, attribute: Attribute) -> int:
        return int(self.get(c_int, "cuDeviceGetAttribute", int(attribute), device).value)

    def text(self, name: str, device: c_int) -> str:
        buffer = ctypes.create_string_buffer(256)
        self.call(name, buffer, len(buffer), device)
        return buffer.value.decode(errors="replace")

    def allocate(self, size: int) -> c_uint64:
        address: c_uint64 = self.get(c_uint64, "cuMemAlloc_v2", c_size_t(size))
        return address
