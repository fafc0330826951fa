"""The parameters of a curve's model by name: `p0`, `starts` and `bounds` as dicts."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from fastgd import checks
from fastgd.data.arrays import as_floats
from fastgd.data.bounds import parse_bounds
from fastgd.data.structure import ParameterTree
from fastgd.nonlinear.curve_model import CurveModel
from fastgd.nonlinear.missing_points import fill_masked
from fastgd.runtime.memory import Array

_POSITIONAL_KINDS = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_NAMED_KINDS = *_POSITIONAL_KINDS, Parameter.KEYWORD_ONLY


def _list_parameters(f: Callable[..., Any]) -> list[Parameter]:
    """Return the parameters of f after xdata."""
    try:
        return list(inspect.signature(f).parameters.values())[1:]
    except ValueError:  # A built-in has no signature.
        return []


def get_parameter_names(model: CurveModel, parameter_count: int) -> list[str]:
    """Return a name for each entry of the flat parameter vector."""
    if model.structure:
        return model.structure.get_entry_names()
    code = getattr(model.f, "__code__", None)
    # The code object is much faster to read than `inspect.signature`.
    if type(model.f) is FunctionType and code and code.co_argcount > parameter_count:
        return list(code.co_varnames[1 : parameter_count + 1])
    parameters = _list_parameters(model.f)
    names = [p.name for p in parameters if p.kind in _POSITIONAL_KINDS][:parameter_count]
    variadic_name = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "p")
    return names + [f"{variadic_name}[{j}]" for j in range(parameter_count - len(names))]


def _format_names(names: list[Any]) -> str:
    return ", ".join(map(repr, names))


def _build_named_model(f: Callable[..., Any], option: str, start: Mapping[str, Any]) -> CurveModel:
    """Lay out the entries of `start` in the order of f's signature."""
    checks.check_callable("f", f)
    parameters = _list_parameters(f)
    named = {p.name: p for p in parameters if p.kind in _NAMED_KINDS}
    accepts_any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
    undeclared = [name for name in start if name not in named]
    unknown = [name for name in undeclared if not (accepts_any_name and isinstance(name, str))]
    positional = [name for name, p in named.items() if p.kind == p.POSITIONAL_ONLY]
    while positional and positional[-1] not in start:
        positional.pop()
    missing = [
        name
        for name, p in named.items()
        if name not in start and (p.default is p.empty or name in positional)
    ]
    if unknown or missing:
        problems = [f"has the unknown {_format_names(unknown)}"] if unknown else []
        problems += [f"lacks {_format_names(missing)}"] if missing else []
        raise ValueError(
            f"{option} {' and '.join(problems)}; f's parameters after xdata are {list(named)}"
        )
    ordered = {name: start[name] for name in [*named, *undeclared] if name in start}
    return CurveModel(f, ParameterTree(option, ordered), tuple(positional))


def build_model(f: Callable[..., Any], p0: Any, starts: Any) -> CurveModel:
    """Return the model of `curve_fit`, which has named parameters if the start is a dict."""
    options = {} if p0 is None else {"p0": p0}
    if isinstance(starts, list | tuple):
        options |= {f"starts[{index}]": start for index, start in enumerate(starts)}
    if not isinstance(next(iter(options.values()), None), Mapping):
        return CurveModel(f)
    # Every dict is built, so that its names are checked.
    models = [
        _build_named_model(f, option, start)
        for option, start in options.items()
        if isinstance(start, Mapping)
    ]
    return models[0]


def _accepts_full_arrays(
    f: Callable[..., Any], xdata: Any, arrays: dict[str, Array], point_count: int
) -> bool:
    """Return whether f gives one curve when it is called with `arrays` as they are."""
    model = _build_named_model(f, "p0", {name: np.nan_to_num(a) for name, a in arrays.items()})
    assert model.structure
    xdata = fill_masked(xdata)
    values = model.try_prediction(
        np.asarray(xdata) if isinstance(xdata, list | tuple | range) else xdata,
        np.concatenate([leaf.ravel() for leaf in model.structure.extract_leaves(arrays)]),
    )
    return values is not None and values.size == point_count


def build_batch_model(
    f: Callable[..., Any], xdata: Any, p0: Any, curve_count: int, point_count: int
) -> tuple[CurveModel, Array]:
    """Return the model of `curve_fit_many`, and one start or a row for each curve.

    An array in a dict has a value for each curve if its first axis has the length `curve_count`,
    unless f takes it as one parameter.
    """
    if not isinstance(p0, Mapping):
        points = np.atleast_1d(as_floats("p0", p0))
        if points.ndim > 2 or (points.ndim == 2 and len(points) != curve_count):
            raise ValueError(
                f"p0 must be one start, or a row for each of the {curve_count} curves, "
                f"but its shape is {points.shape}"
            )
        return CurveModel(f), points
    arrays = {name: as_floats(f"p0[{name!r}]", value) for name, value in p0.items()}
    per_curve = {name for name, array in arrays.items() if array.shape[:1] == (curve_count,)}
    # With 1 or `point_count` curves, per-curve values would merely broadcast against xdata.
    is_decidable = per_curve and curve_count not in (1, point_count)
    if is_decidable and _accepts_full_arrays(f, xdata, arrays, point_count):
        per_curve.clear()
    template = arrays | {name: np.zeros(arrays[name].shape[1:]) for name in per_curve}
    model = _build_named_model(f, "p0", template)
    assert model.structure
    assert model.structure.children
    points = np.empty((curve_count, model.structure.stop))
    for name, leaf in model.structure.children.items():
        points[:, leaf.start : leaf.stop] = arrays[name].reshape(-1, leaf.stop - leaf.start)
    return model, points


def resolve_named_bounds(bounds: Any, model: CurveModel, p0: Any) -> Any:
    """Check the keys of `bounds`. For a flat `p0`, convert it to the form of SciPy's `Bounds`."""
    if not (isinstance(bounds, Mapping) and callable(model.f)):
        return bounds
    if model.structure:
        names = list(model.structure.children or ())
    elif p0 is not None:
        names = get_parameter_names(model, np.atleast_1d(as_floats("p0", p0)).shape[-1])
    else:
        return bounds
    if unknown := [name for name in bounds if name not in names]:
        raise ValueError(f"bounds names {unknown[0]!r}, but f's parameters are {names}")
    if model.structure:
        return bounds
    # A pair of lists would be ambiguous for two parameters.
    lower, upper = (
        [default if side.get(name) is None else side[name] for name in names]
        for side, default in zip(parse_bounds(bounds, []), (-np.inf, np.inf), strict=True)
    )
    return SimpleNamespace(lb=lower, ub=upper)
