"""A curve's residuals: by calling the model, and through the objective that kernels take."""

import math
from collections.abc import Iterator

import numpy as np

from fastgd import budget, costs
from fastgd.compiler.differences import call_user_function
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.kernels.loops.user_objectives import VALUE_CUTOFF, CurveObjective, linearize_block
from fastgd.nonlinear.curve_data import Measurements, take_xdata_points
from fastgd.nonlinear.curve_model import CurveModel
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.runtime.calls import FunctionPointer
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.thread_pool import partition_range

_NO_RUN_TARGETS = np.empty((0, 0, 0))
_MAX_PARTITIONS = 16


class ResidualFunction(DifferentiableFunction):
    """Half the mean squared residual. A subclass supplies the `code` that linearises the model."""

    code: FunctionPointer
    constants: Array
    block_size: int  # Points per call of `code`.
    columns: Array  # The per-point inputs of `code`, then the targets and weights.
    _cached_objective: CurveObjective | None = None

    def __init__(
        self,
        model: CurveModel,
        xdata: object,
        measurements: Measurements,
        start: Array,
        bounds: Array,
        thread_count: int | None,
        *,
        max_time: float = math.inf,
        run_targets: Array = _NO_RUN_TARGETS,
    ) -> None:
        """Trace f at `start`.

        `thread_count` threads share each evaluation; None means that threads take separate runs.
        For `run_targets`, see `CurveObjective`.
        """
        tracing = Tracing(lambda rebind, x: model.predict_values(xdata, x, rebind), max_time)
        super().__init__(tracing, start, bounds, costs.MAX_COMPILE_COST)
        self.model, self.xdata, self.measurements = model, xdata, measurements
        self.point_count = measurements.y.size
        self.thread_count, self.run_targets = thread_count, run_targets
        self._workspace = np.array([math.inf] * (VALUE_CUTOFF + 1))
        self.trace_and_verify()

    def _store_columns(self, arrays: list[Array]) -> None:
        self.columns = np.empty((len(arrays), pad_to_lanes(self.point_count)))
        self.columns[:, self.point_count :] = 0.0
        for index, array in enumerate(arrays):
            self.columns[index, : self.point_count] = array.ravel()
        self._cached_objective = None
        if self.run_targets.size:
            target_columns = self.columns[-len(self.measurements.arrays) :, : self.point_count]
            self.measurements = self.measurements.with_arrays(*target_columns)

    def select_run(self, run: int) -> None:
        if self.run_targets.size:
            self.columns[-self.run_targets.shape[1] :, : self.point_count] = self.run_targets[run]

    @property
    def mean_square(self) -> float:
        """The mean square of the weighted targets, which sets the objective's scale."""
        return float(np.mean(self.measurements.whiten_errors(self.measurements.y) ** 2))

    @property
    def output_magnitude(self) -> float:
        return math.sqrt(self.mean_square)

    @property
    def rounding_floor(self) -> float:
        """The objective value below which only rounding error remains."""
        return 1e-27 * self.mean_square

    def _set_noise(self, noise: float, outputs: Array) -> None:
        super()._set_noise(noise, outputs)
        self.noise = noise * (math.sqrt(np.mean(outputs**2) / self.point_count) + noise)

    @np.errstate(all="ignore")
    def compute_outputs(
        self, x: Array, point_indices: Array | None = None, *, strict: bool = False
    ) -> Array:
        """Return the residuals at `point_indices`, or at all points, by calling f."""
        budget.charge_work(0)
        xdata, measurements = self.xdata, self.measurements
        if point_indices is not None:
            xdata = take_xdata_points(xdata, point_indices)
            measurements = measurements.take_points(point_indices)
        output_count, predict = measurements.output_count, self.model.predict_values
        values = np.asarray(
            call_user_function("f(xdata, *params)", predict, x, xdata, x, strict=strict)
        )
        if values.dtype.kind in "fiub" and values.size in (1, output_count):
            values = (
                measurements.align_predictions(values) if values.size > 1 else values.reshape(())
            )
            return np.asarray(measurements.compute_residuals(values), np.float64).ravel()
        if strict:
            hint = ". Each row of ydata is a curve, and all share one xdata"
            raise ValueError(
                f"f must return {output_count} real numbers, one for each of ydata, but it "
                f"returned {values.dtype} values of shape "
                f"{values.shape}{hint if self.run_targets.size else ''}"
            )
        # An ODE solver that fails returns too few values.
        return np.full(measurements.y.size, math.nan)

    def compute_objective(self, residuals: Array) -> float:
        return float(np.add.reduce(residuals * residuals)) / (2 * self.point_count)

    @np.errstate(all="ignore")
    def evaluate_directly(self, x: Array) -> float:
        return self.compute_objective(self.compute_outputs(x))

    def needs_jacobian(self, residuals: Array) -> bool:
        """Return whether the search will read the Jacobian at a point with these `residuals`."""
        value = self.compute_objective(residuals)
        return bool(value <= self._workspace[VALUE_CUTOFF] and value < math.inf)

    def compute_rows(self, x: Array, point_indices: Array | None = None) -> Array:
        """Return the Jacobian's rows and then the residuals, as the kernels compute them."""
        columns, point_count = self.columns, self.point_count
        if point_indices is not None:
            point_count = point_indices.size
            columns = np.zeros((len(columns), pad_to_lanes(point_count)))
            columns[:, :point_count] = self.columns[:, point_indices]
        block = np.empty((self.variable_count + 1, columns.shape[1]))
        linearize_block(
            self.get_kernel_objective(), self.pad_point(x), columns, 0, point_count, block
        )
        return block[:, :point_count]

    def iterate_row_blocks(self, x: Array, block_size: int) -> Iterator[Array]:
        """Yield `compute_rows` for `block_size` points at a time, in one reused buffer."""
        objective, theta = self.get_kernel_objective(), self.pad_point(x)
        block = np.empty((self.variable_count + 1, block_size))
        for start in range(0, self.point_count, block_size):
            point_count = min(block_size, self.point_count - start)
            linearize_block(objective, theta, self.columns, start, point_count, block)
            yield block[:, :point_count]

    def get_kernel_objective(
        self, lane_count: int = 1, *, thread_local: bool = False
    ) -> CurveObjective:
        """Return the kernel objective. The caller must `wake_workers` for it.

        A `thread_local` objective shares no writable array.
        """
        if self._cached_objective and not thread_local:
            return self._cached_objective
        max_partitions = min(
            self.evaluation_work // costs.CURVE_PARTITION_WORK,
            self.point_count // (4 * self.block_size),
            _MAX_PARTITIONS,
        )
        partitioning = partition_range(
            0, self.point_count, max(max_partitions, 1), self.thread_count or 1
        )
        row_count = self.variable_count + 1
        thread_blocks = allocate_aligned(partitioning.worker_count + 1, row_count, self.block_size)
        objective = CurveObjective(
            self.code,
            self.constants,
            self.columns.copy() if thread_local and self.run_targets.size else self.columns,
            self.point_count,
            thread_blocks[0],
            self._workspace if self.uses_callback else np.empty(VALUE_CUTOFF + 1),
            partitioning,
            thread_blocks,
            # A padding row prevents false sharing between the partitions' sums.
            np.empty((partitioning.partition_count, row_count + 1, pad_to_lanes(row_count))),
            self.run_targets,
        )
        if not thread_local:
            self._cached_objective = objective
        return objective
