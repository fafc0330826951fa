"""The finite-difference Jacobian of a curve whose model cannot be traced."""

from functools import cached_property, partial

import numpy as np

from fastgd.nonlinear.differentiable import DETERMINISM_CHECK_CALL, TRACE_TOLERANCE
from fastgd.nonlinear.residuals import ResidualFunction
from fastgd.runtime.memory import Array


class DifferenceJacobian:
    def __init__(self, curve: ResidualFunction) -> None:
        self.curve, self._evaluation_count = curve, 0
        # The covariance requests the search's last point again. The key is x and the noise.
        self._cached_key: tuple[bytes, float] | None = None
        self._cached_rows = np.empty(0)

    @cached_property
    def _is_pointwise(self) -> bool:
        """Whether the model gives the same values when it is called on a subset of xdata."""
        curve = self.curve
        subset = np.arange(0, curve.point_count, 2)[::-1]
        try:
            residuals = curve.compute_outputs(curve.start, subset, strict=True)
            return np.allclose(residuals, curve.initial_outputs[subset], TRACE_TOLERANCE, 0)
        except Exception:
            return False

    def _evaluate_points(self, point_indices: Array, x: Array) -> Array:
        if self._is_pointwise:
            return self.curve.compute_outputs(x, point_indices)
        return self.curve.compute_outputs(x)[point_indices]

    def linearize(self, x: Array, point_indices: Array, out: Array) -> None:
        """Write the Jacobian's rows and then the residuals at `point_indices` to `out`."""
        curve = self.curve
        uses_all_points = point_indices.size == curve.point_count and bool(
            (point_indices[1:] > point_indices[:-1]).all()
        )
        key = (x.tobytes(), curve.noise) if uses_all_points and not curve.run_targets.size else None
        if key and key == self._cached_key:
            out[:] = self._cached_rows
            return
        f = (
            curve.compute_outputs
            if uses_all_points
            else partial(self._evaluate_points, point_indices)
        )
        out[-1] = curve.initial_outputs if key and key[0] == curve.start.tobytes() else f(x)
        self._evaluation_count += 1
        if uses_all_points and self._evaluation_count == DETERMINISM_CHECK_CALL and not curve.noise:
            curve.check_deterministic(x, out[-1])
        needs_jacobian = curve.needs_jacobian(out[-1])
        out[:-1] = curve.differences(f, x, out[-1]) if needs_jacobian else 0.0
        if key and needs_jacobian:
            self._cached_key, self._cached_rows = key, out.copy()
