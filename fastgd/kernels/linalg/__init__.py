"""Dense and sparse linear algebra kernels."""
