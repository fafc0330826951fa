"""Loss functions of one score z and one target y, independent of the data storage.

To add one, write a subclass of `Loss` in `regression`, `classification` or `log_link`.
"""

from fastgd.kernels.model.losses.base import CompiledLoss, Kink, Likelihood, Loss
from fastgd.kernels.model.losses.classification import (
    SOFT_LABEL_LOGISTIC,
    Hinge,
    Logistic,
    SquaredHinge,
)
from fastgd.kernels.model.losses.evaluation import add_losses, tabulate_terms
from fastgd.kernels.model.losses.log_link import Gamma, Poisson, Tweedie
from fastgd.kernels.model.losses.registry import LOSSES, as_loss
from fastgd.kernels.model.losses.regression import Huber, Quantile, Squared
from fastgd.kernels.model.losses.user_defined import CompiledUserLoss

__all__ = [
    "LOSSES",
    "SOFT_LABEL_LOGISTIC",
    "CompiledLoss",
    "CompiledUserLoss",
    "Gamma",
    "Hinge",
    "Huber",
    "Kink",
    "Likelihood",
    "Logistic",
    "Loss",
    "Poisson",
    "Quantile",
    "Squared",
    "SquaredHinge",
    "Tweedie",
    "add_losses",
    "as_loss",
    "tabulate_terms",
]
