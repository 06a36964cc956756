"""CuPy's memory pools, and the tiling of its operations."""
