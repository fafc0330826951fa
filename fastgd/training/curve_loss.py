"""A curve as a batch loss, so that it can use the stochastic descents of `train`."""

from typing import Any, Unpack

import numpy as np

from fastgd import budget
from fastgd.compiler.frontend.tape import decode_steps
from fastgd.compiler.frontend.tracer import Tracer, apply_elementwise, apply_unary, as_tracer
from fastgd.data.batches import RowBlock
from fastgd.kernels.loops.training import BatchRoutine, CompiledBatches
from fastgd.nonlinear.curve import UserCurve
from fastgd.runtime.calls import FunctionPointer
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.model_tree import ModelTree
from fastgd.training.step_compiler import StepOptions


def _stop_gradient(x: Any) -> Any:
    """Return x, detached from the gradient."""
    return apply_unary("detached", x) if isinstance(x, Tracer) else x


class CurveLoss:
    """A batch loss of `theta` and a constant `basis`, whose rows are a base point and then axes.

    An uncompiled curve enters through its linearisation, which Python computes before each step.
    """

    def __init__(self, curve: UserCurve, batch_size: int, *, is_preconditioned: bool) -> None:
        """Build the loss.

        Unless `is_preconditioned`, theta holds the curve's parameters directly.
        """
        self.curve, self.is_preconditioned, width = curve, is_preconditioned, curve.bounds.shape[1]
        shapes = {
            "theta": np.zeros(width),
            "basis": np.zeros((curve.variable_count + 1, curve.variable_count)),
        }
        function = (
            self._compute_linearized_loss if curve.uses_callback else self._compute_traced_loss
        )
        self.batch_loss = BatchLoss(function, ModelTree(shapes), batch_size, 1, aligned=True)
        self.arrays = (
            (np.zeros((curve.point_count, curve.variable_count + 1)),)  # The linearisation.
            if curve.uses_callback
            else tuple(curve.columns[:, : curve.point_count])
        )

    def to_curve_parameters(self, theta: Any, basis: Any) -> Any:
        """Map `theta` to the curve's parameters, for arrays or tracers.

        Clipping to the bounds does not affect the gradient.
        """
        if not self.is_preconditioned:
            return theta[: self.curve.variable_count]
        unclipped = _stop_gradient(basis[0]) + theta[: self.curve.variable_count] @ _stop_gradient(
            basis[1:]
        )
        return np.clip(
            _stop_gradient(unclipped), *self.curve.bounds[:, : self.curve.variable_count]
        ) + (unclipped - _stop_gradient(unclipped))

    def _compute_traced_loss(self, parameters: Any, *columns: Any) -> Any:
        """Replay the curve's single-point trace on a batch."""
        trace, x = self.curve.point_trace, self.to_curve_parameters(**parameters)
        values = dict(enumerate([*x, *columns]))
        values |= {-1 - k: as_tracer(x.tape, float(c)) for k, c in enumerate(self.curve.numbers)}
        for (kind, _, strides), address, operands in decode_steps(trace.steps, trace.forms):
            if kind != "input":
                result = apply_elementwise(kind, *(values[a] for a in operands[: len(strides)]))
                values[address] = result.astype(float)
        return np.mean(values[trace.result] ** 2) / 2

    def _compute_linearized_loss(self, parameters: Any, linearization: Any) -> Any:
        x = self.to_curve_parameters(**parameters)
        return (
            np.mean((linearization[:, -1] + linearization[:, :-1] @ (x - _stop_gradient(x))) ** 2)
            / 2
        )

    def bind_batches(
        self, order: Array, buffers: dict[str, Array], *, sums: bool, **options: Unpack[StepOptions]
    ) -> tuple[CompiledBatches, object]:
        """Return the bound batches, and a callback that the caller must keep alive with them."""
        batches = self.batch_loss.bind_batches(
            RowBlock(self.arrays, order), buffers, sums=sums, **options
        )

        def linearize_batch(start: int, stop: int) -> None:
            budget.charge_work(0)
            point_indices = order[start:stop].astype(np.intp)
            rows = np.empty((self.curve.variable_count + 1, point_indices.size))
            self.curve.linearize(
                self.to_curve_parameters(*self.batch_loss.split_buffer(buffers["theta"])),
                point_indices,
                rows,
            )
            self.arrays[0][point_indices] = rows.T

        def prepend_linearization(routine: BatchRoutine) -> BatchRoutine:
            return routine._replace(prologue=FunctionPointer(0, id(linearize_batch)))

        if self.curve.uses_callback:
            batches = batches._replace(
                full_batch=prepend_linearization(batches.full_batch),
                last_batch=prepend_linearization(batches.last_batch),
            )
        return batches, linearize_batch
