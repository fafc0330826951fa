"""Every descent method in plain NumPy. The kernels are tested against this, step by step.

It imports nothing from the rest of the package.
"""

from fastgd.reference.functions import descend_function, numerical_gradient
from fastgd.reference.linear import (
    Objective,
    batch_epoch,
    descend,
    design,
    gradient_by_matrix,
    gradient_by_samples,
    minibatch_epoch,
    sgd_epoch,
)
from fastgd.reference.losses import (
    gamma,
    hinge,
    huber,
    logistic,
    one_against_rest,
    poisson,
    quantile,
    softmax,
    squared,
    squared_hinge,
    tweedie,
)
from fastgd.reference.rules import make_rule
from fastgd.reference.training import make_generator, train_epoch, train_epoch_with_state

__all__ = [
    "Objective",
    "batch_epoch",
    "descend",
    "descend_function",
    "design",
    "gamma",
    "gradient_by_matrix",
    "gradient_by_samples",
    "hinge",
    "huber",
    "logistic",
    "make_generator",
    "make_rule",
    "minibatch_epoch",
    "numerical_gradient",
    "one_against_rest",
    "poisson",
    "quantile",
    "sgd_epoch",
    "softmax",
    "squared",
    "squared_hinge",
    "train_epoch",
    "train_epoch_with_state",
    "tweedie",
]
