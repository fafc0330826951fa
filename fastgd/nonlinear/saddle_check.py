"""Test for a minimum where the Hessian is inconclusive: at saddle points, plateaus and kinks."""

import math
from functools import cached_property

import numpy as np

from fastgd.compiler.differences import estimate_noise
from fastgd.kernels.loops.local_search import RELATIVE_NOISE
from fastgd.kernels.loops.monitor import PROBED_MINIMUM, STATIONARY, UNBOUNDED
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.gauss_newton import compute_gauss_newton_step, compute_qr_factor
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.runtime.memory import Array

# Relative to x. They cluster near 1, since a plateau often ends only where a variable nears zero.
_STEP_LENGTHS = [1e-6, 1e-4, 3e-3, 0.05, 0.25, *(1 - 0.25 ** np.arange(0.5, 12)), 1, 2, 8, 64, 1000]
_KRYLOV_DIMENSION = 40
# Relative to the largest curvature. A smaller one may belong to a flat valley.
_MIN_RELATIVE_CURVATURE = 1e-7


def get_objective_scale(value: float, decrease: float) -> float:
    """Return the magnitude that tolerances on the objective are relative to.

    The `decrease` from the start serves a minimum of zero. It is capped, so that a distant start
    does not loosen every tolerance.
    """
    return abs(value) + min(abs(decrease), 1e3 * (abs(value) + 1))


