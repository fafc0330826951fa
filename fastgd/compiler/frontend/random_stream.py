"""Counter-based random numbers: a hash of the seed, a counter, the draw's number and the element.

They need no state, so neither threads nor resuming change them. The same NumPy code runs on
tracers, for the compiled step, and on arrays, where the real loss is compared with it.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from fastgd.compiler.frontend.library.lookups import make_iota
from fastgd.compiler.frontend.library.registration import Operand
from fastgd.compiler.frontend.tape import Shape, Tape
from fastgd.compiler.frontend.tracer import make_input
from fastgd.compiler.ir.graph import INT64

# The keys of the two inputs of a tape that has draws.
SEED_INPUT, COUNTER_INPUT = ("seed", 0), ("counter", 0)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_FRACTION_BITS = 23  # With the added half, a uniform number is exact in float32.


def _hash_uint64(x: Operand) -> Operand:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _hash_uint32(x: Operand) -> Operand:
    """Wellons' lowbias32. Unlike a 64-bit hash, it vectorises on AVX2."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _make_range(shape: Shape) -> Operand:
    return np.arange(math.prod(shape)).reshape(shape)


class RandomStream:
    """The draws of one call of a loss, in the order in which it makes them."""

    def __init__(
        self,
        get_inputs: Callable[[], tuple[Operand, Operand]],
        make_range: Callable[[Shape], Operand],
    ) -> None:
        self._get_inputs, self._make_range = get_inputs, make_range
        self._draw_count, self._key_tables = 0, list[Operand]()

    @classmethod
    def from_tape(cls, tape: Tape) -> RandomStream:
        def get_inputs() -> tuple[Operand, Operand]:
            seed, counter = (make_input(tape, k, (), INT64) for k in (SEED_INPUT, COUNTER_INPUT))
            return seed, counter

        return cls(get_inputs, partial(make_iota, tape))

    @classmethod
    def from_numbers(cls, seed: int, counter: int) -> RandomStream:
        return cls(lambda: (np.int64(seed), np.int64(counter)), _make_range)

    def rewind(self) -> None:
        """Make the next draws repeat the first ones."""
        self._draw_count = 0

    @cached_property
    def _call_key(self) -> Operand:
        seed, counter = (x.astype(np.uint64) for x in self._get_inputs())
        return _hash_uint64(_hash_uint64(seed + _GOLDEN_RATIO) + counter * _GOLDEN_RATIO)

    def _take_key(self) -> Operand:
        """Return the next draw's key.

        Keys are read from tables that double in size. With the draw's number as a literal, each
        iteration of a Python loop would need a kernel of its own.
        """
        self._draw_count += 1
        table_number = self._draw_count.bit_length() - 1
        size = 1 << table_number
        if table_number == len(self._key_tables):
            numbers = (self._make_range((size,)) + size).astype(np.uint64)
            self._key_tables.append(_hash_uint64(self._call_key + numbers * _GOLDEN_RATIO))
        return self._key_tables[table_number][self._draw_count - size]

    @np.errstate(over="ignore")
    def draw_bits(self, shape: Shape) -> Operand:
        """Return uniform uint32."""
        key = self._take_key()
        offset, stride = key.astype(np.uint32), (key >> 32).astype(np.uint32) | 1
        return _hash_uint32(self._make_range(shape).astype(np.uint32) * stride + offset)

    def draw_uniform(self, shape: Shape, dtype: object = np.float64) -> Operand:
        """Return numbers strictly between 0 and 1, so that their logarithms are finite."""
        integers = (self.draw_bits(shape) >> (32 - _FRACTION_BITS)).astype(np.int32)
        return ((integers.astype(np.float32) + 0.5) * 0.5**_FRACTION_BITS).astype(dtype)

    def draw_normal(self, shape: Shape, dtype: object = np.float64) -> Operand:
        """The Box-Muller transform."""
        radius = np.sqrt(-2 * np.log(self.draw_uniform(shape, dtype)))
        return radius * np.cos(2 * math.pi * self.draw_uniform(shape, dtype))

    def draw_integers(self, shape: Shape) -> Operand:
        """Return uniform int64 from 0 to 2**63 - 1."""
        high, low = (self.draw_bits(shape).astype(np.int64) for _ in range(2))
        return (high >> 1) << 32 | low
