"""The kernel side of a user's loss(z, y), which is called through a function pointer."""

from fastgd.kernels.model.losses.base import CompiledLoss, LossTerms
from fastgd.kernels.model.losses.kinks import compute_kink_terms
from fastgd.runtime.calls import FunctionPointer, call_user_loss
from fastgd.runtime.jit import Record, record
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, maximum, where


@record
class CompiledUserLoss(Record, CompiledLoss):
    """A user-defined loss. If `width` > 0, it is piecewise linear and its kink is smoothed."""

    scalar_function: FunctionPointer
    vector_function: FunctionPointer
    constants: Array
    width: float
    max_derivative: float

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        offset = self.width * self.max_derivative
        value, left_derivative, curvature = call_user_loss(
            self.scalar_function, self.vector_function, self.constants, z - offset, y
        )
        if offset == 0.0:
            # Clamp curvature to >= 0, so that the Hessian is positive semidefinite.
            return value, left_derivative, maximum(curvature, 0.0)
        upper_value, right_derivative, _ = call_user_loss(
            self.scalar_function, self.vector_function, self.constants, z + offset, y
        )
        # Both linear pieces, extrapolated to z.
        left_value = value + left_derivative * offset
        right_value = upper_value - right_derivative * offset
        kink_distance = where(
            right_derivative > left_derivative,
            (right_value - left_value) / (right_derivative - left_derivative),
            0.0,
        )
        value, derivative, curvature = compute_kink_terms(
            kink_distance, left_derivative, right_derivative, self.width
        )
        return (
            value + left_value - left_derivative * kink_distance,
            derivative,
            where(right_derivative > left_derivative, curvature, 0.0),
        )
