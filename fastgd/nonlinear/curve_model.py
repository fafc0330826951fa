"""The call of a user's model f(xdata, ...) on a flat vector of parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgd.compiler.frontend.tracing import keep_original
from fastgd.data.structure import ParameterTree
from fastgd.runtime.memory import Array


class CurveModel(NamedTuple):
    """f, with the layout of its parameters in the flat vector."""

    f: Callable[..., Any]
    structure: ParameterTree | None = None  # A dict by parameter name; None for one number each.
    positional_names: tuple[str, ...] = ()  # The keys of `structure` that are positional-only in f.

    def predict_values(
        self, xdata: object, x: Any, rebind: Callable[[Any], Any] = keep_original
    ) -> Any:
        """Return the result of f for the parameters x, which is an array or a tracer."""
        is_array = type(x) is np.ndarray
        if self.structure is None:
            # Unpacking an array is slower than indexing it.
            return rebind(self.f)(xdata, *(map(x.__getitem__, range(x.size)) if is_array else x))
        # f receives views, and may modify them.
        keywords = self.structure.unflatten(x.copy() if is_array else x)
        positional = [keywords.pop(name) for name in self.positional_names]
        return rebind(self.f)(xdata, *positional, **keywords)

    @np.errstate(all="ignore")
    def try_prediction(self, xdata: object, x: Array) -> Array | None:
        """Return the result of f as a flat float array, or None if f fails on this input."""
        try:
            return np.array(self.predict_values(xdata, x), np.float64).ravel()
        except Exception:
            return None
