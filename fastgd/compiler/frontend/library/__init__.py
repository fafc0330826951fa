"""NumPy's, SciPy's and Python's functions for tracers, in terms of the few steps of a tape.

Each module fills in its part of `tracer.TRACED_FUNCTIONS`.
"""

from fastgd.compiler.frontend.library import (
    arranging,
    calculus,
    distances,
    elementwise,
    integers,
    interpolation,
    joining,
    labelled,
    linalg,
    lookups,
    masking,
    matrices,
    products,
    python,
    reducing,
    signals,
    sorting,
    special,
    spectral,
    statistics,
    transforms,
)

__all__ = [
    "arranging",
    "calculus",
    "distances",
    "elementwise",
    "integers",
    "interpolation",
    "joining",
    "labelled",
    "linalg",
    "lookups",
    "masking",
    "matrices",
    "products",
    "python",
    "reducing",
    "signals",
    "sorting",
    "special",
    "spectral",
    "statistics",
    "transforms",
]
