"""The numba loops that the solvers call."""
