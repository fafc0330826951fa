"""Checks for parameters that training cannot move or separate: the status "stationary"."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from fastgd.data.structure import ParameterTree
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training.loss_probe import NEGLIGIBLE, LossProbe

_ESCAPE_STEPS = 2 * 0.5 ** np.arange(10)  # Relative to each entry of the parameters.
_TIE_TOLERANCE = 1e-3  # Of a leaf's largest entry. L-BFGS separates equal entries slightly.


def _is_constant(values: Array, axis: int) -> bool:
    first, tolerance = values.take([0], axis), _TIE_TOLERANCE * max(values.max(), -values.min())
    # One slice usually decides, without a copy of a large table.
    return all(
        np.abs(part - first).max() <= tolerance for part in (values.take([-1], axis), values)
    )


def _find_effective_leaves(probe: LossProbe, points: Iterable[Array]) -> list[ParameterTree]:
    """Return the leaves whose change from `x` contributes to the loss at any of `points`."""
    samples = [(point, probe.evaluate_loss(point)) for point in points]
    tolerance = 100 * float(np.finfo(probe.loss.dtype).eps) * probe.magnitude

    def has_effect(span: slice, point: Array, value: float) -> bool:
        reverted = point.copy()
        reverted[span] = probe.x[span]
        return not np.array_equal(reverted, point) and not math.isclose(
            probe.evaluate_loss(reverted),
            value,
            rel_tol=probe.loss.mean_tolerance,
            abs_tol=tolerance,
        )

    return [
        leaf
        for leaf in probe.loss.structure.leaves
        if any(has_effect(slice(leaf.start, leaf.stop), *sample) for sample in samples)
    ]


def check_zero_gradient(probe: LossProbe) -> Termination | None:
    """Find parameters without gradient at a saddle or on a plateau.

    A zero gradient alone is no fault: the parameter may cancel, or be clipped at its optimum.
    """
    structure = probe.loss.structure
    if probe.is_loss_zero or probe.covers_trained_leaves(probe.gradient):
        return None
    parts = structure.split_vector(probe.compute_gradient(probe.trainer.source))
    is_flat = np.repeat([not np.any(part) for part in parts], list(map(np.size, parts)))
    is_flat &= probe.loss.get_trained_mask()
    if not is_flat.any():
        return None
    random = np.random.default_rng(0)

    def draw_point(centre: Array | float, length: float) -> Array:
        point = centre + length * probe.scale * random.normal(size=probe.x.size)
        return np.where(is_flat, np.clip(point, probe.low, probe.high), probe.x)

    # Random points rarely descend from a saddle of many dimensions, so weight matrices are
    # recognised by their structure: in a network, or all zero.
    leaves = _find_effective_leaves(probe, [draw_point(0.0, length) for length in _ESCAPE_STEPS])
    if not any(
        len(leaf.shape) > 1
        and (
            probe.trainer.program.properties.is_layered or not probe.x[leaf.start : leaf.stop].any()
        )
        for leaf in leaves
    ):
        centres = probe.x, probe.start, 0.0, 0.0
        points = (draw_point(centre, t) for centre in centres for t in _ESCAPE_STEPS)
        lower = probe.find_lower_point(points, NEGLIGIBLE * probe.magnitude)
        leaves = [] if lower is None else _find_effective_leaves(probe, [lower])
    if not leaves:
        return None
    return Termination(
        "stationary",
        f"The gradient with respect to {', '.join(leaf.name for leaf in leaves)} is zero on "
        "all the rows, so training cannot change them. Initialise weights with small random "
        "values, not zeros; if units died during training, lower learning_rate.",
    )


def _find_tied_axes(probe: LossProbe) -> dict[int, list[tuple[ParameterTree, int]]]:
    """Return, by length, the axes along which a nonzero, trainable leaf has stayed constant."""
    tied_axes: dict[int, list[tuple[ParameterTree, int]]] = {}
    for leaf in probe.loss.structure.leaves:
        span = slice(leaf.start, leaf.stop)
        for axis, length in enumerate(leaf.shape):
            if (
                length > 1
                and _is_constant(probe.latest[span].reshape(leaf.shape), axis)
                and _is_constant(probe.start[span].reshape(leaf.shape), axis)
                and probe.latest[span].any()
                and ((probe.low < probe.x) & (probe.x < probe.high))[span].any()
            ):
                tied_axes.setdefault(length, []).append((leaf, axis))
    return tied_axes


def _separate_units(probe: LossProbe, axes: list[tuple[ParameterTree, int]]) -> Iterator[Array]:
    """Yield random points that keep the mean along `axes`, so a convex loss cannot decrease."""
    random = np.random.default_rng(0)
    for length in _ESCAPE_STEPS:
        step = np.zeros(probe.x.size)
        for leaf, axis in axes:
            noise = random.normal(size=leaf.shape)
            step[leaf.start : leaf.stop] = np.ravel(noise - noise.mean(axis, keepdims=True))
        for scale in probe.scale, 1.0:
            yield probe.apply_step(length * scale * step)


def check_symmetry(probe: LossProbe) -> Termination | None:
    """Interchangeable units that start equal get equal gradients, and so stay equal."""
    for unit_count, axes in _find_tied_axes(probe).items():
        ranks = {leaf.name: len(leaf.shape) for leaf, _ in axes}
        # A hidden layer or a factorisation ties the weights on both sides of its units.
        factor_count = sum(
            probe.trainer.program.properties.is_layered or r > 1 for r in ranks.values()
        )
        points, threshold = _separate_units(probe, axes), NEGLIGIBLE * probe.magnitude
        if not probe.is_loss_zero and (
            factor_count > 1 or probe.find_lower_point(points, threshold) is not None
        ):
            return Termination(
                "stationary",
                f"The {unit_count} units of {', '.join(ranks)} are identical and get identical "
                "gradients, so they act as one. Initialise them with distinct random values, "
                "not a constant.",
            )
    return None
