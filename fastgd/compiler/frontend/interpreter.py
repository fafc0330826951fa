"""The memory and tables with which the interpreter's kernels run a tape, finished or not."""

import math
from array import array
from itertools import islice
from typing import Any

import numpy as np

from fastgd import budget, costs
from fastgd.compiler.ir.layout import Layout, Shape, merge_axes
from fastgd.kernels.loops import interpreter as kernels
from fastgd.kernels.loops.interpreter import FORM_DTYPE, InterpreterState
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.memory import Array
from fastgd.runtime.special import link_special_functions

_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
_REDUCTIONS = {"add": kernels.SCATTER, "maximum": kernels.MAXIMUM, "minimum": kernels.MINIMUM}
_STEP_WORK = 8  # Of one step's bookkeeping, in values.


def _make_form(
    kind: int,
    size: int,
    *,
    operation: str = "add",
    count: int = 0,
    table: int = -1,
    columns: int = 1,
    rows: int = 1,
    repeats: int = 1,
    strides: tuple[int, ...] = (),
    varies: tuple[bool, bool] = (True, True),
) -> tuple[Any, ...]:
    arity, strides = OPERATIONS[operation].arity, (*strides, 0, 0, 0, 0, 0, 0)[:6]
    return (
        kind,
        size,
        _NUMBERS[operation],
        arity,
        count,
        table,
        rows,
        columns,
        repeats,
        strides,
        varies,
    )


_SCALARS = np.array(
    [_make_form(kernels.ELEMENTWISE, 1, operation=name) for name in OPERATIONS], FORM_DTYPE
)


