"""Tape interpreter, for functions that are too long to compile or are retraced too often.

`evaluate_tape` stores every value, and the partial derivatives of each elementwise step. So
`propagate_adjoints` (reverse mode) and `propagate_tangents` (forward mode) need no table of
operations. With `add_curvature_terms` between them, they give second derivatives.

Values, adjoints and tangents are indexed by address. A negative address counts from the end, where
the tape's constants are stored. A form describes a step's operation and shapes.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.model.operation_dispatch import differentiate_partials, evaluate_operation
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, Real, broadcast_scalar, sum_lanes, where

# The first forms are the scalar operations, in the order of OPERATIONS.
SCALAR_FORM_COUNT = len(OPERATIONS)
# Step kinds.
LEAF, ELEMENTWISE, GATHER, SCATTER, SUM, CONCATENATE, MATMUL, MAXIMUM, MINIMUM = range(9)

FORM_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("size", np.int64),  # Number of entries in the result.
        ("operation", np.int64),
        ("arity", np.int64),
        ("count", np.int64),  # Number of summed terms: in total, or per entry of a matrix product.
        # Offset into `index_tables`, or -1 if the second operand holds the indices.
        ("table", np.int64),
        ("rows", np.int64),  # Row count of a matrix product.
        ("columns", np.int64),
        # Number of matrix products. `table` has the offsets of each one's three matrices.
        ("repeats", np.int64),
        # One per operand; for a matrix product, the row and column strides of all three matrices.
        ("strides", np.int64, 6),
        # Whether each operand of a matrix product may depend on the input.
        ("varies", np.int64, 2),
    ]
)


class InterpreterState(NamedTuple):
    # Each row is a form index and three operand addresses. Results are stored consecutively.
    steps: Array
    forms: Array
    segments: Array  # The (address, length) pairs that concatenations copy.
    # Gather and scatter indices, stored as floats like the indices in `values`.
    index_tables: Array
    values: Array
    partials: Array  # One row per operand.


@inlined
def _multiply_strong_zero(a: Real, b: Real) -> Real:
    """Return a * b, or 0 if either is 0, so that NaN or inf in an untaken branch is dropped."""
    return where(a == 0.0, 0.0, where(b == 0.0, 0.0, a * b))


@inlined
def _load_operand(array: Array, address: int, stride: int, j: int) -> Real:
    return array[lane_slice(address + j)] if stride else broadcast_scalar(array[address])


@kernel
def _add_scaled_strided(
    target: Array,
    target_start: int,
    target_stride: int,
    factor: float,
    source: Array,
    source_start: int,
    source_stride: int,
    count: int,
) -> None:
    vector_end = count - count % LANES if target_stride == 1 and source_stride == 1 else 0
    for j in range(0, vector_end, LANES):
        target[lane_slice(target_start + j)] += factor * source[lane_slice(source_start + j)]
    for j in range(vector_end, count):
        target[target_start + j * target_stride] += (
            factor * source[source_start + j * source_stride]
        )


class _StridedMatrix(NamedTuple):
    array: Array
    start: int
    row_stride: int
    column_stride: int


@inlined
def _transpose_view(matrix: _StridedMatrix) -> _StridedMatrix:
    return _StridedMatrix(matrix.array, matrix.start, matrix.column_stride, matrix.row_stride)


@kernel
def _add_matmul(
    out: _StridedMatrix,
    a: _StridedMatrix,
    b: _StridedMatrix,
    row_count: int,
    inner_size: int,
    column_count: int,
) -> None:
    """Add a @ b to `out`, with the longest contiguous axis as the innermost loop."""
    dot_length = inner_size if a.column_stride == 1 and b.row_stride == 1 else 0
    row_length = column_count if out.column_stride == 1 and b.column_stride == 1 else 0
    column_length = row_count if out.row_stride == 1 and a.row_stride == 1 else 0
    if column_length > max(dot_length, row_length):
        out, a, b = _transpose_view(out), _transpose_view(b), _transpose_view(a)
        row_count, column_count, row_length = column_count, row_count, column_length
    vector_end = dot_length - dot_length % LANES
    for i in range(row_count):
        out_start, a_start = out.start + i * out.row_stride, a.start + i * a.row_stride
        if row_length > dot_length:
            for k in range(inner_size):
                factor = a.array[a_start + k * a.column_stride]
                _add_scaled_strided(
                    out.array,
                    out_start,
                    1,
                    factor,
                    b.array,
                    b.start + k * b.row_stride,
                    1,
                    column_count,
                )
            continue
        for j in range(column_count):
            b_start, sums, scalar_sum = b.start + j * b.column_stride, broadcast_scalar(0.0), 0.0
            for k in range(0, vector_end, LANES):
                sums += a.array[lane_slice(a_start + k)] * b.array[lane_slice(b_start + k)]
            for k in range(vector_end, inner_size):
                scalar_sum += (
                    a.array[a_start + k * a.column_stride] * b.array[b_start + k * b.row_stride]
                )
            out.array[out_start + j * out.column_stride] += sum_lanes(sums) + scalar_sum


@inlined
def _get_matrix(
    state: InterpreterState, form: Any, repeat: int, k: int, array: Array, address: int
) -> _StridedMatrix:
    """Return the left operand, the right operand or the result of a product, for k = 0, 1, 2."""
    start = address + int(state.index_tables[form.table + 3 * repeat + k])
    return _StridedMatrix(array, start, form.strides[2 * k], form.strides[2 * k + 1])


@kernel
def _apply_matmul(
    state: InterpreterState, i: int, left: Array, right: Array, array: Array, out_address: int
) -> None:
    step = state.steps[i]
    form = state.forms[step[0]]
    for repeat in range(form.repeats):
        a = _get_matrix(state, form, repeat, 0, left, step[1])
        b = _get_matrix(state, form, repeat, 1, right, step[2])
        result = _get_matrix(state, form, repeat, 2, array, out_address)
        _add_matmul(result, a, b, form.rows, form.count, form.columns)


@inlined
def _get_index(state: InterpreterState, form: Any, step: Array, j: int) -> int:
    return int(state.index_tables[form.table + j] if form.table >= 0 else state.values[step[2] + j])


@kernel
def _select_extrema(state: InterpreterState, i: int, out_address: int) -> None:
    """Evaluate a maximum or minimum, and count each result's tied elements in `partials[0]`."""
    step, values, tie_counts = state.steps[i], state.values, state.partials[0]
    form = state.forms[step[0]]
    sign = 1.0 if form.kind == MAXIMUM else -1.0
    for j in range(out_address, out_address + form.size):
        values[j], tie_counts[j] = -sign * np.inf, 0.0
    for j in range(form.count):
        value, target = values[step[1] + j], out_address + _get_index(state, form, step, j)
        if sign * value > sign * values[target] or np.isnan(value):
            values[target], tie_counts[target] = value, 1.0
        elif value == values[target]:
            tie_counts[target] += 1.0


