"""Fits CuPy, PyTorch, IPython and libraries built on them to oversub."""
