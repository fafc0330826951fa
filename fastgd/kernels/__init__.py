"""Compiled kernels. The exported names are public and callable from user `@njit` code."""

from fastgd.kernels.loops.public import epoch_order, minibatch_epoch, sgd_epoch, simultaneous_update
from fastgd.kernels.loops.public_minimize import minimize
from fastgd.kernels.loops.public_updates import adam_update, momentum_update

__all__ = [
    "adam_update",
    "epoch_order",
    "minibatch_epoch",
    "minimize",
    "momentum_update",
    "sgd_epoch",
    "simultaneous_update",
]