@kernel
def _differentiate_extrema(
    state: InterpreterState, i: int, array: Array, out_address: int, is_reverse: np.bool_
) -> None:
    """Propagate adjoints or tangents. Tied elements have equal weights."""
    step = state.steps[i]
    form = state.forms[step[0]]
    for j in range(form.count):
        source, target = step[1] + j, out_address + _get_index(state, form, step, j)
        if state.values[source] == state.values[target]:
            if is_reverse:
                array[source] += array[target] / state.partials[0, target]
            else:
                array[target] += array[source] / state.partials[0, target]


@kernel
def _apply_structural_step(state: InterpreterState, i: int, array: Array, out_address: int) -> None:
    """Apply a gather, scatter, sum or concatenation to values or tangents.

    For a matrix product, a maximum or a minimum, only zero the result.
    """
    step = state.steps[i]
    form, source = state.forms[step[0]], step[1]
    if form.kind == GATHER:
        for j in range(form.size):
            array[out_address + j] = array[source + _get_index(state, form, step, j)]
        return
    for j in range(form.size):
        array[out_address + j] = 0.0
    if form.kind == SCATTER:
        for j in range(form.count):
            array[out_address + _get_index(state, form, step, j)] += array[source + j]
    elif form.kind == SUM:
        vector_end, sums = form.count - form.count % LANES, broadcast_scalar(0.0)
        for j in range(0, vector_end, LANES):
            sums += array[lane_slice(source + j)]
        array[out_address] = sum_lanes(sums)
        _add_scaled_strided(
            array, out_address, 0, 1.0, array, source + vector_end, 1, form.count - vector_end
        )
    elif form.kind == CONCATENATE:
        for segment in range(step[1], step[2], 2):
            source, count = state.segments[segment], state.segments[segment + 1]
            _add_scaled_strided(array, out_address, 1, 1.0, array, source, 1, count)
            out_address += count


