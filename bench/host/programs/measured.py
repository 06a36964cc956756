"""Prints the seconds that a block took, and the bytes that it and its workers read."""

import contextlib
import resource
import time


def _bytes_read():
    users = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return 512 * sum(resource.getrusage(user).ru_inblock for user in users)


@contextlib.contextmanager
def measured():
    started, read = time.perf_counter(), _bytes_read()
    yield
    print(time.perf_counter() - started, _bytes_read() - read)
