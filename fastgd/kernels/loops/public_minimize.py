"""The public L-BFGS kernel, which runs the search of `fastgd.minimize` with no Python."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd import checks
from fastgd.kernels.loops.local_search import (
    NEW_RUN,
    RELATIVE_NOISE,
    SEARCH_STATE_DTYPE,
    SearchBatch,
)
from fastgd.kernels.loops.minimize import run_lbfgs
from fastgd.kernels.loops.monitor import MINIMUM, MONITOR_DTYPE, RUNNING, UNVERIFIED
from fastgd.kernels.loops.search_direction import WORKSPACE_ROWS
from fastgd.kernels.loops.user_objectives import (
    CURRENT_X,
    INITIAL_X,
    MAX_ABS_X,
    VALUE_CUTOFF,
    FunctionObjective,
    RunArrays,
)
from fastgd.runtime.calls import FunctionPointer
from fastgd.runtime.closures import (
    higher_order_kernel,
    is_jit_function,
    make_callback,
    raise_callback_error,
    replace_in_jit,
)
from fastgd.runtime.jit import Record, allocating_kernel, check_array_type, inlined, record
from fastgd.runtime.memory import Array, pad_to_lanes
from fastgd.runtime.native_gradient import NativeGradient
from fastgd.runtime.unlinked_calls import make_unlinked_call

# With more variables, a Hessian costs more than the default `max_steps` of L-BFGS.
_MAX_HESSIAN_VARIABLES = 512
_DIFFERENCE_STEP = 1e-6
_MAX_FLOAT = sys.float_info.max
# A restart displaces each variable by about this fraction of its scale.
_DISPLACEMENT = 0.02
# A restart has returned if at most these fractions remain: of the displacement, and of the
# gradient and the increase in value that it caused.
_MAX_REMAINING_DISPLACEMENT, _MAX_REMAINING_GRADIENT, _MAX_REMAINING_INCREASE = 0.02, 1e-3, 1e-6
_SUM_NOISE = 100 * RELATIVE_NOISE  # The relative rounding error of a long sum.
# Rows of `_Search.points`: the result so far, the scales, a restart's start, and a gradient.
_BEST, _SCALE, _DISPLACED, _GRADIENT = range(4)


@record
class _Search(Record):
    """One run of the L-BFGS kernel, which can be restarted."""

    function: FunctionObjective
    runs: RunArrays
    batch: SearchBatch
    job_counter: Array
    points: Array

    def run_from(self, start_row: int, max_steps: int) -> None:
        monitor, state = self.runs.monitors[0], self.batch.states[0]
        monitor.epoch, monitor.status, monitor.stride = 0, RUNNING, 1
        monitor.target, monitor.divergence_threshold = -_MAX_FLOAT, _MAX_FLOAT
        state.init_stage, state.has_kinks, state.check_countdown = NEW_RUN, 0, 0
        iterates, self.job_counter[0] = self.runs.iterates[0], 0
        for j in range(self.batch.variable_count):
            for row in range(MAX_ABS_X):
                iterates[row, j] = self.points[start_row, j]
            iterates[MAX_ABS_X, j] = max(self.points[_SCALE, j], abs(self.points[start_row, j]))
        run_lbfgs(self.job_counter, self.function, self.runs, self.batch, max_steps)

    def accept_run(self) -> tuple[float, int]:
        """Make the end of the last run the result. Return its value and its status."""
        iterates, max_scale = self.runs.iterates[0], 0.0
        for j in range(self.batch.variable_count):
            max_scale = max(max_scale, iterates[MAX_ABS_X, j])
        for j in range(self.batch.variable_count):
            # A variable that starts and ends at 0 has no scale of its own, if only the error of
            # the Hessian's differences has moved it.
            x, scale = iterates[CURRENT_X, j], iterates[MAX_ABS_X, j]
            stays_at_zero = iterates[INITIAL_X, j] == 0.0 and abs(x) <= _SUM_NOISE * max_scale
            has_no_scale = stays_at_zero and scale <= _DIFFERENCE_STEP * max_scale
            self.points[_BEST, j], self.points[_SCALE, j] = x, 1.0 if has_no_scale else scale
        return self.runs.monitors[0].loss, self.runs.monitors[0].status

    def displace_best(self, sign: float) -> None:
        for j in range(self.batch.variable_count):
            sine = math.sin((j + 1.0) ** 2)  # An irregular direction with no small entry.
            offset = 0.5 * (sine + math.copysign(1.0, sine)) * self.points[_SCALE, j]
            self.points[_DISPLACED, j] = self.points[_BEST, j] + sign * _DISPLACEMENT * offset

    def evaluate_row(self, row: int) -> tuple[float, float]:
        """Return the value at a row of `points`, and the 1-norm of its scaled gradient."""
        points, norm = self.points, 0.0
        value = self.function.evaluate(points[row : row + 1], points[_GRADIENT : _GRADIENT + 1])
        for j in range(self.batch.variable_count):
            norm += abs(points[_GRADIENT, j]) * points[_SCALE, j]
        return value, norm

    def has_returned(self) -> bool:
        """Return whether the last run went back from row _DISPLACED to a stationary row _BEST."""
        value, gradient_norm = self.evaluate_row(_BEST)
        displaced_value, displaced_norm = self.evaluate_row(_DISPLACED)
        noise, increase = _SUM_NOISE * abs(value), displaced_value - value
        has_returned = (
            noise < increase < math.inf
            and gradient_norm <= _MAX_REMAINING_GRADIENT * displaced_norm < math.inf
            and abs(self.runs.monitors[0].loss - value)
            <= noise + _MAX_REMAINING_INCREASE * increase
        )
        for j in range(self.batch.variable_count):
            best = self.points[_BEST, j]
            max_distance = _MAX_REMAINING_DISPLACEMENT * abs(self.points[_DISPLACED, j] - best)
            has_returned &= abs(self.runs.iterates[0, CURRENT_X, j] - best) <= max_distance
        return has_returned


@inlined
def _find_minimum(search: _Search, max_steps: int) -> tuple[float, bool]:
    """Search from row _BEST, and leave the result there.

    If the search stalls and no Hessian verifies a minimum, it is restarted on two opposite
    sides. That escapes a saddle or an inflection, and returns to an isolated minimum.
    """
    monitor = search.runs.monitors[0]
    search.run_from(_BEST, max_steps)
    value, status = search.accept_run()
    step_count, return_count, attempt_count, sign = monitor.epoch, 0, 0, 1.0
    while status == UNVERIFIED and attempt_count < 2 and step_count < max_steps:
        search.displace_best(sign)
        search.run_from(_DISPLACED, max_steps)
        sign, attempt_count, noise = -sign, attempt_count + 1, _SUM_NOISE * abs(value)
        is_certified = monitor.status == MINIMUM and monitor.loss <= value + noise
        if not is_certified and search.has_returned():
            return_count += 1
        elif is_certified or monitor.loss < value - noise:
            value, status = search.accept_run()
            step_count, return_count, attempt_count = step_count + monitor.epoch + 1, 0, 0
    return value, status == MINIMUM or return_count == 2


@allocating_kernel
def _run_search(
    function: FunctionObjective, x: Array, tol: float, max_steps: int
) -> tuple[float, bool]:
    size = x.size
    width = pad_to_lanes(max(size + 1, 8))  # Eight entries hold the products of the pairs.
    matrix_size = width if size <= _MAX_HESSIAN_VARIABLES else 0
    bounds, points = np.zeros((2, width)), np.zeros((_GRADIENT + 1, width))
    for j in range(size):
        bounds[0, j], bounds[1, j], points[_BEST, j] = -math.inf, math.inf, x[j]
    batch = SearchBatch(
        np.zeros(1, SEARCH_STATE_DTYPE),
        np.zeros((1, WORKSPACE_ROWS, width)),
        np.zeros((1, 2, matrix_size, matrix_size)),
        bounds,
        size,
        0,
        tol,
        _DIFFERENCE_STEP,
        0.0,
        0.0,
    )
    monitors, iterates = np.zeros(1, MONITOR_DTYPE), np.zeros((1, MAX_ABS_X + 1, width))
    runs = RunArrays(monitors, np.zeros((1, 1, 2)), iterates)
    result = _find_minimum(_Search(function, runs, batch, np.zeros(1, np.int64), points), max_steps)
    for j in range(size):
        x[j] = points[_BEST, j]
    return result


_call_search = make_unlinked_call(_run_search)


@higher_order_kernel
def _minimize_function(
    function: Callable[..., Any], x: Array, args: tuple[Any, ...], tol: float, max_steps: int
) -> tuple[float, bool]:
    check_array_type(x, 1, "Float", "x must be a 1-D float64 array")
    if x.itemsize != 8:
        raise TypeError("x must be a 1-D float64 array")
    if x.size == 0:
        raise ValueError("x is empty")
    if not 0.0 < tol < math.inf:
        raise ValueError("tol must be positive and finite")
    if not max_steps >= 0 or max_steps != int(max_steps):
        raise ValueError("max_steps must be an integer, at least 0")
    address, closure = make_callback(function, x.size, args)
    objective = FunctionObjective(FunctionPointer(address, 0), closure, np.zeros(VALUE_CUTOFF + 1))
    point = np.empty(x.size)
    for j in range(x.size):
        point[j] = x[j]
    result = _call_search((objective, point, float(tol), np.int64(max_steps)))
    raise_callback_error(closure)
    for j in range(x.size):
        x[j] = point[j]
    return result


def _minimize_in_jit(value_and_gradient, x, args=(), tol=1e-8, max_steps=1000):  # type: ignore[no-untyped-def]
    return _minimize_function(value_and_gradient, x, args, tol, max_steps)


@replace_in_jit(_minimize_in_jit)
def minimize(
    value_and_gradient: Callable[..., Any],
    x: Array,
    args: tuple[Any, ...] = (),
    tol: float = 1e-8,
    max_steps: int = 1000,
) -> tuple[float, bool]:
    """Find a local minimum of a smooth function by L-BFGS, from Python or from `@njit` code.

    Parameters
    ----------
    value_and_gradient : callable
        The result of `fastgd.compile_gradient`, or an `@njit` function. Called as
        `value_and_gradient(x, *args)`, it returns a number and a 1-D array.
    x : ndarray of float64, shape (d,)
        The start. It is overwritten with the best point, unless an exception is raised.
    args : tuple, default=()
        Extra arguments of `value_and_gradient`.
    tol : float, default=1e-8
        The largest remaining Newton step, relative to each entry of `x`.
    max_steps : int, default=1000
        The limit on the steps. Restarts that verify a stalled search may each take as many again.

    Returns
    -------
    value : float
        The function's value at the final `x`.
    converged : bool
        Whether `x` is verified to be an isolated local minimum. It is False after `max_steps`, at a
        kink, in a flat valley, and if the function is unbounded or is not finite at the start.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> x, center = np.zeros(2), np.array([1.0, -2.0])
    >>> function = fastgd.compile_gradient(lambda x, c: np.cosh(x - c).sum(), x, args=(center,))
    >>> value, converged = fastgd.kernels.minimize(function, x, (center,))
    >>> round(value, 6), converged, x.round(6)
    (2.0, True, array([ 1., -2.]))
    """
    if not is_jit_function(value_and_gradient):
        raise TypeError(
            "value_and_gradient must be the result of fastgd.compile_gradient, or an @njit "
            f"function, not {value_and_gradient!r:.60}"
        )
    if not (isinstance(x, np.ndarray) and x.dtype == np.float64 and x.flags.writeable):
        description = f"an array of dtype {x.dtype}" if isinstance(x, np.ndarray) else f"{x!r:.60}"
        raise TypeError(f"x must be a writable float64 array, but it is {description}")
    if x.ndim != 1:
        raise ValueError(f"x must be 1-D, but its shape is {x.shape}")
    args = args if isinstance(args, tuple) else (args,)
    if isinstance(value_and_gradient, NativeGradient):
        args = value_and_gradient.convert_arguments((x, *args))[1:]
    tol = checks.check_positive("tol", tol)
    return _minimize_function(
        value_and_gradient, x, args, tol, checks.check_integer("max_steps", max_steps, 0)
    )