@inlined
def _add_matmul_adjoints(
    state: InterpreterState, i: int, adjoints: Array, operands: Array, out: Array, out_address: int
) -> None:
    """Add the result's `adjoints`, times each of the `operands`, to the other one's `out`."""
    step = state.steps[i]
    form = state.forms[step[0]]
    for repeat in range(form.repeats):
        out_adjoint = _get_matrix(state, form, repeat, 2, adjoints, out_address)
        if form.varies[0]:
            a = _get_matrix(state, form, repeat, 0, out, step[1])
            b = _get_matrix(state, form, repeat, 1, operands, step[2])
            _add_matmul(a, out_adjoint, _transpose_view(b), form.rows, form.columns, form.count)
        if form.varies[1]:
            a = _get_matrix(state, form, repeat, 0, operands, step[1])
            b = _get_matrix(state, form, repeat, 1, out, step[2])
            _add_matmul(b, _transpose_view(a), out_adjoint, form.count, form.rows, form.columns)


@kernel
def _apply_structural_adjoint(
    state: InterpreterState, i: int, adjoints: Array, out_address: int
) -> None:
    """Apply the transpose of `_apply_structural_step`, or a product's or extremum's adjoint."""
    step = state.steps[i]
    form, source = state.forms[step[0]], step[1]
    if form.kind == GATHER:
        for j in range(form.size):
            adjoints[source + _get_index(state, form, step, j)] += adjoints[out_address + j]
    elif form.kind == SCATTER:
        for j in range(form.count):
            adjoints[source + j] += adjoints[out_address + _get_index(state, form, step, j)]
    elif form.kind == SUM:
        _add_scaled_strided(adjoints, source, 1, 1.0, adjoints, out_address, 0, form.count)
    elif form.kind == CONCATENATE:
        for segment in range(step[1], step[2], 2):
            source, count = state.segments[segment], state.segments[segment + 1]
            _add_scaled_strided(adjoints, source, 1, 1.0, adjoints, out_address, 1, count)
            out_address += count
    elif form.kind == MATMUL:
        _add_matmul_adjoints(state, i, adjoints, state.values, adjoints, out_address)
    elif form.kind >= MAXIMUM:
        _differentiate_extrema(state, i, adjoints, out_address, np.True_)


@inlined
def _store_results(state: InterpreterState, address: Any, arity: int, results: Any) -> None:
    state.values[address], state.partials[0][address] = results[0], results[1]
    if arity > 1:
        state.partials[1][address] = results[2]
    if arity > 2:
        state.partials[2][address] = results[3]


@kernel
def evaluate_tape(state: InterpreterState, first_step: int, out_address: int) -> None:
    """Evaluate the steps from `first_step` on, storing their results from `out_address` on."""
    steps, values = state.steps, state.values
    for i in range(first_step, steps.shape[0]):
        form, a, b, c = state.forms[steps[i, 0]], steps[i, 1], steps[i, 2], steps[i, 3]
        if form.kind == ELEMENTWISE:
            vector_end, strides = form.size - form.size % LANES, form.strides
            for j in range(0, vector_end, LANES):
                vectors = evaluate_operation(
                    form.operation,
                    (
                        _load_operand(values, a, strides[0], j),
                        _load_operand(values, b, strides[1], j),
                        _load_operand(values, c, strides[2], j),
                    ),
                )
                _store_results(state, lane_slice(out_address + j), form.arity, vectors)
            for j in range(vector_end, form.size):
                scalars = evaluate_operation(
                    form.operation,
                    (
                        values[a + j * strides[0]],
                        values[b + j * strides[1]],
                        values[c + j * strides[2]],
                    ),
                )
                _store_results(state, out_address + j, form.arity, scalars)
        elif form.kind >= MAXIMUM:
            _select_extrema(state, i, out_address)
        elif form.kind != LEAF:
            _apply_structural_step(state, i, values, out_address)
            if form.kind == MATMUL:
                _apply_matmul(state, i, values, values, values, out_address)
        out_address += form.size


