"""Substitutes for NumPy's random generators, which draw from a `RandomStream`."""

import random
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.frontend.library.registration import (
    Operand,
    UnsupportedArgumentError,
    as_operand,
    check_argument,
)
from fastgd.compiler.frontend.random_stream import RandomStream
from fastgd.compiler.frontend.tape import Shape
from fastgd.compiler.frontend.tracer import as_tracers, find_tape

_PROBABILITY_TOLERANCE = 1e-4  # Of their sum. It allows for float32.
_GENERATOR_TYPES = np.random.Generator, np.random.RandomState


def _get_shape(size: Any, *parameters: Operand) -> Shape:
    shapes = [parameter.shape for parameter in parameters]
    shape = np.broadcast_shapes(*shapes) if size is None else np.broadcast_shapes(size)
    if np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"parameters of shapes {shapes} do not broadcast to {size=}")
    return shape


def _check_constant(condition: Operand, message: str) -> None:
    """Check a parameter as NumPy does, unless it is traced."""
    if not find_tape([condition]) and not np.all(condition):
        raise ValueError(message)


def _take_elements(values: Operand, indices: Operand, axis: int) -> Operand:
    if find_tape([values, indices]):
        values, indices = as_tracers(values, indices)
    return np.take(values, indices, axis)


class _Distributions:
    """The public methods have the signatures of NumPy's."""

    def __init__(self, stream: RandomStream) -> None:
        self._stream = stream

    def random(self, size: Any = None, dtype: Any = np.float64) -> Operand:
        return self._stream.draw_uniform(_get_shape(size), dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Operand:
        return self._stream.draw_normal(_get_shape(size), dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Operand:
        low, high = as_operand(low), as_operand(high)
        return low + (high - low) * self.random(_get_shape(size, low, high))

    def _transform(
        self, draw_standard: Callable[[Shape], Operand], loc: Any, scale: Any, size: Any
    ) -> Operand:
        loc, scale = as_operand(loc), as_operand(scale)
        _check_constant(scale >= 0, "scale < 0")
        return loc + scale * draw_standard(_get_shape(size, loc, scale))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Operand:
        return self._transform(self.standard_normal, loc, scale, size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Operand:
        return np.exp(self.normal(mean, sigma, size))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Operand:
        return self._transform(lambda shape: -np.log(self.random(shape)), 0.0, scale, size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Operand:
        return self._transform(lambda shape: -np.log(self.exponential(1, shape)), loc, scale, size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Operand:
        n, p = as_operand(n), as_operand(p)
        check_argument("n", "other than 1", is_supported=not find_tape([n]) and np.all(n == 1))
        _check_constant((p >= 0) & (p <= 1), "p < 0, p > 1 or p is NaN")
        return (self.random(_get_shape(size, n, p)) < p).astype(np.int64)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Operand:
        low, high = (0, low) if high is None else (low, high)
        low, high = (as_operand(limit).astype(np.int64) for limit in (low, high))
        count = high - low + int(endpoint)
        _check_constant(count > 0, "low >= high")
        return (low + self._stream.draw_integers(_get_shape(size, count)) % count).astype(dtype)

    def permutation(self, x: Any, axis: int = 0) -> Operand:
        x = as_operand(x)
        length = x.shape[axis] if x.ndim else int(x)
        order = np.argsort(self._stream.draw_bits((length,)), stable=True)
        return _take_elements(x, order, axis) if x.ndim else order

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0
    ) -> Operand:
        check_argument("replace", replace, is_supported=replace)
        a = as_operand(a)
        length = a.shape[axis] if a.ndim else int(a)
        if p is None:
            indices = self.integers(length, size=size)
        else:
            if (p := as_operand(p)).shape != (length,):
                raise ValueError(f"p has shape {p.shape}, but a has {length} elements")
            totals = np.cumsum(p.astype(np.float64))
            _check_constant(p >= 0, "probabilities are not non-negative")
            is_normalized = abs(totals[-1] - 1) < _PROBABILITY_TOLERANCE
            _check_constant(is_normalized, "probabilities do not sum to 1")
            fractions = (self._stream.draw_bits(_get_shape(size)) + 0.5) * 0.5**32
            indices = np.searchsorted(totals / totals[-1], fractions)
        return _take_elements(a, indices, axis) if a.ndim else indices

    def rand(self, *shape: int) -> Operand:
        return self.random(shape)

    def randn(self, *shape: int) -> Operand:
        return self.standard_normal(shape)

    random_sample, randint = random, integers


def _make_method(name: str) -> Callable[..., Any]:
    def draw_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.is_seeded |= name in ("seed", "set_state")
        if self.is_seeded:  # Python repeats these numbers at every call, too.
            return getattr(self.original, name)(*args, **kwargs)
        if not hasattr(self.distributions, name):
            raise TraceError(f"it calls a random generator's {name}, which is not traced")
        try:
            return getattr(self.distributions, name)(*args, **kwargs)
        except UnsupportedArgumentError as error:
            raise TraceError(f"it draws by {name} with {error}, which is not traced") from None

    return draw_samples


@cache
def _make_subclass(base: Any) -> Any:
    """Return a subclass, for which `isinstance` holds, and that inherits no way to draw."""
    names = [name for name in vars(base) if not name.startswith("_") and name != "bit_generator"]
    return type(base.__name__, (base,), {name: _make_method(name) for name in names})


def _wrap_generator(stream: RandomStream, original: Any) -> Any:
    kind: Any = type(original)
    proxy = _make_subclass(kind)(np.random.PCG64(0))
    proxy.original, proxy.distributions, proxy.is_seeded = original, _Distributions(stream), False
    return proxy


def _create_generator(
    stream: RandomStream, constructor: Any, create_seeded: Any, seed: Any = None
) -> Any:
    if seed is None:
        return _wrap_generator(stream, constructor())
    return seed if isinstance(seed, np.random.Generator) else create_seeded(seed)


class _PythonGenerator(random.Random):
    """Refuses to draw until the loss seeds it: a trace would repeat one draw at every step."""

    def __init__(self) -> None:
        self._is_seeded = False

    def seed(self, a: Any = None, version: int = 2) -> None:
        super().seed(a, version)
        self._is_seeded = a is not None

    def _check_seeded(self) -> None:
        if not self._is_seeded:
            raise TraceError("it draws from Python's random module, and not from np.random")

    # Every other method draws through these two.
    def random(self) -> float:
        self._check_seeded()
        return super().random()

    def getrandbits(self, k: int, /) -> int:
        self._check_seeded()
        return super().getrandbits(k)


def substitute_generator(
    stream: RandomStream,
    value: Any,
    rebind: Callable[[Any], Any],
    wrap_function: Callable[[Any], Any],
) -> Any:
    """Return the proxy of a generator, or of a function of `np.random`; for other values None.

    `wrap_function` returns the proxy that a function has where there is no stream.
    """
    if type(value) in _GENERATOR_TYPES:
        return _wrap_generator(stream, value)
    if isinstance(value, random.Random):
        return _PythonGenerator()
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, random.Random):
        return getattr(rebind(value.__self__), value.__name__)
    if value is np.random.default_rng:
        return partial(_create_generator, stream, value, wrap_function(value))
    # The other legacy functions are bound methods of the global generator.
    for name, method in ("seed", "seed"), ("ranf", "random"), ("sample", "random"):
        if value is getattr(np.random, name):
            return getattr(rebind(np.random.random.__self__), method)  # type: ignore[attr-defined]
    return None
