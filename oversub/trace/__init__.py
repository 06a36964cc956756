"""Trace files: starting one, and reading them. docs/traces.md has the format."""

from oversub.trace.format import TraceError
from oversub.trace.model import Trace
from oversub.trace.reader import read, read_run
from oversub.trace.recording import begin_run, start

__all__ = ["Trace", "TraceError", "begin_run", "read", "read_run", "start"]
