"""Selection of a loss by its name, inside the public kernels."""

from fastgd.kernels.model.losses.base import CompiledLoss, LossTerms
from fastgd.kernels.model.losses.classification import Hinge, Logistic
from fastgd.kernels.model.losses.log_link import Poisson
from fastgd.kernels.model.losses.regression import Squared
from fastgd.runtime.jit import Record, record
from fastgd.runtime.name_lookup import make_name_lookup
from fastgd.runtime.simd import Real

SQUARED, LOGISTIC, HINGE, POISSON = range(4)
_LOSSES = {loss.option_name: loss.packed for loss in (Squared(), Logistic(), Hinge(), Poisson())}
_SQUARED_LOSS, _LOGISTIC_LOSS, _HINGE_LOSS, _POISSON_LOSS = _LOSSES.values()


@record
class RuntimeLoss(Record, CompiledLoss):
    """A loss that is chosen at run time, so that one compiled loop serves all four."""

    code: int

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        if self.code == LOGISTIC:
            return _LOGISTIC_LOSS.compute_terms(z, y)
        if self.code == HINGE:
            return _HINGE_LOSS.compute_terms(z, y)
        if self.code == POISSON:
            return _POISSON_LOSS.compute_terms(z, y)
        value, derivative, curvature = _SQUARED_LOSS.compute_terms(z, y)
        # Every branch must return the same types, so the constant takes the type of z.
        return value, derivative, curvature + 0.0 * z


# Maps a name to its code, and to that loss alone if it is a literal or else to a `RuntimeLoss`.
select_loss = make_name_lookup("loss", _LOSSES, RuntimeLoss)
