"""oversub in IPython and Jupyter: the magic, tables, and cells that fail before the kernel does."""

import sys


def start() -> None:
    """If this process is an IPython kernel, or is about to be one, protect it from its cells."""
    if "IPython" in sys.modules or any("ipykernel" in word for word in sys.orig_argv):
        from oversub.frameworks.notebook import cells

        cells.protect_when_there_is_a_shell()