class Interpreter:
    """It belongs to one tape, but does not hold it, so that both are freed at once."""

    def __init__(self) -> None:
        link_special_functions()
        self.forms, self.tables = _SCALARS.copy(), array("d", [0.0] * 3)
        self.values, self.partials, self.derivatives = np.zeros(0), np.zeros((3, 0)), np.zeros(0)
        self._forms = self._steps = self._size = self._numbers = self._arrays = 0  # Loaded so far.

    def _add_table(self, positions: Array) -> int:
        start = len(self.tables)
        self.tables.frombytes(positions.astype(np.float64).tobytes())
        return start

    def _lower_contraction(self, size: int, contraction: Any) -> tuple[Any, ...]:
        """Lower to a matrix product over the longest axes, which is repeated over the others."""
        loop_shape, *all_strides, varies = contraction
        if len(loop_shape) > 3:
            layouts = merge_axes([Layout(loop_shape, 0, strides) for strides in all_strides])
            loop_shape, all_strides = layouts[0].shape, [layout.strides for layout in layouts]
        # Each axis has a length, and a stride in the left operand, the right one and the result.
        axes = sorted(zip(loop_shape, *all_strides, strict=True))

        def pop_axis(absent: int) -> tuple[int, ...]:
            candidates = [k for k, axis in enumerate(axes) if not axis[absent]]
            return axes.pop(candidates[-1]) if candidates else (1, 0, 0, 0)

        inner, row, column = pop_axis(3), pop_axis(2), pop_axis(1)
        table = 0  # The tables begin with three zeros.
        if axes:
            shape, *outer_strides = zip(*axes, strict=True)
            offsets = [Layout(shape, 0, strides).compute_positions() for strides in outer_strides]
            table = self._add_table(np.stack(offsets, axis=-1))
        return _make_form(
            kernels.MATMUL,
            size,
            count=inner[0],
            table=table,
            rows=row[0],
            columns=column[0],
            repeats=math.prod(axis[0] for axis in axes),
            strides=(row[1], inner[1], inner[2], column[2], row[3], column[3]),
            varies=varies,
        )

    def _lower_form(self, kind: str, shape: Shape, attributes: Any) -> tuple[Any, ...]:
        size = math.prod(shape)
        match kind:
            case "input" | "data":
                return _make_form(kernels.LEAF, size)
            case "read":
                table = self._add_table(Layout(shape, 0, attributes).compute_positions())
                return _make_form(kernels.GATHER, size, table=table)
            case "gather":
                return _make_form(kernels.GATHER, size)
            case "assemble":
                addresses = np.full(size, attributes.zero_address)
                for address, strides, target in attributes.pieces:
                    source = Layout(target.shape, address, strides)
                    addresses[target.compute_positions()] = source.compute_positions()
                return _make_form(kernels.GATHER, size, table=self._add_table(addresses))
            case "reduce":
                layout, _, combiner = attributes
                if size == 1 and combiner == "add":
                    return _make_form(kernels.SUM, 1, count=layout.size)
                table = -1 if layout.index_length else self._add_table(layout.compute_positions())
                return _make_form(_REDUCTIONS[combiner], size, count=layout.size, table=table)
            case "join":
                return _make_form(kernels.CONCATENATE, size)
            case "contract":
                return self._lower_contraction(size, attributes)
        return _make_form(kernels.ELEMENTWISE, size, operation=kind, strides=attributes)

    def _reserve_values(self, tape: Any, headroom: float) -> None:
        needed = tape.size + len(tape.numbers)
        if needed > costs.MAX_TAPE_VALUES:
            raise tape.make_trace_error(f"it computes more than {costs.MAX_TAPE_VALUES:,} values")
        if needed > self.values.size:
            values, self.values = self.values, np.zeros(int(needed * (1 + headroom)) + 1)
            self.values[: self._size], self._numbers = values[: self._size], 0
            self.partials = np.empty((3, self.values.size))

    def _load_tape(self, tape: Any, headroom: float) -> InterpreterState:
        """Load what has been recorded since the last call."""
        self._reserve_values(tape, headroom)
        if new_count := len(tape.forms) - self._forms:
            forms = [self._lower_form(*form) for form in islice(reversed(tape.forms), new_count)]
            self.forms = np.concatenate(
                [self.forms, np.array(forms[::-1], FORM_DTYPE)], dtype=FORM_DTYPE
            )
        if len(tape.numbers) > self._numbers:
            self.values[::-1][self._numbers : len(tape.numbers)] = tape.numbers[self._numbers :]
        for address in islice(reversed(tape.arrays), len(tape.arrays) - self._arrays):
            self.values[address : address + tape.arrays[address].size] = tape.arrays[
                address
            ].ravel()
        self._forms, self._numbers, self._arrays = map(len, (tape.forms, tape.numbers, tape.arrays))
        steps, runs = np.frombuffer(tape.steps, np.int64), np.frombuffer(tape.runs, np.int64)
        tables = np.frombuffer(self.tables)
        return InterpreterState(
            steps.reshape(-1, 4), self.forms, runs, tables, self.values, self.partials
        )

    def evaluate_new_steps(self, tape: Any) -> Array:
        """Return the values so far, while the tape is still being recorded."""
        if self._size < tape.size or self._numbers < len(tape.numbers):
            state = self._load_tape(tape, headroom=1.0)
            self.values[: tape.point.size] = tape.point
            kernels.evaluate_tape(state, self._steps, self._size)
            self._steps, self._size = len(tape), tape.size
        return self.values

    def finalize_tape(self, tape: Any) -> Interpreter:
        """Nothing more can be recorded after this."""
        self.state, self._size = self._load_tape(tape, headroom=0.0), tape.size
        self.derivatives = np.zeros(self.values.size)
        forms = self.forms[self.state.steps[:, 0][self.state.steps[:, 0] >= len(_SCALARS)]]
        forms = forms[forms["kind"] == kernels.MATMUL]
        products = (forms["rows"] * forms["count"] * forms["columns"] * forms["repeats"]).sum()
        self.work = int(3 * (tape.size + _STEP_WORK * len(tape)) + products)
        return self

    def evaluate(self, x: Array) -> Array:
        self.values[: x.size] = x
        kernels.evaluate_tape(self.state, 0, 0)
        return self.values

    def _compute_adjoints(self, result: int) -> Array:
        self.derivatives.fill(0.0)
        self.derivatives[result] = 1.0
        kernels.propagate_adjoints(self.state, self.derivatives, self._size)
        return self.derivatives

    def compute_gradient(self, x: Array, result: int, out: Array, value_cutoff: float) -> float:
        """Return the value at `result`; write its gradient to `out`, or NaN above the cutoff."""
        if not (value := float(self.evaluate(x)[result])) <= value_cutoff:
            out[:] = math.nan
        else:
            out[:] = self._compute_adjoints(result)[: x.size]
        return value

    def multiply_hessian(self, result: int, x: Array, directions: Array) -> Array:
        """Return the product of each row of `directions` and the Hessian of `result` at x."""
        self.evaluate(x)
        adjoints, products = self._compute_adjoints(result), np.empty(directions.shape)
        tangents, seeds = np.zeros((2, adjoints.size))
        for direction, product in zip(directions, products, strict=True):
            budget.charge_work(0)
            tangents[: x.size] = direction
            kernels.propagate_tangents(self.state, tangents)
            seeds.fill(0.0)
            kernels.add_curvature_terms(self.state, adjoints, tangents, seeds)
            kernels.propagate_adjoints(self.state, seeds, self._size)
            product[:] = seeds[: x.size]
        return products

    def jacobian(self, result: int, rows: Array) -> None:
        """Fill `rows[k]` with the derivatives by input k of the values from `result` on."""
        kernels.compute_jacobian(self.state, self.derivatives, result, rows)

    def compute_jacobian(self, x: Array, result: int, output_count: int) -> Array:
        """Return the outputs x variables Jacobian of the values from `result` on.

        It takes one reverse pass per output or one forward pass per variable, whichever are fewer.
        """
        self.evaluate(x)
        matrix = np.empty((output_count, x.size))
        if output_count <= x.size:
            for k, row in enumerate(matrix):
                row[:] = self._compute_adjoints(result + k)[: x.size]
            return matrix
        self.derivatives.fill(0.0)
        self.jacobian(result, columns := np.empty(matrix.shape[::-1]))
        matrix[:] = columns.T
        return matrix
