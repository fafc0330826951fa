"""The result type of `fit_path`."""

from dataclasses import dataclass, field, replace

import numpy as np

from fastgd import checks
from fastgd.api.model import Model
from fastgd.api.problem import squeeze_single_output
from fastgd.glm.solvers.continuation import PenaltyGrid
from fastgd.optimize.report import History
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.storage.storable import Storable


@dataclass(frozen=True, eq=False, repr=False)
class PenaltyPath(Storable):
    """The result of `fit_path`. `path[i]` is the `Model` at `strengths[i]`.

    The first axis of each array indexes the strengths.

    Attributes
    ----------
    strengths : ndarray
        The penalty strengths.
    coef, intercept, objective, converged : ndarray
        Those of each strength's model.
    cv_loss, cv_error : ndarray or None
        With `cv`, the mean held-out loss and its standard error; NaN where no fold was fitted.
    best, best_index : Model, int
        With `cv`, the model with the lowest held-out loss, and its index.
    simplest, simplest_index : Model, int
        With `cv`, the most penalised model within one standard error of the best, and its index.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> X = np.random.default_rng(0).standard_normal((50, 3))
    >>> path = fastgd.fit_path(X, 2 * X[:, 0], strengths=[10.0, 0.1], cv=3)
    >>> path.best_index, path.best.converged
    (1, True)
    """

    strengths: Array
    coef: Array
    intercept: Array
    objective: Array
    cv_loss: Array | None
    cv_error: Array | None
    _terminations: list[Termination]
    _penalty_grid: PenaltyGrid
    _template: Model = field(repr=False)

    def __len__(self) -> int:
        return self.strengths.size

    def __getitem__(self, index: int) -> Model:
        k = range(len(self))[checks.check_integer("index", index, -(2**62))]
        penalties = self._penalty_grid.get_penalties(self.strengths[k])
        coef, intercept = squeeze_single_output(
            np.atleast_2d(self.coef[k]).copy(), np.array(self.intercept[k], ndmin=1)
        )
        return replace(
            self._template,
            coef=coef,
            intercept=intercept,
            l1=penalties.l1,
            l2=penalties.l2,
            objective=float(self.objective[k]),
            history=History(np.zeros(1, int), self.objective[k : k + 1].copy()),
            **self._terminations[k]._asdict(),
        )

    @property
    def converged(self) -> Array:
        return np.array([termination.status == "converged" for termination in self._terminations])

    @property
    def best_index(self) -> int:
        if self.cv_loss is None:
            raise ValueError("only cross-validation can choose a strength; pass cv=5 to fit_path")
        return int(np.argmin(np.nan_to_num(self.cv_loss, nan=np.inf)))

    @property
    def simplest_index(self) -> int:
        best = self.best_index
        assert self.cv_loss is not None and self.cv_error is not None  # noqa: PT018
        is_within_error = self.cv_loss <= self.cv_loss[best] + self.cv_error[best]
        return int(np.argmax(np.where(is_within_error, self.strengths, -1.0)))

    @property
    def best(self) -> Model:
        """The one with the least held-out loss."""
        return self[self.best_index]

    @property
    def simplest(self) -> Model:
        """The strongest penalty within one standard error of the best."""
        return self[self.simplest_index]

    def __repr__(self) -> str:
        span = f"from {self.strengths[0]:.4g} to {self.strengths[-1]:.4g}"
        lines = [f"PenaltyPath: {len(self)} strengths {span}; {self.converged.sum()} converged"]
        if self.cv_loss is not None:
            lines += [
                f"  {name}: strength {self.strengths[k]:.4g}, held-out loss {self.cv_loss[k]:.6g}, "
                f"{np.count_nonzero(self.coef[k]):,} weights that are not zero"
                for name, k in (("best", self.best_index), ("simplest", self.simplest_index))
            ]
        return "\n".join(lines)
