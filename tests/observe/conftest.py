import functools
from pathlib import Path

import pytest
from support import libraries

_HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def build_library(tmp_path_factory, sim_folder):
    """`build_library(source, file, *flags)`, linked to the simulated driver."""

    @functools.cache
    def build(source, file, *flags):
        target = tmp_path_factory.mktemp("attribution") / file
        flags = (*flags, "-O0", f"-Wl,-soname,{target}", sim_folder / "libcuda.so")
        return libraries.build(_HERE / source, target, *flags)

    return build


@pytest.fixture(scope="session")
def nvml(tmp_path_factory, sim_folder):
    target = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    flags = ("-Wl,-soname,libnvidia-ml.so.1", sim_folder / "libcuda.so")
    return libraries.build(_HERE / "native/nvml.cpp", target, *flags)


@pytest.fixture(scope="session")
def torch_library(build_library):
    imports = build_library(libraries.STAND_INS / "torch_imports.cpp", "libcudart.so.13")
    return build_library("native/torch_pool.cpp", "libc10_cuda.so", imports)
