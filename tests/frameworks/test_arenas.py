"""Libraries are made to allocate a buffer at a time, unless the user has chosen otherwise.

The stand-ins have the names that the adapters use, and read their settings as the libraries do.
"""

import ctypes
import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from support.paging import said, start

import oversub

XLA_CLIENT = """
import os

def generate_pjrt_gpu_plugin_options():
    options = {"allocator": os.getenv("XLA_PYTHON_CLIENT_ALLOCATOR", "default")}
    if text := os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE"):
        options["preallocate"] = text != "false"
    return options
"""
EAGER_CONTEXT = """
class Context:
    def set_logical_device_configuration(self, dev, virtual_devices):
        self.given = virtual_devices
"""
PAGED = {"allocator": "cuda_async", "preallocate": False}


def import_stand_in(name, source=""):
    file = Path(*name.split(".")).with_suffix(".py")
    file.parent.mkdir(parents=True, exist_ok=True)
    for package in file.parents[:-1]:
        (package / "__init__.py").touch()
    file.write_text(source)
    sys.path.insert(0, ".")
    return importlib.import_module(name)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("OTHER", "1", PAGED),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false", PAGED),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async", {"allocator": "cuda_async"}),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc", {"allocator": "bfc"}),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "true", {"allocator": "default", "preallocate": True}),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5", {"allocator": "default"}),
    ],
)
def test_jax_keeps_what_is_set_even_after_its_import(bare_cuda, name, value, expected):
    start(device="16M")
    client = import_stand_in("jaxlib.xla_client", XLA_CLIENT)
    os.environ[name] = value
    assert client.generate_pjrt_gpu_plugin_options() == expected
    assert (f"{name} is set" in said()) == (expected["allocator"] != "cuda_async")


def test_a_release_that_differs_is_named(bare_cuda):
    start(device="16M")
    import_stand_in("jaxlib.xla_client")
    assert "cannot adapt to this release of jaxlib" in said()


def tensorflows_allocator():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(b"TF_GPU_ALLOCATOR")


@pytest.mark.parametrize("when", ["never", "before", "after"])
def test_tensorflow_gets_an_allocator_unless_it_is_given_one(bare_cuda, when):
    start(device="16M")
    if when == "before":
        os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"
    import_stand_in("tensorflow.python.eager.context", EAGER_CONTEXT)
    if when == "after":
        os.environ.setdefault("TF_GPU_ALLOCATOR", "cuda_malloc")
    assert tensorflows_allocator() == (b"cuda_malloc_async" if when == "never" else b"cuda_malloc")


def test_a_child_does_not_take_our_choice_for_the_users(bare_cuda):
    start(device="16M")
    import_stand_in("tensorflow.python.eager.context", EAGER_CONTEXT)
    child = "import os, oversub; oversub.start(); print(os.getenv('TF_GPU_ALLOCATOR'))"
    assert subprocess.check_output([sys.executable, "-c", child], text=True) == "None\n"


@pytest.mark.parametrize(("kind", "allocator"), [("GPU", None), ("CPU", b"cuda_malloc_async")])
def test_tensorflow_keeps_a_memory_limit(bare_cuda, kind, allocator):
    start(device="16M")
    context = import_stand_in("tensorflow.python.eager.context", EAGER_CONTEXT).Context()
    context.set_logical_device_configuration(types.SimpleNamespace(device_type=kind), [1024])
    assert context.given == [1024] and tensorflows_allocator() == allocator
    assert ("memory_limit" in said()) == (kind == "GPU")


@pytest.mark.parametrize("given", [None, "1"])
@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        ("cudf.pandas", "CUDF_PANDAS_RMM_MODE", "async"),
        ("cudf_polars", "POLARS_GPU_ENABLE_CUDA_MANAGED_MEMORY", "0"),
    ],
)
def test_cudf_takes_no_managed_memory_unasked(bare_cuda, module, name, value, given):
    start(device="16M")
    if given:
        os.environ[name] = given
    import_stand_in(module)
    assert os.environ[name] == (given or value)


def test_cuml_takes_no_managed_memory(bare_cuda):
    start(device="16M")
    source = "def _is_concurrent_managed_access_supported(): return True"
    assert not import_stand_in("cuml.accel.core", source)._is_concurrent_managed_access_supported()


@pytest.mark.parametrize("settings", [{"ipc": "driver"}, {"observe": True}])
def test_nothing_changes_where_nothing_is_paged(bare_cuda, settings):
    oversub.start(**settings)
    client = import_stand_in("jaxlib.xla_client", XLA_CLIENT)
    assert client.generate_pjrt_gpu_plugin_options() == {"allocator": "default"}
