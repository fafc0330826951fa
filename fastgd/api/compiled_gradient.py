"""`compile_gradient`: a function's value and gradient, for the user's own loops."""

import copy
import math
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from fastgd import checks
from fastgd.api.docstrings import fill_docstring
from fastgd.api.functions import as_args
from fastgd.compiler.cache import hash_compiler_sources
from fastgd.compiler.differences import call_user_function, estimate_noise, perturb_point
from fastgd.compiler.frontend.assignments import AssignmentError
from fastgd.compiler.frontend.branching import BranchingBatchTape
from fastgd.compiler.frontend.errors import describe_trace_error
from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.frontend.tracer import Tracer, make_input
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.compiler.programs.gradient import compile_value_and_gradient, get_stored_shape
from fastgd.compiler.programs.step_spec import find_fixed_numbers
from fastgd.data.arrays import as_floats, check_finite
from fastgd.nonlinear.function import as_real_number
from fastgd.nonlinear.start_points import as_bounds_array
from fastgd.runtime.argument_specs import ArgumentSpec, convert_argument, get_argument_name
from fastgd.runtime.memory import Array
from fastgd.runtime.native_gradient import LinkedCode, NativeGradient

# Relative tolerances between the compiled value and f's, which sum in different orders.
_FLOAT64_TOLERANCE, _FLOAT32_TOLERANCE = 1e-8, 1e-4
_MAX_STEP_COUNT = 100_000  # Each takes about a millisecond to compile.


class CompiledGradient(NativeGradient):
    """`value, gradient = function(x, *args)`; see `fastgd.compile_gradient`."""

    def __init__(
        self, trace: Trace, specs: tuple[ArgumentSpec, ...], constants: Sequence[Array]
    ) -> None:
        self._source = trace, specs, constants
        super().__init__(specs)

    def link_code(self, *, computes_value: bool) -> LinkedCode:
        trace, specs, constants = self._source
        fixed_numbers = find_fixed_numbers(constants[0])
        program = compile_value_and_gradient(trace, specs, fixed_numbers, computes_value)
        address = program.executable.entry_point.address
        return LinkedCode(address, program.pack_constants(constants), program.executable)

    def __repr__(self) -> str:
        arguments = (f"{spec.type.dtype}{list(spec.shape) or ''}" for spec in self._specs)
        return f"<compiled gradient of f({', '.join(arguments)})>"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the trace and no machine code, which another processor might not run."""
        return load_gradient, (hash_compiler_sources(), pickle.dumps(self._source))

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__


def load_gradient(compiler_hash: bytes, source: bytes) -> CompiledGradient:
    """Unpickle a `CompiledGradient`. Pickles refer to this function by name."""
    if compiler_hash != hash_compiler_sources():
        raise pickle.UnpicklingError(
            "this gradient was pickled by another version of fastgd; call compile_gradient again"
        )
    return CompiledGradient(*pickle.loads(source))


class _GradientTape(BranchingBatchTape):
    max_path_count = 64

    def get_values(self) -> Array:
        raise self.make_trace_error(
            "it needs the value of x or args for a size, a slice, a loop or an iterative solver. "
            "Let f read a size from an array's shape, a closure or a global"
        )

    def check_limits(self) -> None:
        if len(self) > _MAX_STEP_COUNT:
            raise self.make_trace_error(
                f"its loops unroll to more than {_MAX_STEP_COUNT:,} operations, which would take "
                "minutes to compile; operate on whole arrays"
            )
        super().check_limits()

    def make_arguments(self, specs: Sequence[ArgumentSpec]) -> list[Tracer]:
        inputs = (
            make_input(self, index, get_stored_shape(spec), np.dtype(spec.type.dtype))
            for index, spec in enumerate(specs)
        )
        return [x.T if spec.type.order == "F" else x for x, spec in zip(inputs, specs, strict=True)]


def _trace_function(f: Callable[..., Any], specs: Sequence[ArgumentSpec]) -> Tracer:
    tracing = Tracing(lambda rebind, arguments: rebind(f)(*arguments))
    value = tracing.trace_on(lambda: (tape := _GradientTape(), partial(tape.make_arguments, specs)))
    return value.item().astype(FLOAT64)


@np.errstate(all="ignore")
def _call_directly(f: Callable[..., Any], args: tuple[Any, ...], dtype: str, x: Array) -> float:
    """Return f's own value, or NaN outside its domain. f may write to the copies that it gets."""
    arguments = x.astype(dtype), *copy.deepcopy(args)
    result = call_user_function("f(x, *args)", f, x, *arguments, strict=False)
    return as_real_number(result, strict=True)


