"""Has libraries that would take one arena, or managed memory, allocate a buffer at a time.

An address names its whole allocation, so an arena could only move as one. A choice that the user
has made is left alone.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from oversub._native import notice
from oversub.frameworks.import_hooks import after_import

_JAX_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
_TENSORFLOW_ALLOCATOR = "TF_GPU_ALLOCATOR"
_ASYNC = "cuda_malloc_async"
_IS_OUR_CHOICE = "_OVERSUB_CHOSE_TF_GPU_ALLOCATOR"


def install() -> None:
    # What a parent chose for TensorFlow must not pass for the user's setting.
    if os.environ.pop(_IS_OUR_CHOICE, None) and os.environ.get(_TENSORFLOW_ALLOCATOR) == _ASYNC:
        del os.environ[_TENSORFLOW_ALLOCATOR]
    adapters = {
        "jaxlib.xla_client": _adapt_jax,
        "tensorflow.python.eager.context": _adapt_tensorflow,
        "cudf.pandas": _adapt_cudf_pandas,
        "cudf_polars": _adapt_cudf_polars,
        "cuml.accel.core": _adapt_cuml_accel,
    }
    for module, adapter in adapters.items():
        after_import(module, functools.partial(_adapt, module, adapter))


def _adapt(module: str, adapter: Callable[[], None]) -> None:
    try:
        adapter()
    except AttributeError as error:
        notice(f"oversub cannot adapt to this release of {module} ({error}). It may not be paged")


def _adapt_jax() -> None:
    """At the first use of a device, since programs set the variables after the import too."""
    client: Any = sys.modules["jaxlib.xla_client"]
    read_options = client.generate_pjrt_gpu_plugin_options

    @functools.wraps(read_options)
    def options_for_paging() -> dict[str, Any]:
        options: dict[str, Any] = read_options()
        if options.get("allocator") == "cuda_async":
            return options
        if variable := _jax_choice(options):
            notice(
                f"{variable} is set, so JAX keeps the allocator that it has chosen, and its arrays "
                "may not be paged. Unset it to have each one paged"
            )
            return options
        return options | {"allocator": "cuda_async", "preallocate": False}

    client.generate_pjrt_gpu_plugin_options = options_for_paging


def _jax_choice(options: dict[str, Any]) -> str | None:
    """The variable by which the user has chosen an allocator, or sized its arena."""
    if options.get("allocator", "default") != "default":
        return _JAX_ALLOCATOR
    if options.get("preallocate"):
        return "XLA_PYTHON_CLIENT_PREALLOCATE"
    sizes = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "TF_FORCE_UNIFIED_MEMORY")
    return next(filter(os.environ.get, sizes), None)


def _adapt_tensorflow() -> None:
    if _TENSORFLOW_ALLOCATOR in os.environ:
        return
    # Not in os.environ, where the program's own `setdefault` would find it.
    os.putenv(_TENSORFLOW_ALLOCATOR, _ASYNC)
    os.putenv(_IS_OUR_CHOICE, "1")
    context = sys.modules["tensorflow.python.eager.context"].Context
    configure = context.set_logical_device_configuration

    @functools.wraps(configure)
    def configure_with_arena(self: Any, dev: Any, virtual_devices: Any) -> None:
        configure(self, dev, virtual_devices)
        # Only the arena enforces a `memory_limit`.
        if dev.device_type == "GPU" and _TENSORFLOW_ALLOCATOR not in os.environ:
            os.unsetenv(_TENSORFLOW_ALLOCATOR)
            notice(
                "TensorFlow has a memory_limit, so it keeps its arrays in one arena, and they are "
                "not paged one by one. Use --device-budget in its place"
            )

    context.set_logical_device_configuration = configure_with_arena


def _adapt_cudf_pandas() -> None:
    os.environ.setdefault("CUDF_PANDAS_RMM_MODE", "async")


def _adapt_cudf_polars() -> None:
    os.environ.setdefault("POLARS_GPU_ENABLE_CUDA_MANAGED_MEMORY", "0")


def _adapt_cuml_accel() -> None:
    """It has no variable, and asks this only to choose managed memory over RMM's default."""
    core: Any = sys.modules["cuml.accel.core"]
    if not hasattr(core, "_is_concurrent_managed_access_supported"):
        notice("cuml.accel may use managed memory, which cannot go to disk: pass --disable-uvm")
    core._is_concurrent_managed_access_supported = lambda: False
