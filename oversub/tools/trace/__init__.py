"""Reads trace files. docs/traces.md has the format."""

from oversub.tools.trace.format import TraceError
from oversub.tools.trace.model import Trace
from oversub.tools.trace.reader import read, read_run

__all__ = ["Trace", "TraceError", "read", "read_run"]
