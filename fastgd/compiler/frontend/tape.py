"""The record of the operations that a function applies to its arguments.

Every element of every result has an *address*: the input begins at 0, and each step's result
follows the last, in C order. The k-th number has the address -k. So an element, a row or a reshaped
array needs no step of its own. Numbers and arrays are stored apart from the steps, which therefore
identify compiled code that serves any values. Recording happens at every call, and must be fast.

A step is a `Form` and three operands, which are addresses. Besides the elementwise operations,
whose attributes are each operand's stride (1, or 0 for a scalar), there are:

    kind       operands            attributes
    input                          None; or a key and a dtype
    data                           a dtype          the next of the arrays
    read       start               strides          a strided view
    gather     start, index        `Access`         an indexed view
    reduce     source, index       `Access`         a sum, maximum or minimum; or a scatter
    join       a range of `runs`                    those runs of addresses, end to end
    assemble                       `Assembly`       strided pieces of other steps
    contract   left, right         `Contraction`    a sum of products

A `Tape` holds every value as a float64, and its indices are "data". The steps of a `BatchTape` have
their operands' dtype, and its indices may be computed. It also has:

    literal                        an integer, a dtype
    iota                                            0, 1, 2, ...
    cast       source              a dtype
    index      source              a length         an index that is checked at run time
"""

import math
import struct
import time
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastgd import costs
from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.frontend.interpreter import Interpreter
from fastgd.compiler.ir.graph import FLOAT64, DType
from fastgd.compiler.ir.layout import Layout
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.memory import Array

Shape = tuple[int, ...]
Form = tuple[str, Shape, Any]  # The kind, the result's shape, and the attributes.

# Workarounds. BUFFERS: the arrays that f creates are tracers. PRODUCTS: `a.dot(b)` is read as
# `a @ b`. TABLES: the plain arrays of a batch loss accept traced indices.
BUFFERS, PRODUCTS, TABLES = "buffers", "products", "tables"

STEP = struct.Struct("4q")
SCALAR_FORMS: list[Form] = [(name, (), (0,) * OPERATIONS[name].arity) for name in OPERATIONS]
OPERATION_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
_LOOP_COST, _FUNCTION_COST = 6, 10  # Factors on a step's compile cost: for an array, and for:
_COSTLY_KINDS = {
    *("exp", "expm1", "log", "log1p", "power", "sin", "cos", "tanh", "gammaln"),
    "contract",
}
_CHECK_INTERVAL = 2**15  # Addresses between two checks of the limits.
_SAMPLE_SIZE = 16  # Elements by which equal arrays are looked up.


class Access(NamedTuple):
    """The positions that a gather reads, or into which a reduction combines."""

    layout: Layout
    index_strides: Shape = ()  # Broadcast the index operand to the layout's shape.
    combiner: str = "add"


class Piece(NamedTuple):
    """A strided view of one step, and its position in an assembled array."""

    address: int
    strides: Shape
    target: Layout


class Assembly(NamedTuple):
    pieces: tuple[Piece, ...]  # They are disjoint.
    zero_address: int  # The value of the elements that no piece covers.


class Contraction(NamedTuple):
    """A loop that adds products of two operands to the result; each has its strides."""

    loop_shape: Shape
    left_strides: Shape
    right_strides: Shape
    result_strides: Shape
    varies: tuple[bool, bool]  # Whether each operand may depend on the input.


class Trace(NamedTuple):
    """A finished tape without its numbers and arrays: all that compiled code depends on."""

    steps: bytes
    forms: tuple[Form, ...]  # Those that follow the scalar ones.
    runs: bytes
    numbers: int
    result: int
    is_typed: bool = False  # Otherwise every value is a float64.
    extra_results: tuple[tuple[int, Shape], ...] = ()  # The address and the shape of each.

    def __repr__(self) -> str:
        return f"<{len(self.steps) // STEP.size} steps>"


def decode_steps(
    steps: bytes | bytearray, forms: Iterable[Form]
) -> Iterator[tuple[Form, int, list[int]]]:
    """Yield each step's form, its result's address, and its operands."""
    known, address = [*SCALAR_FORMS, *forms], 0
    for number, *operands in STEP.iter_unpack(steps):
        yield known[number], address, operands
        address += math.prod(known[number][1])


