"""The trainer of `method="auto"`: mini-batch descent, finished by L-BFGS if the model is small."""

import math

from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training.overflow import describe_overflow
from fastgd.training.polishing import PolishedPoint, polish_parameters
from fastgd.training.stochastic import StochasticTrainer

_POLISH_INTERVALS = 20  # Check intervals, after which L-BFGS is tried even without a plateau.
_BACKTRACKING = 0.9, 0.75, 0.5, 0.25  # Fractions of the way to an optimum that overflows.
_POLISHED_TERMINATION = Termination(
    "converged", "The loss has stopped falling, even by whole passes."
)


class PolishingTrainer(StochasticTrainer):
    def _run_until_check(self, epochs: int) -> bool:
        self._previous_check_epoch = self.plateau.epoch
        return super()._run_until_check(epochs)

    def _test_convergence(self) -> Termination | None:
        termination = self._test_plateau()
        polish_epoch = _POLISH_INTERVALS * self.check_interval
        is_due = termination or self._previous_check_epoch < polish_epoch <= self.log.epoch
        if is_due and (
            optimum := polish_parameters(self, self.buffers["best"], self._keep_if_best)
        ):
            return self._adopt_optimum(optimum)
        return termination

    def _keep_if_best(self, values: list[Array], objective: float) -> None:
        if objective < self.plateau.best_value:
            self.buffers["best"][:] = self.batch_loss.allocate_buffer(values)
            self.plateau = self.plateau._replace(best_value=objective)

    def _adopt_optimum(self, optimum: PolishedPoint) -> Termination:
        """Adopt the float64 optimum, if the loss is finite there in the precision of params."""
        loss, theta = self.batch_loss, self.batch_loss.allocate_buffer(optimum.values)
        if math.isfinite(value := loss.compute_mean_loss(self.source, theta)):
            self._keep_if_best(optimum.values, value)
            self.overflow_count = 0
            is_unbounded = optimum.termination.status == "unbounded"
            termination = optimum.termination if is_unbounded else _POLISHED_TERMINATION
        else:
            best = self.buffers["best"].copy()
            for fraction in _BACKTRACKING:
                values = loss.split_buffer(best + fraction * (theta - best))
                self._keep_if_best(
                    values, loss.compute_mean_loss(self.source, loss.allocate_buffer(values))
                )
            termination = Termination(
                "budget",
                f"The loss is not finite in {theta.dtype} at its float64 optimum of "
                f"{optimum.objective:.8g}. {describe_overflow(loss, self.source, [theta])}",
            )
        self._roll_back()
        return termination
