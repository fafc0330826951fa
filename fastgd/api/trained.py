"""The result type of `train`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastgd.api.docstrings import fill_docstring
from fastgd.api.result import Result
from fastgd.api.summary import format_table
from fastgd.data.structure import ParameterTree
from fastgd.training.trainer import TrainerCheckpoint


@dataclass(frozen=True, eq=False, kw_only=True)
@fill_docstring
class Trained(Result):
    """The result of `train`. Pass it to `train` as `params` to resume.

    Attributes
    ----------
    x : float, ndarray or nested containers
        The parameters, with the structure of `params`.
    state : nested containers or None
        The state that goes with `x`, if `train` had one.
    epochs, steps : int
        The epoch count, including that of any resumed run.
    compiled, covariance, runs
        Always True, None and empty; see `Result`.
    {report}

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> x = np.linspace(-1, 1, 64)
    >>> def loss(w, x, y):
    ...     return np.mean((w * x - y) ** 2)
    >>> trained = fastgd.train(loss, 0.0, (x, 3 * x), max_epochs=2, tol=None)
    >>> fastgd.train(loss, trained, (x, 3 * x), max_epochs=3, tol=None).epochs
    5
    """

    state: Any = None
    _checkpoint: TrainerCheckpoint = field(repr=False)

    @property
    def epochs(self) -> int:
        return self.steps

    def __str__(self) -> str:
        structure = ParameterTree("x", self.x)
        rows = [
            [
                leaf.name,
                f"{array.dtype} {array.shape}"
                if array.size > 6
                else np.array2string(array, precision=6),
            ]
            for leaf, array in zip(structure.leaves, structure.extract_leaves(self.x), strict=True)
        ]
        title = (
            f"Result: by {self.method}, {self._method_label}; {self.status} after "
            f"{self.steps:,} epochs"
        )
        return "\n".join(
            [f"{title} at objective {self.objective:.8g}", self.message, *format_table(rows)]
        )