def _is_identical(array: Array, copy: Array) -> bool:
    if array.dtype != copy.dtype or array.shape != copy.shape:
        return False
    if array.size < 4096 or array.itemsize > 8:
        return array.tobytes() == copy.tobytes()
    return np.array_equal(array.view(f"u{array.itemsize}"), copy.view(f"u{array.itemsize}"))


class Tape:
    is_batch = False  # Whether it must serve any rows, and so has no values.
    copies = True  # Whether the function may yet change an array that it has used.
    requested_workarounds = frozenset[str]()  # Those that could help, should this trace fail.
    workarounds = frozenset[str]()  # Those in force.
    has_fresh_draws = False  # Whether random numbers differ at each run of the compiled code.
    extra_results: Sequence[Any] = ()  # Tracers that the call returns beside its value.
    trace_error: TraceError | None = None  # The first, even if the function caught it.

    def __init__(self, point: Array, deadline: float = math.inf) -> None:
        """Branches are decided by the values at `point`."""
        self.point, self.deadline = point, deadline
        self.steps, self.runs = bytearray(), array("q")
        self.forms: dict[Form, tuple[int, int]] = {}  # Each one's number and size.
        self.numbers: list[float] = []
        self.arrays: dict[int, Array] = {}  # By address.
        self.guards: tuple[list[int], list[int]] = [], []  # What must stay false; and true.
        self.path: dict[int, bool] = {}  # The conditions that a `BranchingTape` assumes.
        self.size, self.next_check = 0, _CHECK_INTERVAL
        self.array_bounds: list[int] = []  # The start and end of each step that is not a scalar.
        self._array_addresses: dict[Hashable, int] = {}
        self.add(("input", point.shape, None))

    def __len__(self) -> int:
        return len(self.steps) // STEP.size

    def __bool__(self) -> bool:
        return True

    @property
    def has_guards(self) -> bool:
        return any(self.guards)

    def make_trace_error(self, reason: str) -> TraceError:
        error = TraceError(reason)
        self.trace_error = self.trace_error or error
        return error

    def check_limits(self) -> None:
        """To be called once `size` has passed `next_check`."""
        if len(self) > costs.MAX_TAPE_STEPS:
            raise self.make_trace_error(f"it takes more than {costs.MAX_TAPE_STEPS:,} operations")
        if time.monotonic() > self.deadline:
            raise self.make_trace_error("tracing it would outlast max_time")
        self.next_check = self.size + _CHECK_INTERVAL

    def add(self, form: Form, a: int = 0, b: int = 0, c: int = 0) -> int:
        known = self.forms.get(form)
        if known is None:
            known = self.forms[form] = len(SCALAR_FORMS) + len(self.forms), math.prod(form[1])
        (number, size), address = known, self.size
        if size:
            self.steps += STEP.pack(number, a, b, c)
            self.size = address + size
            if size > 1:
                self.array_bounds += address, self.size
            if address > self.next_check:
                self.check_limits()
        return address if size else 0

    def add_scalar(self, operation: str, a: int, b: int = 0, c: int = 0) -> int:
        address = self.size
        self.steps += STEP.pack(OPERATION_NUMBERS[operation], a, b, c)
        self.size = address + 1
        if address > self.next_check:
            self.check_limits()
        return address

    def join(self, shape: Shape, runs: list[int]) -> int:
        """Concatenate `runs`, which alternates addresses and lengths."""
        first = len(self.runs)
        self.runs.fromlist(runs)
        return self.add(("join", shape, None), first, len(self.runs))

    def add_number(self, value: float) -> int:
        self.numbers.append(value)
        return -len(self.numbers)

    def _get_array_key(self, array: Array) -> Hashable:
        """Return a key that is likely to differ between arrays that differ."""
        return id(array)

    def add_array(self, array: Array, dtype: DType = FLOAT64) -> int:
        """Return the address of `array`, converted to `dtype`."""
        if array.size == 0:
            return 0
        key = self._get_array_key(array), dtype
        address = self._array_addresses.get(key)
        if address is None or not _is_identical(array, self.arrays[address]):
            address = self._array_addresses[key] = Tape.add(self, ("data", array.shape, dtype))
            self.arrays[address] = array.copy() if self.copies else array
        return address

    def get_step_range(self, address: int) -> tuple[int, int]:
        """Return the start and the end of the step or number that holds `address`."""
        k = bisect_right(self.array_bounds, address)
        return (self.array_bounds[k - 1], self.array_bounds[k]) if k % 2 else (address, address + 1)

    def get_constants(self) -> list[Array]:
        """Return the numbers as one array, and then each array."""
        return [np.array(self.numbers, np.float64), *self.arrays.values()]

    def estimate_compile_cost(self, max_cost: float, *, loops: bool = True) -> float:
        """Return the compile cost in scalar steps, or a bound on the same side of `max_cost`."""
        piece_count = len(self.runs) // 2
        if len(self) + piece_count > max_cost:
            return len(self) + piece_count
        piece_count += sum(len(form[2].pieces) for form in self.forms if form[0] == "assemble")
        if (len(self) + piece_count) * _LOOP_COST * _FUNCTION_COST <= max_cost:
            return len(self) + piece_count
        return piece_count * _LOOP_COST / 4 + sum(
            (_LOOP_COST if loops and (shape or kind not in OPERATIONS) else 1)
            * (_FUNCTION_COST if kind in _COSTLY_KINDS else 1)
            for (kind, shape, _), _, _ in decode_steps(self.steps, self.forms)
        )

    def get_trace(self, result: int) -> Trace:
        extras = tuple([(x.address, x.shape) for x in self.extra_results])  # This may add steps.
        steps, forms, runs = bytes(self.steps), tuple(self.forms), self.runs.tobytes()
        return Trace(steps, forms, runs, len(self.numbers), result, self.is_batch, extras)

    def decide_branch(self, condition: int) -> bool:
        """Return the value of `condition` at `point`, and add a guard for it."""
        truth = bool(self.get_values()[condition] != 0)
        self.guards[truth].append(condition)
        return truth

    def get_values(self) -> Array:
        """Return the values of all steps so far at `point`, by address."""
        return self.interpreter.evaluate_new_steps(self)

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter()


