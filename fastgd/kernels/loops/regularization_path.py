"""Minimisers of a quadratic model along a regularisation path, with warm starts."""

from typing import NamedTuple

from fastgd.kernels.linalg.dense import add_scaled, copy_matrix
from fastgd.kernels.loops.proximal import ITERATE, MAX_REFINEMENTS, ElasticNetModel, refine_model
from fastgd.kernels.model.penalties import sum_penalty
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array

# The rows of a penalty table: the fields of `ElasticNetPenalty`, then the L2 and L1 per unit of
# strength.
L2, L1, LOW, HIGH, UNIT_L2, UNIT_L1 = range(6)


class PathPrediction(NamedTuple):
    """Entry 0 is the starting point, and entry k + 1 is the minimiser for `strengths[k]`."""

    thetas: Array
    losses: Array
    objectives: Array
    gradient: Array  # The loss gradient at the last entry written.


@inlined
def _solve_model(model: ElasticNetModel, tolerance: float) -> bool:
    for _ in range(MAX_REFINEMENTS):  # noqa: SIM110
        if refine_model(model, tolerance)[0]:
            return True
    return False


@kernel
def solve_model_path(
    model: ElasticNetModel,
    diagonal: Array,
    penalties: Array,
    strengths: Array,
    tolerance: float,
    out: PathPrediction,
) -> int:
    """Minimise `model` for each of `strengths`, and return the number solved.

    `model.hessian` excludes the L2 term, and `diagonal` is its diagonal.
    """
    hessian, penalty, gradient = model.hessian, model.penalty, out.gradient
    for k in range(strengths.size):
        for j in range(diagonal.size):
            penalty.l2[j] = penalties[L2, j] + strengths[k] * penalties[UNIT_L2, j]
            penalty.l1[j] = penalties[L1, j] + strengths[k] * penalties[UNIT_L1, j]
            hessian[j, j] = diagonal[j] + penalty.l2[j]
        model.reset_at(out.thetas[k], gradient)
        solved = _solve_model(model, tolerance)
        for j in range(diagonal.size):
            hessian[j, j] = diagonal[j]
        if not solved:
            return k
        theta, loss = out.thetas[k + 1 : k + 2], out.losses[k]
        copy_matrix(model.vectors[ITERATE : ITERATE + 1], theta)
        for j in range(diagonal.size):
            step = theta[0, j] - out.thetas[k, j]
            if step != 0.0:
                loss += step * (gradient[j] + 0.5 * diagonal[j] * step)
                add_scaled(gradient, step, hessian[j])
        out.losses[k + 1], out.objectives[k + 1] = loss, loss + sum_penalty(penalty, theta)
    return strengths.size