def _verify_value(
    function: CompiledGradient,
    call_directly: Callable[[Array], float],
    x: Array,
    args: tuple[Any, ...],
    tolerance: float,
) -> None:
    # The compiled code goes first: it checks the indices, and an `@njit` function does not.
    (value, gradient), expected = function(x, *args), call_directly(x)
    if not (math.isfinite(expected) or math.isfinite(value)):
        return
    # The terms may cancel, as they do at a minimum of zero.
    with np.errstate(all="ignore"):
        term_magnitude = np.abs(np.nan_to_num(gradient * x, posinf=0, neginf=0)).sum()
    max_error = tolerance * (min(abs(expected), abs(value)) + term_magnitude)
    if abs(value - expected) <= max_error:
        return
    if abs((repeated := call_directly(x)) - expected) > max_error:
        raise ValueError(
            f"f returns {expected} and then {repeated} for the same arguments, so it cannot be "
            "compiled. Pass any random numbers or changing state in args."
        )
    # Steps relative to a tiny x might be lost in the rounding error that they are to measure.
    scales, unit = np.maximum(np.abs(x), 1.0), np.ones(x.size)
    noise = estimate_noise(
        lambda u: call_directly(x + (u - unit) * scales), unit, as_bounds_array(None, x.size)
    )
    if not abs(value - expected) <= 10 * noise:
        raise ValueError(
            f"f returns {expected} at x={np.array2string(x, threshold=12)}, but its compiled trace "
            f"returns {value}. f may depend on the types of its arguments, or be an @njit function "
            "whose globals have changed since it was compiled."
        )


@fill_docstring
def compile_gradient(
    f: Callable[..., Any], x: Any, *, args: Any = ()
) -> Callable[..., tuple[float, Array]]:
    """Compile the value and the exact gradient of a function, for Python or `@njit` code.

    Whatever `f` reads besides `x` and `args` is fixed now. A branch on `x` or `args` is compiled
    both ways, and selected at run time.

    Parameters
    ----------
    f : callable
        `f(x, *args)`, which returns one number, in plain Python and NumPy or under `@njit`.
    x : array-like of float, shape (d,)
        An example of the variables. It fixes their count, and their dtype as float64 or float32.
    args : tuple of arrays and numbers, default=()
        Examples of the other arguments. They fix the shapes and dtypes, but not the values.

    Returns
    -------
    callable
        `value, gradient = value_and_gradient(x, *args)`. It raises `ValueError` for another shape,
        `TypeError` for another dtype, and `IndexError` for an index that is out of bounds. It can
        be pickled, called from several threads, and passed to SciPy with `jac=True`.

    Raises
    ------
    TypeError
        If `f` cannot be traced. The message has the line.
    ValueError
        If the compiled value differs from `f`'s at the example.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> def f(x, center):
    ...     return np.sum((x - center) ** 2)
    >>> value_and_gradient = fastgd.compile_gradient(f, np.zeros(2), args=(np.zeros(2),))
    >>> value_and_gradient(np.array([3.0, 2.0]), np.array([1.0, 1.0]))
    (5.0, array([4., 2.]))
    """
    checks.check_callable("f", f)
    x, args = as_floats("x", x), as_args(args)
    if x.ndim != 1 or x.size == 0:
        raise ValueError(f"x must be a 1-D array of one or more numbers, not of shape {x.shape}")
    check_finite("x", x)
    examples = [convert_argument(get_argument_name(k), v) for k, v in enumerate((x, *args))]
    specs = tuple(map(ArgumentSpec.from_example, examples))
    call_directly = partial(_call_directly, f, args, x.dtype.name)
    try:
        value = _trace_function(f, specs)
    except AssignmentError as error:
        raise TypeError(
            "f cannot be compiled, because it keeps state between calls. Pass that state in args."
        ) from error
    except Exception as error:
        reason = describe_trace_error(error).replace("from batch to batch", "from call to call")
        call_directly(x)  # Raises any error in f itself.
        notes = "".join(
            f". args[{k}] is traced as a plain array, not as a {type(item).__name__}"
            for k, item in enumerate(args)
            if not isinstance(item, np.ndarray) and np.ndim(item)
        )
        raise TypeError(f"f cannot be compiled, because {reason}{notes}") from None
    trace, constants = value.tape.get_trace(value.address), value.tape.get_constants()
    function = CompiledGradient(trace, specs, constants)
    has_float32 = any(np.asarray(item).dtype == np.float32 for item in (x, *args, *constants))
    tolerance = _FLOAT32_TOLERANCE if has_float32 else _FLOAT64_TOLERANCE
    # An example is often zeros, at which most of f has no effect.
    for point in x, perturb_point(x, as_bounds_array(None, x.size)).astype(x.dtype):
        _verify_value(function, call_directly, point, args, tolerance)
    return function
