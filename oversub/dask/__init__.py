"""Runs a Dask cluster's workers under oversub, with one budget for each host."""

from importlib.util import find_spec

if find_spec("distributed") is None:
    raise ModuleNotFoundError(
        "oversub.dask needs Dask; install it with: pip install 'oversub[dask]'", name="distributed"
    )

from oversub.dask.scheduler import Plugin

__all__ = ["Plugin"]
