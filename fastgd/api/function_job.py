"""The options that `minimize`, `maximize` and the curve fits share, and their choice of solver."""

from collections.abc import Callable
from typing import Any

from fastgd import checks, costs
from fastgd.api.callbacks import Step
from fastgd.data.structure import ParameterTree
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.function_descent import AdaptiveRateDescent, FixedRateDescent, FunctionDescent
from fastgd.nonlinear.start_points import as_starts_and_bounds
from fastgd.optimize.methods import Batch, DescentMethod
from fastgd.optimize.progress import ProgressOption
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import resolve_thread_count
from fastgd.training.curve_descent import CurveDescent


class NonlinearJob:
    """The validated options of one call on a function or a curve."""

    def __init__(
        self,
        f: object,
        start_name: str,
        x0: Any,
        bounds: Any,
        starts: Any,
        method: DescentMethod | str,
        stopping: StoppingCriteria,
        seed: int,
        threads: int | None,
        callback: Callable[[Step], bool | None] | None,
        progress: ProgressOption,
        structure: ParameterTree | None = None,
    ) -> None:
        checks.check_callable("f", f)
        checks.check_callback_and_progress(callback, progress)
        self.start_name, self.method, self.stopping = start_name, method, stopping
        self.callback, self.progress = callback, progress
        self.seed = checks.check_integer("seed", seed, 0)
        self.thread_count = resolve_thread_count(threads)
        self.start_points, self.bounds = as_starts_and_bounds(
            start_name, x0, starts, bounds, self.seed, structure
        )
        self.structure = structure

    @property
    def max_compile_cost(self) -> int:
        return (
            costs.MAX_COMPILE_COST
            if isinstance(self.method, str)
            else costs.MAX_DESCENT_COMPILE_COST
        )

    def make_descent(
        self,
        function: DifferentiableFunction,
        points: Array,
        method: DescentMethod,
        stopping: StoppingCriteria,
    ) -> FunctionDescent:
        if isinstance(method, Batch) and not method.has_auto_rate:
            return FixedRateDescent(
                function, points, method, stopping, self.thread_count, self.callback is not None
            )
        if isinstance(function, UserCurve):
            return CurveDescent(function, points, method, stopping, self.thread_count, self.seed)
        return AdaptiveRateDescent(function, points, method, stopping, self.thread_count)
