"""Gradient descent for the CPU: raw data in, the optimum out, nothing to tune."""

from importlib import import_module
from types import ModuleType

from fastgd.eager_imports import disable_lazy_imports

with disable_lazy_imports():
    from fastgd import kernels, nn
    from fastgd.api.callbacks import State, Step
    from fastgd.api.compiled_gradient import compile_gradient
    from fastgd.api.curves import curve_fit, curve_fit_many
    from fastgd.api.derivatives import directional_derivative, gradient, hessian, jacobian
    from fastgd.api.formats import (
        model_format,
        path_format,
        released_pickles,
        result_format,
        trained_format,
    )
    from fastgd.api.functions import maximize, minimize
    from fastgd.api.linear import fit
    from fastgd.api.model import Model
    from fastgd.api.paths import fit_path
    from fastgd.api.penalty_path import PenaltyPath
    from fastgd.api.precompile import precompile
    from fastgd.api.result import CurveFits, Result
    from fastgd.api.summary import Summary
    from fastgd.api.trained import Trained
    from fastgd.api.training import train
    from fastgd.kernels.model.losses import Huber, Quantile, Tweedie
    from fastgd.kernels.model.rules import Adagrad, Adam, Momentum, Nesterov, Plain, RMSprop
    from fastgd.notices import ConvergenceWarning, DataWarning, PerformanceWarning
    from fastgd.optimize.methods import SGD, Batch, MiniBatch
    from fastgd.optimize.report import DivergenceError, History
    from fastgd.optimize.schedules import CosineDecay, ExponentialDecay, InversePower, StepDecay
    from fastgd.storage.storable import load

__version__ = "0.3.0"

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "ConvergenceWarning",
    "CosineDecay",
    "CurveFits",
    "DataWarning",
    "DivergenceError",
    "ExponentialDecay",
    "History",
    "Huber",
    "InversePower",
    "MiniBatch",
    "Model",
    "Momentum",
    "Nesterov",
    "PenaltyPath",
    "PerformanceWarning",
    "Plain",
    "Quantile",
    "RMSprop",
    "Result",
    "State",
    "Step",
    "StepDecay",
    "Summary",
    "Trained",
    "Tweedie",
    "compile_gradient",
    "curve_fit",
    "curve_fit_many",
    "directional_derivative",
    "fit",
    "fit_path",
    "gradient",
    "hessian",
    "jacobian",
    "kernels",
    "load",
    "maximize",
    "minimize",
    "nn",
    "precompile",
    "train",
]

# Importing these modules registers each type with `save`, `load` and `pickle`.
del model_format, path_format, released_pickles, result_format, trained_format

# Pickles then hold the public names, which outlast any move inside the package.
for _name in set(__all__) - {"kernels", "nn"}:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    """The submodules that need an extra are imported on first use."""
    if name not in ("plot", "sklearn", "reference"):
        raise AttributeError(f"module 'fastgd' has no attribute {name!r}")
    return import_module(f"fastgd.{name}")
