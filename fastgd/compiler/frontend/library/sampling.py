"""Draws from a generator that the function seeds itself, with a traced location or scale."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.registration import as_operand
from fastgd.compiler.frontend.tracer import find_tape

# Each takes `draw(name)`, which samples that standard distribution, and then the parameters.
_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "normal": lambda draw, loc=0.0, scale=1.0: loc + scale * draw("normal"),
    "lognormal": lambda draw, mean=0.0, sigma=1.0: np.exp(mean + sigma * draw("normal")),
    "uniform": lambda draw, low=0.0, high=1.0: low + (high - low) * draw("uniform"),
    "exponential": lambda draw, scale=1.0: scale * draw("exponential"),
}


def _make_method(base: Any, name: str) -> Callable[..., Any]:
    parameter_count = 1 if name == "exponential" else 2

    def draw_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not find_tape([args, [*kwargs.values()]]):
            return getattr(base, name)(self, *args, **kwargs)
        size = args[parameter_count] if args[parameter_count:] else kwargs.pop("size", None)
        parameters = [as_operand(value) for value in args[:parameter_count]]
        options = {key: as_operand(value) for key, value in kwargs.items()}
        if size is None:
            size = np.broadcast_shapes(*(x.shape for x in (*parameters, *options.values())))
        return _TRANSFORMS[name](
            lambda standard: getattr(base, standard)(self, size=size), *parameters, **options
        )

    return draw_samples


@cache
def _make_subclass(base: Any) -> Any:
    return type(base.__name__, (base,), {name: _make_method(base, name) for name in _TRANSFORMS})


def make_generator(default_rng: Any, seed: Any = None) -> Any:
    return _make_subclass(np.random.Generator)(default_rng(seed).bit_generator)
