"""Parameters' sizes are read from cubins, where the driver does not tell them."""

import ctypes
import random
from pathlib import Path

import pytest
from cuda.bindings import nvrtc
from support import libraries, simulator
from support.cuda import OUT, MiB, ptx
from support.paging import Array, Arrays, evicted, said, settle, start

import oversub

DRIVER_535 = pytest.mark.environment(SIM_DRIVER_VERSION=12020)
HIDDEN = {"hide": "parameter_info"}
KERNELS = {
    "nothing": [],
    "mixed": [1, 8, 2, 24, 4, 3],
    "many": [8] * 400,
    "large": [8, 4000],
    "past_4_KiB": [8, 30000, 4],
}


@pytest.fixture(scope="module")
def read_sizes(tmp_path_factory):
    source = Path(__file__).with_name("native") / "cubin_reader.cpp"
    target = tmp_path_factory.mktemp("cubin") / "reader.so"
    library = ctypes.CDLL(libraries.build(source, target, "-I", simulator.ROOT / "native"))

    def read(cubin, name):
        sizes = (ctypes.c_size_t * 2**16)()
        count = library.read_sizes(cubin, ctypes.c_size_t(len(cubin)), name.encode(), sizes)
        return sizes[:count] if count >= 0 else None

    return read


def compile_kernels(architecture):
    source = "template <int N> struct Bytes { char data[N]; };"
    for name, sizes in KERNELS.items():
        parameters = ", ".join(f"Bytes<{size}>" for size in sizes)
        source += f'extern "C" __global__ void {name}({parameters}) {{}}'
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    assert not any(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{architecture}".encode()]))
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin


@pytest.mark.parametrize("architecture", [75, 86, 90, 100, 120])
def test_nvidias_own_cubins_are_read(read_sizes, architecture):
    cubin = compile_kernels(architecture)
    assert {name: read_sizes(cubin, name) for name in KERNELS} == KERNELS


def test_a_damaged_cubin_is_not_read_past_its_end(read_sizes):
    cubin, generator = compile_kernels(86), random.Random(0)
    for length in range(0, len(cubin), 97):
        assert read_sizes(cubin[:length], "mixed") in (None, KERNELS["mixed"])
    for _ in range(500):
        damaged = bytearray(cubin)
        damaged[generator.randrange(len(cubin))] = generator.randrange(256)
        assert len(read_sizes(bytes(damaged), "mixed") or KERNELS["mixed"]) == 6


@DRIVER_535
def test_the_simulated_driver_535_lacks_what_the_real_one_does(cuda):
    missing = ["cuFuncGetParamInfo", "cuKernelGetParamInfo", "cuFuncGetName", "cuKernelGetName"]
    missing += ["cuKernelGetLibrary", "cuGraphGetEdges_v2", "cuEventElapsedTime_v2"]
    dlsym, library = ctypes.CDLL(None).dlsym, ctypes.c_void_p(cuda.library._handle)
    assert [name for name in [*missing, "cuInit"] if dlsym(library, name.encode())] == ["cuInit"]


def launch_from_library(cuda, captured, **settings):
    start(device="16M", torture=True, **settings)
    array, bystander = evicted(cuda, 2)
    library = cuda.cuLibraryLoadData(OUT, ptx(), None, None, 0, None, None, 0)
    add, stream = cuda.cuLibraryGetKernel(OUT, library, b"add"), cuda.stream()
    before = settle().moved.to_device
    if captured:
        graph = cuda.capture(stream, lambda: array.launch(add, 5, stream=stream))
        cuda.cuGraphLaunch(cuda.instantiate(graph), stream)
    else:
        array.launch(add, 5)
    assert settle().moved.to_device - before == array.size
    array.check(added=5)
    bystander.check()
    assert "not known" not in said()


@DRIVER_535
@pytest.mark.parametrize("captured", [False, True])
def test_a_librarys_kernel_is_read_before_its_first_launch_loads_it(run, captured):
    run(launch_from_library, keywords={"captured": captured})


@pytest.mark.both_drivers
@pytest.mark.parametrize("captured", [False, True])
def test_the_same_where_the_capability_is_hidden(run, driver, captured):
    run(launch_from_library, keywords={"captured": captured} | HIDDEN)


# It would be read with a parameter too many, or the other with two too few.
NAMESAKE = b""".version 8.0
.visible .entry add(.param .u64 a, .param .u64 b, .param .u32 c, .param .u64 d) { ret; }
.visible .entry check(.param .u64 a, .param .u64 b) { ret; }"""


@pytest.mark.parametrize("namesake_first", [False, True])
def test_kernels_of_one_name_keep_their_own_parameters(cuda, namesake_first):
    start(device="16M", torture=True, **HIDDEN)
    if not namesake_first:
        cuda.kernel("add")
    cuda.cuModuleLoadData(OUT, NAMESAKE)
    [array] = evicted(cuda)
    array.add()
    array.check()
    assert "disagree" not in said() and "not known" not in said()


@DRIVER_535
@pytest.mark.maps_host
def test_a_kernel_from_before_the_start_gets_all_data_and_is_named_once(cuda):
    cuda.kernel("add")
    start(device="16M", torture=True)
    cuda.cuModuleLoadData(OUT, NAMESAKE)
    arrays = Arrays(cuda, count=6, size=4 * MiB)
    arrays.update_all()
    arrays.check_all()
    assert said().count("are not known") == 1 and "Start oversub before" in said()


@DRIVER_535
def test_an_unloaded_module_is_forgotten(cuda):
    start(device="16M", torture=True)
    for _ in range(3):
        module = cuda.cuModuleLoadData(OUT, NAMESAKE)
        cuda.cuModuleGetFunction(OUT, module, b"add")
        cuda.cuModuleUnload(module)
    array = Array(cuda)
    oversub.evict(array)
    array.add()
    array.check()
    assert "not known" not in said()
