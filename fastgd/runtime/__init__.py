"""JIT compilation, the kernel cache, SIMD and the thread pool."""