class MinimumProbe:
    """Evaluates the objective around x, and keeps the lowest (value, point) in `lower_point`."""

    def __init__(
        self, function: DifferentiableFunction, x: Array, scales: Array, initial_value: float
    ) -> None:
        self.function = function
        self.x = x
        self.scales = scales
        self.low, self.high = function.bounds[:, : x.size]
        self.evaluate_value = function.evaluate_value
        self.value, gradient = function.evaluate(x)
        is_bound_active = ((x <= self.low) & (gradient > 0)) | ((x >= self.high) & (gradient < 0))
        self.free = ~is_bound_active & (self.low < self.high)
        self.gradient = np.where(self.free & np.isfinite(gradient), gradient, 0.0)
        self.has_nonfinite_gradient = self.free & ~np.isfinite(gradient)
        self.noise = 4 * (RELATIVE_NOISE * abs(self.value) + function.noise)
        self.total_decrease = initial_value - self.value
        self.value_scale = get_objective_scale(self.value, self.total_decrease)
        self.max_scaled_gradient = np.abs(self.gradient * scales).max()
        # The search stopped with a nonzero gradient, so x is probably at a kink.
        self.has_nonzero_gradient = bool(
            self.total_decrease > 0
            and 1e-7 * self.max_scaled_gradient > max(self.noise, 1e-13 * self.total_decrease)
        )
        # A curve's objective has a natural scale. Any other may have decreased to zero or below.
        self.negligible_decrease = 1e-12 * self.total_decrease
        if isinstance(function, UserCurve):
            self.negligible_decrease = min(
                self.negligible_decrease, max(1e-10 * self.value, function.rounding_floor)
            )
        if not np.isfinite(self.total_decrease / scales / scales).all():
            # The curvature overflows, so the search stops too early.
            self.negligible_decrease = 0.0
        self.lower_point: tuple[float, Array] | None = None
        # Low-curvature directions, in which a straight line may leave the valley.
        self.flat_directions: list[Array] = []

    @cached_property
    def measured_noise(self) -> float:
        """The measured noise of the objective, which far exceeds `noise` where terms cancel."""
        return estimate_noise(self.evaluate_value, self.x, self.function.bounds)

    def evaluate_clipped(self, x: Array) -> float:
        return self.evaluate_value(self.function.clip_to_bounds(x))

    def _record_point(self, x: Array, value: float) -> float:
        """Store x in `lower_point` if it is the lowest, and significantly lower or distant."""
        decrease = self.value - value
        is_lowest = decrease > self.noise and value < (
            self.lower_point[0] if self.lower_point else math.inf
        )
        if is_lowest and (
            decrease > self.negligible_decrease or np.abs((x - self.x) / self.scales).max() >= 1e-4
        ):
            self.lower_point = value, x
        return value

    def try_point(self, x: Array) -> float:
        return self._record_point(x, self.evaluate_value(x))

    def try_step(self, step: Array) -> float:
        return self.try_point(self.function.clip_to_bounds(self.x + step))

    def _compute_gradient_at(self, step: Array) -> Array:
        value, gradient = self.function.evaluate(x := self.function.clip_to_bounds(self.x + step))
        self._record_point(x, value)
        return np.where(self.free & np.isfinite(gradient), gradient, 0.0)

    def _scan_direction(self, direction: Array) -> bool:
        """Take longer steps along `direction` until the value increases. Return whether it did."""
        min_value = self.value
        for step_length in _STEP_LENGTHS:
            value = self.try_step(step_length * direction)
            if not value <= min_value + self.noise:
                return True
            min_value = min(min_value, value)
        return False

    def _compute_ritz_pairs(self, max_gradients: int, scales: Array) -> tuple[Array, Array]:
        """Return the Hessian's Ritz values (ascending) and vectors, in units of `scales`."""
        rng, dimension = np.random.default_rng(0), min(int(self.free.sum()), max_gradients)
        basis, hessian_products = np.zeros((2, dimension, self.x.size))
        vector, difference_step = np.zeros(self.x.size), self.function.difference_step
        for k in range(dimension):
            vector = vector / (np.abs(vector).max() or 1.0) + 1e-6 * self.free * rng.normal(
                size=vector.size
            )
            for _ in range(2):
                vector -= basis[:k] @ vector @ basis[:k]
            basis[k] = vector / math.sqrt(vector @ vector)
            gradient_change = (
                self._compute_gradient_at(difference_step * scales * basis[k]) - self.gradient
            )
            vector = hessian_products[k] = gradient_change * scales
        curvature = np.nan_to_num(basis @ hessian_products.T) / 2
        normalizer = np.abs(curvature).max(initial=0.0) or 1.0
        eigenvalues, eigenvectors = np.linalg.eigh(
            curvature / normalizer + curvature.T / normalizer
        )
        return eigenvalues * normalizer / difference_step, eigenvectors.T @ basis

    def estimate_gap(self, max_gradients: int) -> float:
        """Estimate the gap by a Newton step, from at most `max_gradients` gradients.

        Return inf unless the Hessian is clearly positive definite.
        """
        function, scales = self.function, self.scales
        if self.has_nonfinite_gradient.any():
            return math.inf
        if isinstance(function, UserCurve):
            r_factor = compute_qr_factor(function, self.x, self.free)[:-1]
            factor = np.nan_to_num(r_factor[:, :-1] / np.linalg.norm(r_factor[:, :-1], axis=0))
            is_well_conditioned = factor.size == 0 or np.linalg.cond(factor) < 1 / math.sqrt(
                _MIN_RELATIVE_CURVATURE
            )
            return (
                float(np.sum(r_factor[:, -1] ** 2)) / (2 * function.point_count)
                if is_well_conditioned
                else math.inf
            )
        diagonal = function.differences.get_curvatures()
        if self.free.any() and diagonal[self.free].min() > 0:
            # These equilibrate the Hessian.
            widths = np.where(self.free, diagonal, math.inf) ** -0.5
            scales = np.minimum(
                np.nan_to_num(widths / np.median((widths / scales)[self.free])), 30 * scales
            )
        eigenvalues, directions = self._compute_ritz_pairs(max_gradients, scales)
        # The error of one-sided differences of the gradient is about `difference_step`.
        if not (
            eigenvalues > min(3 * function.difference_step, 1e-3) * eigenvalues.max(initial=0.0)
        ).all():
            return math.inf
        scaled_gradient = self.gradient * scales
        projected_gradient = directions @ scaled_gradient
        squared_remainder = max(
            scaled_gradient @ scaled_gradient - projected_gradient @ projected_gradient, 0.0
        )
        return (
            float(
                np.sum(projected_gradient**2 / eigenvalues)
                + squared_remainder / eigenvalues.min(initial=math.inf)
            )
            / 2
        )

    def _sample_gradients(self, is_movable: Array) -> None:
        """Descend along the min-norm convex combination of nearby gradients (Goldstein, 1977)."""
        for radius in 1e-2, 1e-4, 1e-6:
            min_norm_gradient = self.gradient * self.scales
            normalizer = np.abs(min_norm_gradient).max()
            min_norm_gradient = min_norm_gradient / normalizer * is_movable
            for _ in range(min(10 + 10 * min_norm_gradient.size, 300)):
                norm = math.sqrt(min_norm_gradient @ min_norm_gradient)
                if self.lower_point or norm < 1e-7:
                    break
                sampled_gradient = (
                    self._compute_gradient_at(-radius / norm * min_norm_gradient * self.scales)
                    * self.scales
                    / normalizer
                )
                difference = min_norm_gradient - sampled_gradient * is_movable
                min_norm_gradient -= (
                    np.clip(min_norm_gradient @ difference / (difference @ difference or 1.0), 0, 1)
                    * difference
                )

    def _is_asymptotic(self, descent_direction: Array) -> bool:
        """Return whether f decreases indefinitely along the direction, by a negligible amount."""
        bounds_ahead = np.where(descent_direction > 0, self.high, -self.low)[descent_direction != 0]
        derivative_persists = (
            self._compute_gradient_at(1e-5 * descent_direction) @ descent_direction
            < 0.5 * self.gradient @ descent_direction
        )
        is_unbounded = (
            not self._scan_direction(descent_direction)
            and derivative_persists
            and (bounds_ahead == math.inf).all()
        )
        return bool(
            is_unbounded
            and (
                not self.lower_point
                or self.value - self.lower_point[0] < 1e-12 * self.total_decrease
            )
        )

    def classify_point(self) -> int:
        """Return the status of x. STATIONARY means any non-minimum; see `lower_point` to escape."""
        x, scales = self.x, self.scales
        if self.max_scaled_gradient > 0:
            descent_direction = -self.gradient * scales / self.max_scaled_gradient * scales
            if self._is_asymptotic(descent_direction) and self.total_decrease > 0:
                return UNBOUNDED
        if isinstance(self.function, UserCurve):
            step = compute_gauss_newton_step(self.function, x, self.free)
            for step_length in 0.5 ** np.arange(20):
                if self.try_step(step_length * step) < self.value:
                    break
        magnitudes = np.where(x == 0, scales, np.abs(x))
        axes = [*np.flatnonzero(self.has_nonfinite_gradient), *np.flatnonzero(self.free)][
            : _KRYLOV_DIMENSION // 2
        ]
        curvatures, eigenvectors = self._compute_ritz_pairs(_KRYLOV_DIMENSION, scales)
        flattest = eigenvectors[:3] * scales
        directions = [
            *flattest,
            x * self.free,
            *((np.arange(x.size) == j) * magnitudes for j in axes),
        ]
        increased = [
            self._scan_direction(sign * direction) for direction in directions for sign in (1, -1)
        ]
        if len(flattest) and (
            any(increased[: 2 * len(flattest)]) or isinstance(self.function, UserCurve)
        ):
            # Among many flat directions, the Newton step selects the one with a nonzero derivative.
            regularized_curvatures = (
                np.abs(curvatures) + _MIN_RELATIVE_CURVATURE**2 * np.abs(curvatures).max()
            )
            self.flat_directions = [
                eigenvectors
                @ (self.gradient * scales)
                / regularized_curvatures
                @ eigenvectors
                * scales,
                flattest[0],
            ]
        if self.has_nonzero_gradient and not self.lower_point:
            self._sample_gradients(self.free)
            # Differences leave variables just off their bounds, which clip a step off the ridge.
            is_interior = np.minimum(x - self.low, self.high - x) > 1e-4 * scales
            if self.function.trace_error and (self.free & ~is_interior).any():
                self._sample_gradients(is_interior)
        is_plateau = self.free.all() and not any(increased) and not self.total_decrease > 0
        return STATIONARY if self.lower_point or is_plateau else PROBED_MINIMUM


def create_probe(function: DifferentiableFunction, log: MultistartLog, run: int) -> MinimumProbe:
    """Return a probe at the current point of `run`."""
    return MinimumProbe(function, log.get_x(run), log.get_scales(run), log.initial_values[run])
