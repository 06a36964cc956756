"""Run unchanged CuPy and PyTorch programs on data larger than GPU memory and RAM."""
