"""The checks that a run must pass before its status is "converged".

A loss also stops decreasing at a discontinuity, at a collapsed scale, where parameters get no
gradient or stay identical, and where the traced derivative is wrong.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from fastgd import budget
from fastgd.data.batches import BlockSource, RowBlock, concatenate_batches
from fastgd.data.sampling import subsample_rows
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import get_evaluation_context
from fastgd.training.loss_probe import JUMP, NEGLIGIBLE, SIGNIFICANT, LossProbe
from fastgd.training.overflow import describe_overflow, find_floating_point_error
from fastgd.training.stationary import check_symmetry, check_zero_gradient

# Steps, relative to each entry of the parameters.
_DIFFERENCE_STEPS = 1e-3, 1e-5, 1e-7
_BOUNDARY_STEP, _DESCENT_STEP = 1e-3, 0.1
_SHARP_STEP, _ROUNDING_STEP = 1e-7, 1e-13
_DERIVATIVE_TOLERANCE = 0.05
_DIRECTION_COUNT, _BISECTION_COUNT = 2, 40
_DIFFERENCE_ROWS, _DIFFERENCE_BATCHES = 128, (4, 64)
_MIN_OVERFLOW_COUNT, _MAX_DESCENT_COORDINATES = 3, 16
_MIN_DISTANT_STEP = 1e-2  # Relative to the largest parameter.
_RECOVERY = 0.1  # Of the total decrease. So much after the last overflow shows a usable rate.


def find_fault(probe: LossProbe) -> Termination | None:
    with np.errstate(all="ignore"):
        return (
            _check_collapse(probe)
            or _check_finite_gradient(probe)
            or check_zero_gradient(probe)
            or check_symmetry(probe)
            or _check_overflow_count(probe)
            or _check_discontinuity(probe)
            or _check_derivative(probe)
            or _check_increase(probe)
            or _check_descent(probe)
        )


def find_untrained_parameters(probe: LossProbe) -> Termination | None:
    """The checks for early stopping. They need no gradient if every parameter has moved."""
    latest = probe.latest
    have_all_moved = probe.covers_trained_leaves(latest != probe.start.astype(latest.dtype))
    with np.errstate(all="ignore"):
        fault = None if have_all_moved else check_zero_gradient(probe)
        return fault or check_symmetry(probe)


def _check_collapse(probe: LossProbe) -> Termination | None:
    """A collapsed scale leaves a needle-shaped minimum that is unresolved or still deepens."""
    magnitude, extent = max(probe.magnitude, 1.0), np.maximum(probe.scale, np.abs(probe.start))
    resolution = float(np.finfo(probe.loss.dtype).eps)
    sharp_step = max(_SHARP_STEP, 8 * resolution)
    if not probe.measure_increase(sharp_step * extent) > NEGLIGIBLE * magnitude:
        return None
    if not probe.measure_increase(max(_ROUNDING_STEP, resolution) * probe.scale) > JUMP * magnitude:
        rows, steps = probe.trainer.source, 0.5 * 0.25 ** np.arange(24)
        best = min(
            (probe.apply_step(t * probe.descent_direction) for t in steps), key=probe.evaluate_loss
        )
        if (
            not probe.evaluate_loss(probe.x, rows) - probe.evaluate_loss(best, rows)
            > SIGNIFICANT * magnitude
        ):
            return None
    return Termination(
        "unbounded",
        f"The loss has no regular minimum here: a relative change of {sharp_step:.0e} in "
        "params increases it sharply, as when a scale parameter collapses to zero. Give each "
        "scale a positive lower bound, or start elsewhere.",
    )


def _check_finite_gradient(probe: LossProbe) -> Termination | None:
    # An infinite derivative that points out of the bounds is a valid optimum.
    is_blocked = (probe.gradient > 0) & (probe.x <= probe.low)
    is_blocked |= (probe.gradient < 0) & (probe.x >= probe.high)
    if not (names := probe.name_parameters(~np.isfinite(probe.gradient) & ~is_blocked)):
        return None
    return Termination(
        "budget",
        f"The gradient with respect to {names} is not finite, so no step could be taken. Add a "
        "small constant inside any sqrt, log or division that reaches zero.",
    )


def _check_overflow_count(probe: LossProbe) -> Termination | None:
    trainer, plateau = probe.trainer, probe.trainer.plateau
    recovery = trainer.overflow_objective - plateau.best_value
    if trainer.overflow_count < _MIN_OVERFLOW_COUNT or recovery > _RECOVERY * (
        plateau.initial_value - plateau.best_value
    ):
        return None
    # Training enlarges the parameters, so the overflow lies further along the same path.
    points = (probe.apply_step(t * (probe.x - probe.start)) for t in (0.01, 0.1, 1.0, 10.0))
    advice = describe_overflow(probe.loss, trainer.source, map(probe.build_buffer, points))
    return Termination(
        "budget",
        f"The loss was not finite {trainer.overflow_count} times, which reduced the learning "
        f"rate to {plateau.rate:.2g} before an optimum was reached. {advice}",
    )


def _check_discontinuity(probe: LossProbe) -> Termination | None:
    """Bisect along the descent direction for a point where the loss jumps upward."""
    direction, jump = probe.descent_direction, JUMP * probe.magnitude + 1e-8
    inside, outside = 0.0, _BOUNDARY_STEP
    value = probe.evaluate_loss(probe.apply_step(outside * direction))
    for _ in range(_BISECTION_COUNT):
        if value <= probe.value + jump:
            return None
        middle = (inside + outside) / 2
        middle_value = probe.evaluate_loss(probe.apply_step(middle * direction))
        if middle_value <= probe.value + SIGNIFICANT * jump:
            inside = middle
        else:
            outside, value = middle, middle_value
    advice = "Express a constraint with bounds, a smooth penalty or a change of variables."
    beyond = probe.build_buffer(probe.apply_step(_BOUNDARY_STEP * direction))
    if math.isinf(value) and find_floating_point_error(probe.loss, probe.rows, beyond):
        advice = describe_overflow(probe.loss, probe.rows, [beyond])
    return Termination(
        "budget",
        f"The loss still decreases towards a point where it jumps to {value:.3g}, so this is "
        f"not an optimum. {advice}",
    )


def _select_batches(probe: LossProbe) -> list[RowBlock]:
    size = min(probe.loss.batch_size, probe.trainer.row_count)
    batch_count = int(np.clip(_DIFFERENCE_ROWS // size, *_DIFFERENCE_BATCHES))
    sample = probe.pad_batches(subsample_rows(probe.rows.first_block, batch_count * size))
    batches = [sample._replace(row_indices=rows) for rows in sample.row_indices.reshape(-1, size)]
    is_complete = sample.size >= probe.trainer.row_count
    return batches if is_complete else [*batches, *map(probe.pad_batches, probe.highest)]


def _check_derivative(probe: LossProbe) -> Termination | None:
    """Compare the traced gradient with differences of the real loss, in random directions."""
    blocks = _select_batches(probe)
    batches = [block.take_rows(block.row_indices) for block in blocks]
    joined = RowBlock(concatenate_batches(batches))
    gradient = probe.compute_gradient(BlockSource(probe.rows.name, joined))
    contexts = [get_evaluation_context(joined, k * blocks[0].size) for k in range(len(blocks))]

    def evaluate_real(x: Array) -> float:
        budget.charge_work(0)
        values = [np.asarray(part) for part in probe.loss.structure.split_vector(x)]
        evaluate = partial(probe.loss.python_loss.evaluate, values)
        return sum(map(evaluate, batches, contexts, strict=True)) / len(batches)

    value = evaluate_real(probe.x)
    noise = (abs(value) + min(probe.magnitude, 1.0)) * (
        SIGNIFICANT if probe.loss.is_float32 else NEGLIGIBLE
    )

    def is_mismatch(direction: Array, length: float) -> bool:
        points = [probe.apply_step(sign * length * direction) for sign in (1, -1)]
        terms = [np.where(x == probe.x, 0.0, gradient * (x - probe.x)) for x in points]
        errors = [
            evaluate_real(x) - value - term.sum() for x, term in zip(points, terms, strict=True)
        ]
        tolerance = _DERIVATIVE_TOLERANCE * max(map(np.linalg.norm, terms)) + noise * length
        # Curvature and kinks give both errors one sign. A bound can remove one of the two.
        is_clipped = np.any((points[0] == probe.x) != (points[1] == probe.x))
        upper = -tolerance if is_clipped else tolerance
        return bool(np.min(errors) < -tolerance and np.max(errors) > upper)

    weights = np.random.default_rng(0).uniform(0.5, 1, probe.x.size) * probe.scale
    weights[1::2] *= -1
    for indices in np.array_split(np.arange(probe.x.size), min(probe.x.size, _DIRECTION_COUNT)):
        direction = np.zeros(probe.x.size)
        direction[indices] = weights[indices]
        if all(is_mismatch(direction, length) for length in _DIFFERENCE_STEPS):
            return Termination(
                "budget",
                f"The traced derivative with respect to {probe.name_parameters(direction != 0)}"
                " disagrees with finite differences of loss, so this need not be an optimum. "
                "Compute in log space (logpmf, logpdf, logsumexp), or move the bounds away "
                "from the edge of the domain of loss.",
            )
    return None


def _list_spans(probe: LossProbe, ranked_indices: Array) -> list[slice]:
    """Return the span of each leaf, and of each of the first few `ranked_indices`."""
    spans = {(leaf.start, leaf.stop) for leaf in probe.loss.structure.leaves}
    spans |= {(index, index + 1) for index in ranked_indices[:_MAX_DESCENT_COORDINATES]}
    return [slice(*span) for span in sorted(spans)]


def _propose_descent_points(probe: LossProbe, threshold: float) -> Iterator[Array]:
    """Yield steps in all the parameters, in each leaf, and in single coordinates.

    A step in all of them fails where some are stiff, as are the coefficients beside a
    collapsing scale. Subsets whose linear decrease is below `threshold` are skipped.
    """
    yield probe.apply_step(_DESCENT_STEP * probe.descent_direction)
    decreases = _DESCENT_STEP * np.abs(probe.relative_descent)
    if decreases.sum() <= threshold:
        return
    steep = np.flatnonzero(decreases > threshold)
    for span in _list_spans(probe, steep[np.argsort(-np.abs(probe.x - probe.start)[steep])]):
        if decreases[span].sum() > threshold:
            step, descent = np.zeros(probe.x.size), probe.relative_descent[span]
            step[span] = descent / np.abs(descent).max()
            yield probe.apply_step(_DESCENT_STEP * probe.scale * step)


def _propose_distant_points(probe: LossProbe, threshold: float) -> Iterator[Array]:
    """Yield gradient steps in each leaf and in single coordinates, unless they are short.

    Each has a linear decrease of twice `threshold`, so it lowers a quadratic by `threshold` if any
    length does. Short steps are skipped, because they would only refine an exact fit.
    """
    descent, extent = probe.relative_descent / probe.scale, np.abs([probe.x, probe.start]).max()
    for span in _list_spans(probe, np.argsort(-np.abs(descent))):
        step = np.zeros(probe.x.size)
        step[span] = 2 * threshold * descent[span] / np.sum(descent[span] ** 2)
        if _MIN_DISTANT_STEP * extent < np.abs(step).max() < math.inf:
            yield probe.apply_step(step)


def _check_descent(probe: LossProbe) -> Termination | None:
    """Steps also vanish far from an optimum, as when Adam's squared gradient overflows."""
    stopping, threshold = probe.trainer.stopping, JUMP * probe.magnitude + NEGLIGIBLE
    if not (
        stopping.seeks_optimum and stopping.tol == "auto" and probe.trainer.minimizes_objective
    ):
        return None
    point = probe.find_lower_point(_propose_descent_points(probe, threshold), threshold)
    # After a poor start, the initial loss dominates `magnitude`, and no decrease can reach that.
    threshold = JUMP * (abs(probe.objective) + 1.0)
    if point is None and probe.is_loss_zero and probe.objective > threshold:
        point = probe.find_lower_point(_propose_distant_points(probe, threshold), threshold)
    if point is None:
        return None
    value = probe.trainer.objective_scale * probe.evaluate_loss(point, probe.trainer.source)
    return Termination(
        "budget",
        "The updates have vanished, but a step along the gradient of "
        f"{probe.name_parameters(point != probe.x)} still lowers the loss to {value:.8g}. "
        "Rescale the data, or set bounds, such as a lower bound on a scale that collapses.",
    )


def _check_increase(probe: LossProbe) -> Termination | None:
    start, unit = probe.trainer.plateau.initial_value, probe.trainer.objective_scale
    if probe.trainer.method.has_auto_rate or not probe.trainer.minimizes_objective:
        return None
    if probe.objective <= start + SIGNIFICANT * abs(start):
        return None
    return Termination(
        "budget",
        f"The loss has stopped falling at {unit * probe.objective:.8g}, above its initial value "
        f"of {unit * start:.8g}. Lower learning_rate, or use 'auto'.",
    )