class BatchTape(Tape):
    """The tape of a loss that is traced once, and then serves every batch.

    Equal numbers, arrays and steps are recorded once.
    """

    is_batch = True

    def __init__(self) -> None:
        self._addresses: dict[Hashable, int] = {}
        super().__init__(np.empty(0))

    def add(self, form: Form, a: int = 0, b: int = 0, c: int = 0) -> int:
        if (key := (form, a, b, c)) not in self._addresses:
            self._addresses[key] = super().add(form, a, b, c)
        return self._addresses[key]

    def add_scalar(self, operation: str, a: int, b: int = 0, c: int = 0) -> int:
        return self.add(SCALAR_FORMS[OPERATION_NUMBERS[operation]], a, b, c)

    def join(self, shape: Shape, runs: list[int]) -> int:
        if (key := (shape, *runs)) not in self._addresses:
            self._addresses[key] = super().join(shape, runs)
        return self._addresses[key]

    def add_number(self, value: float) -> int:
        if (key := float(value).hex()) not in self._addresses:
            self._addresses[key] = super().add_number(value)
        return self._addresses[key]

    def _get_array_key(self, array: Array) -> Hashable:
        sample = array.flat[:: 1 + array.size // _SAMPLE_SIZE]
        return array.shape, array.dtype, sample.tobytes()

    def get_values(self) -> Array:
        raise self.make_trace_error(
            "it branches or selects by a value that changes from batch to batch; "
            "choose with np.where, np.maximum or np.clip, and multiply by a mask"
        )


def extract_point_trace(tape: Tape, result: int, count: int) -> Trace | None:
    """Return the steps on scalars, with each array as one more input; None unless pointwise."""
    inputs = tape.point.size
    scalars = {address: address for address in range(inputs)}
    vectors = {address: inputs + k for k, address in enumerate(tape.arrays)}
    steps, size = bytearray(STEP.pack(len(SCALAR_FORMS), 0, 0, 0)), inputs + len(vectors)
    first = size
    try:
        for (kind, shape, attributes), address, operands in decode_steps(tape.steps, tape.forms):
            if kind == "input":
                continue
            if shape and math.prod(shape) != count:
                return None
            if kind == "read" and not any(attributes):
                vectors[address] = operands[0] if operands[0] < 0 else scalars[operands[0]]
            elif kind != "data":
                number = OPERATION_NUMBERS[kind]
                for k, stride in enumerate(attributes):
                    if operands[k] >= 0:
                        operands[k] = (vectors if stride else scalars)[operands[k]]
                steps += STEP.pack(number, *operands)
                (vectors if shape else scalars)[address], size = size, size + 1
        forms = (("input", (first,), None),)
        return Trace(bytes(steps), forms, b"", len(tape.numbers), vectors[result])
    except KeyError:
        return None
