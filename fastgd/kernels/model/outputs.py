"""Maps a row's scores (one, or one per class) to its loss and derivatives."""

from typing import NamedTuple, Protocol

from fastgd.kernels.model.losses import CompiledLoss, CompiledUserLoss
from fastgd.kernels.model.rows import BlockRowReader
from fastgd.runtime.elementary import exp, log
from fastgd.runtime.jit import Record, record
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, SimdIndex, maximum, where


class BlockBuffers(NamedTuple):
    """Scratch buffers for a block of data rows, each of shape outputs x block size."""

    scores: Array
    derivatives: Array
    curvatures: Array


class OutputModel(Protocol):
    """The output layer of a linear model: a single output, one-vs-rest or softmax."""

    def count_outputs(self) -> int: ...

    def compute_scores(
        self, rows: BlockRowReader, order: Array, start: int, stop: int, weights: Array, out: Array
    ) -> None: ...

    def accumulate_gradient(
        self,
        rows: BlockRowReader,
        order: Array,
        start: int,
        stop: int,
        derivatives: Array,
        out: Array,
    ) -> None: ...

    def differentiate_loss(self, scratch: BlockBuffers, index: SimdIndex, y: Real) -> Real:
        """Write the derivatives and curvatures at `index` of `scratch`, and return the loss."""

    def get_hessian_entry(
        self, scratch: BlockBuffers, index: SimdIndex, k: int, other_k: int
    ) -> Real:
        """Return the second derivative in outputs `k` and `other_k`, after `differentiate_loss`."""

    def solve_implicit(
        self, scratch: BlockBuffers, y: float, previous_derivatives: Array, step_size: float
    ) -> None:
        """Write the derivatives of the implicit update for the scores at index 0 of `scratch`."""


@record
class SingleOutput(Record):
    loss: CompiledLoss

    def count_outputs(self) -> int:
        return 1

    def compute_scores(
        self, rows: BlockRowReader, order: Array, start: int, stop: int, weights: Array, out: Array
    ) -> None:
        rows.compute_scores(order, start, stop, weights[0], out[0], False)

    def accumulate_gradient(
        self,
        rows: BlockRowReader,
        order: Array,
        start: int,
        stop: int,
        derivatives: Array,
        out: Array,
    ) -> None:
        rows.accumulate_rows(order, start, stop, derivatives[0], out[0])

    def differentiate_loss(self, scratch: BlockBuffers, index: SimdIndex, y: Real) -> Real:
        value, derivative, curvature = self.loss.compute_terms(scratch.scores[0][index], y)
        scratch.derivatives[0][index] = derivative
        scratch.curvatures[0][index] = curvature
        return value

    def get_hessian_entry(
        self, scratch: BlockBuffers, index: SimdIndex, k: int, other_k: int
    ) -> Real:
        return scratch.curvatures[0][index]

    def solve_implicit(
        self, scratch: BlockBuffers, y: float, previous_derivatives: Array, step_size: float
    ) -> None:
        scratch.derivatives[0, 0] = self.loss.solve_implicit(
            scratch.scores[0, 0], y, previous_derivatives[0], step_size
        )


@record
class _MulticlassOutputs(Record):
    """One output for each class; y is the class index."""

    class_count: int

    def count_outputs(self) -> int:
        return self.class_count

    def compute_scores(
        self, rows: BlockRowReader, order: Array, start: int, stop: int, weights: Array, out: Array
    ) -> None:
        rows.compute_class_scores(order, start, stop, weights, out)

    def accumulate_gradient(
        self,
        rows: BlockRowReader,
        order: Array,
        start: int,
        stop: int,
        derivatives: Array,
        out: Array,
    ) -> None:
        rows.accumulate_class_rows(order, start, stop, derivatives, out)


@record
class OneVsRest(_MulticlassOutputs):
    """An independent binary loss for each class."""

    loss: CompiledLoss

    def differentiate_loss(self, scratch: BlockBuffers, index: SimdIndex, y: Real) -> Real:
        loss_sum = 0.0 * y
        for k in range(self.class_count):
            sign = where(y == k, 1.0, -1.0)
            value, derivative, curvature = self.loss.compute_terms(scratch.scores[k][index], sign)
            loss_sum += value
            scratch.derivatives[k][index] = derivative
            scratch.curvatures[k][index] = curvature
        return loss_sum

    def get_hessian_entry(
        self, scratch: BlockBuffers, index: SimdIndex, k: int, other_k: int
    ) -> Real:
        return scratch.curvatures[k][index] * (1.0 if k == other_k else 0.0)

    def solve_implicit(
        self, scratch: BlockBuffers, y: float, previous_derivatives: Array, step_size: float
    ) -> None:
        raise NotImplementedError  # Dual coordinate ascent fits each one-vs-rest class separately.


