"""The derivatives of any function at a point."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from fastgd import checks
from fastgd.api.docstrings import fill_docstring
from fastgd.api.functions import check_hessian_size, make_user_function, wrap_flat_function
from fastgd.compiler.differences import perturb_point
from fastgd.data.arrays import as_finite, check_finite
from fastgd.data.structure import ParameterTree, is_nested
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.start_points import as_bounds_array
from fastgd.nonlinear.vector_function import VectorFunction
from fastgd.runtime.memory import Array


def _flatten_point(x: Any) -> tuple[Array, Any]:
    """Return x as a vector, and its `ParameterTree` or else x."""
    template = ParameterTree("x", x) if is_nested(x) or np.ndim(x) > 1 else x
    start = (
        template.flatten("x", x)
        if isinstance(template, ParameterTree)
        else np.array(as_finite("x", x), ndmin=1)
    )
    if start.size == 0:
        raise ValueError("x holds no numbers")
    return start, template


def _compute_derivative(
    f: Any, x: Any, args: Any, differentiate: Callable[[UserFunction], Array]
) -> tuple[Array, Any]:
    """Return the result of `differentiate`, and the variables' `ParameterTree` or else x."""
    checks.check_callable("f", f)
    start, template = _flatten_point(x)
    with closing(
        make_user_function(f, args, template, start, as_bounds_array(None, start.size))
    ) as function:
        # Agreement at x alone does not verify the derivatives.
        function.verify_trace(perturb_point(start, function.bounds))
        if not math.isfinite(value := function.initial_outputs):
            raise ValueError(
                f"f returns {value} at x, so it has no gradient there".replace("nan", "NaN")
            )
        return differentiate(function), template


@fill_docstring
def gradient(f: Callable[..., Any], x: Any, *, args: Any = ()) -> Any:
    """Compute a gradient: exact if `f` can be traced, and otherwise by central differences.

    Parameters
    ----------
    {function}
    {point}
    {args}

    Returns
    -------
    float, ndarray or nested containers
        The gradient, with the structure of `x`.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.gradient(lambda v: v[0] ** 2 * v[1], [3.0, 2.0])
    array([12.,  9.])
    """
    flat_gradient, template = _compute_derivative(
        f, x, args, lambda function: function.evaluate(function.start)[1]
    )
    if isinstance(template, ParameterTree):
        return template.unflatten(flat_gradient)
    return flat_gradient if np.ndim(x) else float(flat_gradient[0])


@fill_docstring
def jacobian(f: Callable[..., Any], x: Any, *, args: Any = ()) -> Any:
    """Compute a Jacobian: exact if `f` can be traced, and otherwise by central differences.

    Parameters
    ----------
    f : callable
        `f(x, *args)`, which returns an array, a list of numbers or a number.
    {point}
    {args}

    Returns
    -------
    float or ndarray of shape (n_outputs, n_variables)
        The gradient of each output over the flattened entries of `x`. The leading axes are those
        of `f(x)`, and the last axis is absent if `x` is a number.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.jacobian(lambda v: [v[0] * v[1], v[0] ** 2, v[1]], [3.0, 2.0]).tolist()
    [[2.0, 3.0], [6.0, 0.0], [0.0, 1.0]]
    """
    checks.check_callable("f", f)
    start, template = _flatten_point(x)
    bounds = as_bounds_array(None, start.size)
    function = wrap_flat_function(
        f, args, template, lambda tracing, _: VectorFunction(tracing, start, bounds)
    )
    outputs = function.initial_outputs.reshape(function.output_shape)
    check_finite("f(x)", outputs)
    function.verify_trace(perturb_point(start, bounds))
    variable_shape = start.shape if isinstance(template, ParameterTree) else np.shape(x)
    matrix = function.compute_jacobian(start).reshape(outputs.shape + variable_shape)
    return matrix if matrix.ndim else float(matrix)


@fill_docstring
def hessian(f: Callable[..., Any], x: Any, *, args: Any = ()) -> Any:
    """Compute a Hessian: exact if `f` can be traced, and otherwise by second differences.

    Parameters
    ----------
    {function}
    {point}
    {args}

    Returns
    -------
    float or ndarray of shape (n_variables, n_variables)
        The second derivatives over the flattened entries of `x`; a float if `x` is one.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.hessian(lambda v: v[0] ** 2 * v[1] ** 2, [1.0, 2.0]).tolist()
    [[8.0, 8.0], [8.0, 2.0]]
    """

    def differentiate(function: UserFunction) -> Array:
        check_hessian_size("hessian", function.variable_count)
        return function.compute_hessian(function.start)

    matrix, template = _compute_derivative(f, x, args, differentiate)
    return matrix if isinstance(template, ParameterTree) or np.ndim(x) else float(matrix[0, 0])


@fill_docstring
def directional_derivative(
    f: Callable[..., Any], x: Any, direction: Any, *, args: Any = ()
) -> float:
    """Compute the derivative of `f` along a direction.

    Parameters
    ----------
    {function}
    x : float or array-like
        The point at which to differentiate.
    direction : float or array-like
        A nonzero vector with the shape of `x`. It is normalised to unit length.
    {args}

    Returns
    -------
    float
        The dot product of the gradient and the unit direction.

    Examples
    --------
    >>> import fastgd
    >>> round(fastgd.directional_derivative(lambda v: v[0] ** 2 * v[1], [3.0, 2.0], [3, 4]), 3)
    14.4
    """
    direction = as_finite("direction", direction)
    if direction.shape != np.shape(x) or not direction.any():
        raise ValueError(f"direction must have x's shape, {np.shape(x)}, and must not be zero")
    direction = direction / np.abs(direction).max()
    return float(np.sum(gradient(f, x, args=args) * direction) / math.sqrt(np.sum(direction**2)))
