"""Launches, parameter layouts, and that each test kernel agrees with its twin."""

import ctypes
import struct

import pytest
from support import abi
from support.abi import Status
from support.cuda import BLOCK, GRID, OUT, arguments, pattern, ptx

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]

COUNT = 70_001  # Neither a whole grid nor a whole block of the twins.
SIZE = 4 * COUNT


def filled(cuda, seed):
    data = cuda.alloc(SIZE)
    cuda.fill(data, SIZE, seed)
    return data


def words(data):
    return memoryview(data).cast("I").tolist()


def test_fill_add_and_check(cuda):
    data = filled(cuda, 5)
    cuda.add(data, SIZE, 2)
    assert cuda.download(data, SIZE) == pattern(COUNT, 7)
    assert cuda.mismatches(data, SIZE, 7) == 0
    cuda.add(data + 400, 12, 1)
    assert cuda.mismatches(data, SIZE, 7) == 3


def test_negate_and_sum(cuda):
    data, result = filled(cuda, 1), cuda.pinned(8)
    cuda.launch("negate", data, COUNT)
    cuda.launch("sum", data, COUNT, result)
    expected = [-word % 2**32 for word in words(pattern(COUNT, 1))]
    assert words(cuda.download(data, SIZE)) == expected
    assert ctypes.c_uint64.from_address(result).value == sum(expected)


def test_operands_in_a_struct(cuda):
    to = cuda.alloc(SIZE)
    cuda.launch("add_struct", abi.AddOperands(3, to, filled(cuda, 1), COUNT))
    assert cuda.mismatches(to, SIZE, 4) == 0


def test_operands_in_a_table(cuda):
    data, table, row = filled(cuda, 1), cuda.alloc(24), 1000
    cuda.launch("build_table", table, 3, data, 4 * row)
    cuda.launch("add_through_table", table, 3, row, 5)
    assert struct.unpack("3Q", cuda.download(table, 24)) == (data, data + 4000, data + 8000)
    assert cuda.download(data, 12_004) == pattern(3 * row, 6) + pattern(1, 1, first=3 * row)


def test_a_kernel_reports_its_shared_memory(cuda):
    to, shared_size = cuda.alloc(SIZE), 1
    cuda.launch("add_shared", to, filled(cuda, 1), COUNT, 2)
    assert cuda.mismatches(to, SIZE, 3) == 0
    assert cuda.cuFuncGetAttribute(OUT, shared_size, cuda.kernel("add_shared")) == 32768
    assert cuda.cuFuncGetAttribute(OUT, shared_size, cuda.kernel("add")) == 0


def test_spin_ends_by_itself(cuda):
    cuda.launch("spin", cuda.pinned(4), 10**6, grid=1, block=1)
    assert cuda.status.cuCtxSynchronize() == Status.SUCCESS


@pytest.mark.parametrize(
    ("name", "layout"),
    [("check", [(0, 8), (8, 8), (16, 4), (24, 8)]), ("add_struct", [(0, 32)])],
)
def test_a_function_reports_its_parameters(cuda, name, layout):
    function = cuda.kernel(name)
    assert cuda.cuFuncGetName(ctypes.c_char_p, function) == name.encode()
    assert [cuda.cuFuncGetParamInfo(function, i, OUT, OUT) for i in range(len(layout))] == layout
    assert cuda.status.cuFuncGetParamInfo(function, len(layout), OUT, OUT) == Status.INVALID_VALUE


def test_a_library_kernel_launches_like_a_function_but_has_its_own_queries(cuda):
    text = ptx()
    library = cuda.cuLibraryLoadData(OUT, text, None, None, 0, None, None, 0)
    kernel, data = cuda.cuLibraryGetKernel(OUT, library, b"add"), filled(cuda, 1)
    cuda.launch(kernel, data, COUNT, 1)
    assert cuda.mismatches(data, SIZE, 2) == 0
    assert cuda.cuKernelGetName(ctypes.c_char_p, kernel) == b"add"
    assert cuda.cuKernelGetParamInfo(kernel, 2, OUT, OUT) == (16, 4)
    assert cuda.cuKernelGetAttribute(OUT, 1, kernel, 0) == 0
    assert cuda.status.cuFuncGetParamInfo(kernel, 2, OUT, OUT) == Status.INVALID_HANDLE


def test_arguments_in_one_buffer(cuda):
    data = filled(cuda, 1)
    buffer = ctypes.create_string_buffer(struct.pack("QQI", data, COUNT, 4))
    size = ctypes.c_size_t(20)
    extra = (ctypes.c_uint64 * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    cuda.cuLaunchKernel(cuda.kernel("add"), GRID, 1, 1, BLOCK, 1, 1, 0, 0, None, extra)
    assert cuda.mismatches(data, SIZE, 5) == 0


def test_a_launch_with_a_configuration_copies_its_arguments(cuda):
    data, stream = filled(cuda, 1), cuda.stream(blocking=True)
    given = arguments(data, COUNT, 4)
    with cuda.blocked(stream):
        config = abi.LaunchConfig(GRID, 1, 1, BLOCK, 1, 1, 0, stream)
        cuda.cuLaunchKernelEx(config, cuda.kernel("add"), given, None)
        given.values[2].value = 99
    assert cuda.mismatches(data, SIZE, 5) == 0


def test_an_empty_grid_is_refused_and_harmless(cuda):
    data = filled(cuda, 1)
    given = arguments(data, COUNT, 4)
    status = cuda.status.cuLaunchKernel(cuda.kernel("add"), 0, 1, 1, 1, 1, 1, 0, 0, given, None)
    assert status == Status.INVALID_VALUE
    assert cuda.mismatches(data, SIZE, 1) == 0


def test_a_module_has_only_its_own_functions(cuda):
    module = cuda.cuModuleLoadData(OUT, ptx())
    assert cuda.status.cuModuleGetFunction(OUT, module, b"absent") == Status.NOT_FOUND
    cuda.cuModuleUnload(module)