@record
class Softmax(_MulticlassOutputs):
    """log(sum(exp(z))) - z[y]. `differentiate_loss` overwrites the scores with probabilities."""

    def differentiate_loss(self, scratch: BlockBuffers, index: SimdIndex, y: Real) -> Real:
        scores = scratch.scores
        max_score = scores[0][index]
        for k in range(1, self.class_count):
            max_score = maximum(scores[k][index], max_score)
        target_exp = other_exp_sum = score_deficit = 0.0 * max_score
        for k in range(self.class_count):
            score_deficit += where(y == k, max_score - scores[k][index], 0.0)
            scores[k][index] = exp_score = exp(scores[k][index] - max_score)
            target_exp = target_exp + where(y == k, exp_score, 0.0)
            other_exp_sum = other_exp_sum + where(y == k, 0.0, exp_score)
        normalizer = target_exp + other_exp_sum
        inverse_normalizer = 1.0 / normalizer
        for k in range(self.class_count):
            scores[k][index] = probability = scores[k][index] * inverse_normalizer
            # Avoids cancellation in 1 - p.
            complement = where(y == k, other_exp_sum * inverse_normalizer, 1.0 - probability)
            scratch.derivatives[k][index] = where(y == k, -complement, probability)
            scratch.curvatures[k][index] = probability * complement
        return score_deficit + (
            log(normalizer) + (other_exp_sum - (normalizer - target_exp)) * inverse_normalizer
        )

    def get_hessian_entry(
        self, scratch: BlockBuffers, index: SimdIndex, k: int, other_k: int
    ) -> Real:
        if k == other_k:
            return scratch.curvatures[k][index]
        return -scratch.scores[k][index] * scratch.scores[other_k][index]

    def solve_implicit(
        self, scratch: BlockBuffers, y: float, previous_derivatives: Array, step_size: float
    ) -> None:
        """Solve the implicit update by Newton's method on t = log p.

        The equation is t + step_size * (derivatives - previous_derivatives) = z - log_normalizer.
        """
        scores, derivatives, log_probabilities = scratch
        max_score, normalizer = scores[0, 0], 0.0
        for k in range(self.class_count):
            max_score = max(max_score, scores[k, 0])
        for k in range(self.class_count):
            log_probabilities[k, 0] = scores[k, 0] - max_score
            scores[k, 0] += step_size * (previous_derivatives[k] + (y == k)) - max_score
        squared_step = 1.0
        for _ in range(50):
            normalizer = residual = sensitivity_sum = total_change = 0.0
            for k in range(self.class_count):
                derivatives[k, 0] = p = exp(log_probabilities[k, 0])
                sensitivity = p / (1.0 + step_size * p)
                normalizer, sensitivity_sum = normalizer + p, sensitivity_sum + sensitivity
                residual += sensitivity * (scores[k, 0] - log_probabilities[k, 0] - step_size * p)
                total_change += abs(p - (y == k) - previous_derivatives[k])
            if squared_step <= 1e-3 * total_change:
                break
            log_normalizer, squared_step = (normalizer - 1.0 + residual) / sensitivity_sum, 0.0
            for k in range(self.class_count):
                p = derivatives[k, 0]
                step = (scores[k, 0] - log_normalizer - log_probabilities[k, 0] - step_size * p) / (
                    1.0 + step_size * p
                )
                log_probabilities[k, 0] = min(log_probabilities[k, 0] + step, 0.0)
                squared_step += (p if step < 1.0 else 1.0) * step * step
        for k in range(self.class_count):
            derivatives[k, 0] = derivatives[k, 0] / normalizer - (y == k)


def calls_python(outputs: OutputModel | None) -> bool:
    """Return whether the loss of `outputs` is evaluated by a Python callback."""
    loss = outputs.loss if isinstance(outputs, SingleOutput) else None
    return isinstance(loss, CompiledUserLoss) and bool(loss.scalar_function.callback)
