"""The part of a training step that follows the gradient: clipping, weight decay and the rule."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastgd.compiler.ir.elementwise import apply_operation, cast_node
from fastgd.compiler.ir.graph import FLOAT64, INT64, Graph, Node
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument
from fastgd.compiler.ir.structural import make_sum
from fastgd.compiler.lowering.plan import STEP_REGION
from fastgd.compiler.passes.update import (
    UpdateSettings,
    add_scaled_gradient,
    compact_gradient,
    list_scatters,
    update_dense,
    update_sparse,
)
from fastgd.compiler.programs import step_settings
from fastgd.compiler.programs.step_settings import SETTINGS, read_scalar
from fastgd.compiler.programs.step_spec import StepSpec
from fastgd.kernels.loops import training as accumulators


class ParameterGradient(NamedTuple):
    number: int  # Of the parameter.
    argument: Argument
    gradient: Node


def count_updates(graph: Graph) -> Node:
    """Return the number of updates before this step, as an int64."""
    done_count = cast_node(read_scalar(graph, "accumulators", accumulators.UPDATES), INT64)
    return apply_operation("add", done_count, read_scalar(graph, STEP_REGION, 0, INT64))


def _sum_squares(x: Node) -> Node:
    return make_sum(apply_operation("square", x), Layout.make_broadcast(x.shape), ())


def _compute_clip_factor(gradients: Iterable[Node], limit: Node) -> Node:
    """Return the factor that reduces the global norm of `gradients` to at most `limit`."""
    squares = functools.reduce(
        functools.partial(apply_operation, "add"), map(_sum_squares, gradients)
    )
    norm = apply_operation("sqrt", squares)
    limit = cast_node(limit, norm.dtype)
    is_long = apply_operation("less", limit, norm)
    return apply_operation("where", is_long, apply_operation("divide", limit, norm), 1)


def _make_common_settings(gradients: list[ParameterGradient], spec: StepSpec) -> UpdateSettings:
    assert spec.rule
    graph = gradients[0].gradient.graph
    rate = read_scalar(graph, "accumulators", accumulators.RATE)
    update_number = cast_node(apply_operation("add", count_updates(graph), 1), FLOAT64)
    settings = UpdateSettings(spec.rule, rate, update_number, spec.gradient_scale, spec.is_bounded)
    if spec.is_tuned:
        settings = settings._replace(eps=read_scalar(graph, "accumulators", accumulators.EPS))
        limit = read_scalar(graph, "accumulators", accumulators.MAX_GRADIENT_NORM)
    elif spec.is_clipped:
        limit = read_scalar(graph, SETTINGS, step_settings.CLIP_NORM)
        limit = apply_operation("divide", limit, spec.gradient_scale)
    else:
        return settings
    compact = (compact_gradient(argument, gradient) for _, argument, gradient in gradients)
    return settings._replace(gradient_factor=_compute_clip_factor(compact, limit))


def apply_gradients(gradients: list[ParameterGradient], spec: StepSpec) -> Iterator[Node]:
    """Yield the writes that update the parameters, or without a rule add to "gradient"."""
    if not gradients:
        return
    graph = gradients[0].gradient.graph
    if spec.rule is None:
        weight = read_scalar(graph, "accumulators", accumulators.RATE)
        for _, argument, gradient in gradients:
            yield from add_scaled_gradient(argument._replace(region="gradient"), gradient, weight)
        return
    common_settings = _make_common_settings(gradients, spec)
    for number, argument, gradient in gradients:
        settings, update = common_settings, spec.get_update(number)
        if update.is_scaled:
            factor = read_scalar(graph, SETTINGS, step_settings.get_factor_index(number))
            settings = settings._replace(rate=apply_operation("multiply", settings.rate, factor))
        if update.decays:
            decay = read_scalar(graph, SETTINGS, step_settings.get_decay_index(number))
            settings = settings._replace(weight_decay=decay)
        if list_scatters(gradient):
            yield from update_sparse(argument, gradient, settings)
        else:
            yield update_dense(argument, gradient, settings)