@kernel
def propagate_adjoints(state: InterpreterState, adjoints: Array, end_address: int) -> None:
    """Add each step's adjoint, times its Jacobian, to its operands', from the last step back.

    `adjoints` holds the seeds on entry. `end_address` is one past the last step's result.
    """
    steps, partials, out_address = state.steps, state.partials, end_address
    for i in range(steps.shape[0] - 1, -1, -1):
        form = state.forms[steps[i, 0]]
        out_address -= form.size
        if steps[i, 0] < SCALAR_FORM_COUNT:
            for k in range(form.arity):
                adjoints[steps[i, 1 + k]] += _multiply_strong_zero(
                    adjoints[out_address], partials[k, out_address]
                )
        elif form.kind == ELEMENTWISE:
            vector_end = form.size - form.size % LANES
            for k in range(form.arity):
                operand, stride, sums = steps[i, 1 + k], form.strides[k], broadcast_scalar(0.0)
                for j in range(0, vector_end, LANES):
                    contribution = _multiply_strong_zero(
                        adjoints[lane_slice(out_address + j)],
                        partials[k][lane_slice(out_address + j)],
                    )
                    if stride:
                        adjoints[lane_slice(operand + j)] += contribution
                    else:
                        sums += contribution
                adjoints[operand] += sum_lanes(sums)
                for j in range(vector_end, form.size):
                    adjoints[operand + j * stride] += _multiply_strong_zero(
                        adjoints[out_address + j], partials[k, out_address + j]
                    )
        else:
            _apply_structural_adjoint(state, i, adjoints, out_address)


@kernel
def propagate_tangents(state: InterpreterState, tangents: Array) -> None:
    """Compute the directional derivative of every value, from the input's `tangents`."""
    steps, partials, out_address = state.steps, state.partials, 0
    for i in range(steps.shape[0]):
        form = state.forms[steps[i, 0]]
        if form.kind == ELEMENTWISE:
            vector_end = form.size - form.size % LANES
            for j in range(0, vector_end, LANES):
                sums = broadcast_scalar(0.0)
                for k in range(form.arity):
                    operand_tangents = _load_operand(tangents, steps[i, 1 + k], form.strides[k], j)
                    sums += _multiply_strong_zero(
                        operand_tangents, partials[k][lane_slice(out_address + j)]
                    )
                tangents[lane_slice(out_address + j)] = sums
            for j in range(vector_end, form.size):
                scalar_sum = 0.0
                for k in range(form.arity):
                    operand_tangent = tangents[steps[i, 1 + k] + j * form.strides[k]]
                    scalar_sum += _multiply_strong_zero(
                        operand_tangent, partials[k, out_address + j]
                    )
                tangents[out_address + j] = scalar_sum
        elif form.kind != LEAF:
            _apply_structural_step(state, i, tangents, out_address)
            if form.kind == MATMUL and form.varies[0]:
                _apply_matmul(state, i, tangents, state.values, tangents, out_address)
            if form.kind == MATMUL and form.varies[1]:
                _apply_matmul(state, i, state.values, tangents, tangents, out_address)
            if form.kind >= MAXIMUM:
                _differentiate_extrema(state, i, tangents, out_address, np.False_)
        out_address += form.size


@kernel
def compute_jacobian(
    state: InterpreterState, tangents: Array, result_address: int, out: Array
) -> None:
    """Fill `out[k]` with the derivatives by input k of the values from `result_address` on."""
    for k in range(out.shape[0]):
        tangents[k] = 1.0
        propagate_tangents(state, tangents)
        for j in range(out.shape[1]):
            out[k, j] = tangents[result_address + j]
        tangents[k] = 0.0


@kernel
def add_curvature_terms(
    state: InterpreterState, adjoints: Array, tangents: Array, seeds: Array
) -> None:
    """Add each step's adjoint, times its Jacobian's derivative along `tangents`, to `seeds`.

    `propagate_adjoints` turns these seeds into a Hessian-vector product.
    """
    steps, values, out_address = state.steps, state.values, 0
    for i in range(steps.shape[0]):
        form = state.forms[steps[i, 0]]
        if form.kind == ELEMENTWISE:
            strides = form.strides
            for j in range(form.size):
                a = steps[i, 1] + j * strides[0]
                b = steps[i, 2] + j * strides[1]
                c = steps[i, 3] + j * strides[2]
                terms = differentiate_partials(
                    form.operation,
                    (values[a], values[b], values[c], tangents[a], tangents[b], tangents[c]),
                )
                for k in range(form.arity):
                    if terms[k] != 0.0:
                        seeds[steps[i, 1 + k] + j * strides[k]] += _multiply_strong_zero(
                            adjoints[out_address + j], terms[k]
                        )
        elif form.kind == MATMUL and form.varies[0] and form.varies[1]:
            _add_matmul_adjoints(state, i, adjoints, tangents, seeds, out_address)
        out_address += form.size
