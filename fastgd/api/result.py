"""What `minimize`, `maximize` and the curve fits return."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, overload

import numpy as np

from fastgd.api.docstrings import fill_docstring
from fastgd.api.summary import CovarianceEstimates, Summary, format_table
from fastgd.data.structure import ParameterTree
from fastgd.kernels.loops.user_objectives import CURRENT_X
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.optimize.report import History, Report
from fastgd.optimize.run_log import get_recorded_steps
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.storage.storable import Storable

_MAX_SHOWN_VARIABLES = 20


@dataclass(frozen=True, eq=False, kw_only=True)
@fill_docstring
class Result(Report, Storable):
    """The result of `minimize`, `maximize` or `curve_fit`: the best of the runs.

    Attributes
    ----------
    x : ndarray or nested containers
        The solution, with the structure of `x0` or `p0`.
    steps : int
        The step count.
    compiled : bool
        False if `f` or a constraint could not be traced, and ran in Python.
    covariance : ndarray or None
        The covariance of the flattened `x`, for a curve or with `errors="model"`.
    runs : sequence of Result
        One result per start, in order.
    {report}

    Examples
    --------
    >>> import fastgd
    >>> result = fastgd.minimize(lambda v: (v[0] ** 2 - 1) ** 2, starts=[[-1.2], [0.9]])
    >>> [run.x.round(3).tolist() for run in result.runs if run.converged]
    [[-1.0], [1.0]]
    """

    x: Any
    steps: int
    compiled: bool
    covariance: Array | None = field(default=None, repr=False)
    runs: Sequence[Result] = field(default=(), repr=False)
    _flat_x: Array = field(repr=False)  # x, flattened.
    _structure: ParameterTree | None = field(default=None, repr=False)
    _inference: CovarianceEstimates | None = field(default=None, repr=False)
    _sign: float = field(default=1.0, repr=False)  # -1 for a maximum.
    _method_label: str = field(default="", repr=False)  # A descent's rule and rate.

    def summary(self) -> Summary:
        """Tabulate the estimates with their standard errors. This needs a `covariance`.

        Returns
        -------
        Summary
            The estimates, standard errors, p-values and 95% intervals.

        Examples
        --------
        >>> import fastgd
        >>> result = fastgd.minimize(lambda x: (x - 3) ** 2 / 8, 0.0, errors="model")
        >>> result.summary().stderr.round(3)
        array([2.])
        """
        if self._inference is None or self.covariance is None:
            raise ValueError(
                "summary needs a covariance: pass errors='model', with f as a likelihood"
            )
        title = f"{self.status} by {self.method}, at objective {self.objective:.8g}"
        return self._inference.build_summary(
            title, self._flat_x, self.covariance, -self._sign * self.objective
        )

    def _get_variable_names(self) -> list[str]:
        """Return the variables' names; at least the first `_MAX_SHOWN_VARIABLES`."""
        if self._inference:
            return self._inference.names
        return (
            self._structure.get_entry_names()
            if self._structure
            else [f"x[{j}]" for j in range(_MAX_SHOWN_VARIABLES)]
        )

    def __str__(self) -> str:
        shown = self._flat_x[:_MAX_SHOWN_VARIABLES]
        rows = [
            [name, f"{value:.8g}"]
            for name, value in zip(self._get_variable_names(), shown, strict=False)
        ]
        if self._inference and self.covariance is not None:
            summary = self.summary()
            for row, error, note in zip(rows, summary.stderr, summary.notes, strict=False):
                row.append(note or f"± {error:.3g}")
        run_note = f", the best of {len(self.runs):,} runs" if len(self.runs) > 1 else ""
        lines = [
            f"Result: by {self.method}{run_note}; {self.status} after {self.steps:,} steps "
            f"at objective {self.objective:.8g}",
            self.message,
            *format_table(rows),
        ]
        if shown.size < self._flat_x.size:
            lines.append(f"  These are the first of {self._flat_x.size:,}; see x for all.")
        return "\n".join(lines)


@dataclass(eq=False, repr=False, kw_only=True)
class RunSequence(Sequence[Result], Storable):
    """One `Result` for each start, built on access from arrays that hold no solver workspace."""

    x: Array  # Runs x variables.
    losses: Array  # The final objectives, in the solver's units.
    step_counts: Array
    history_strides: Array  # A run's history has every stride-th step, and the final one.
    # A row of losses, and one for each tracked variable. The runs' entries are concatenated, each
    # without its final step, which is in `losses` and `x`.
    history_entries: Array
    get_termination: Callable[[int], Termination]
    method: str
    objective_scale: float  # From the solver's objective to the caller's.
    trace_error: str | None  # Why f was not compiled.
    structure: ParameterTree | None
    method_label: str
    inference: CovarianceEstimates | None
    untraced_name: str = "f"  # The function to which `trace_error` refers.

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<{len(self)} runs>"

    @overload
    def __getitem__(self, index: int) -> Result: ...

    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...

    def __getitem__(self, index: Any) -> Any:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self.build_result(run) for run in selected]
        return self.build_result(selected)

    @cached_property
    def _history_ends(self) -> Array:
        return np.cumsum(count_history_entries(self.step_counts, self.history_strides))

    def _build_history(self, run: int) -> History:
        step = get_recorded_steps(int(self.step_counts[run]), int(self.history_strides[run]))
        start = self._history_ends[run - 1] if run else 0
        entries = np.empty((len(self.history_entries), step.size))
        entries[:, :-1] = self.history_entries[:, start : start + step.size - 1]
        entries[0, -1], entries[1:, -1] = self.losses[run], self.x[run, : len(entries) - 1]
        path = entries[1:].T if len(entries) > 1 else None
        return History(step, self.objective_scale * entries[0], None, path)

    def build_result(self, run: int, runs: Sequence[Result] = ()) -> Result:
        x, scale = self.x[run].copy(), self.objective_scale
        status, message, gap, _ = self.get_termination(run)
        if self.trace_error:
            message += (
                f" {self.untraced_name} ran in Python, not compiled, because {self.trace_error}."
            )
        return Result(
            x=self.structure.unflatten(x) if self.structure else x,
            objective=scale * float(self.losses[run]),
            steps=int(self.step_counts[run]),
            status=status,
            message=message,
            method=self.method,
            history=self._build_history(run),
            gap=gap and abs(scale) * gap,
            compiled=not self.trace_error,
            covariance=self.inference.get_covariance(run) if self.inference else None,
            runs=runs,
            _flat_x=x,
            _structure=self.structure,
            _inference=self.inference.select_run(run) if self.inference else None,
            _sign=math.copysign(1.0, scale),
            _method_label=self.method_label,
        )


def count_history_entries[Count: (int, Array)](step_count: Count, stride: Count) -> Count:
    """Return how many entries a run's history has before its final step."""
    return -(-step_count // stride)


def _pack_histories(buffers: Array, step_counts: Array, strides: Array) -> Array:
    """Concatenate the used entries of `buffers`, which is runs x rows x capacity."""
    if len(buffers) == 1:  # The general case would add several percent to a small call.
        return buffers[0, :, : count_history_entries(int(step_counts[0]), int(strides[0]))].copy()
    counts = count_history_entries(step_counts, strides)
    is_used = np.arange(counts.max()) < counts[:, None]
    return np.array([row[is_used] for row in buffers[:, :, : is_used.shape[1]].swapaxes(0, 1)])


def _detach_terminations(log: MultistartLog, default: Termination) -> Callable[[int], Termination]:
    """Return a function from a run to its termination, which holds no workspace."""
    if log.run_count == 1:
        return [log.get_termination(0, default)].__getitem__
    # To format every message now would slow `curve_fit_many` by a fifth.
    statuses = copy.copy(log)
    del statuses.runs, statuses.iterates
    return lambda run: statuses.get_termination(run, default)


@dataclass(eq=False, repr=False)
class RunResults:
    """A solver's runs, with the workspace. What it returns to the caller holds none of that."""

    log: MultistartLog
    default_termination: Termination
    method: str
    objective_scale: float  # Converts the solver's objective to the reported one.
    trace_error: str | None
    structure: ParameterTree | None
    method_label: str
    untraced_name: str = "f"
    inference: CovarianceEstimates | None = None

    def build_sequence(self) -> RunSequence:
        log = self.log
        step_counts, strides = log.monitors["epoch"], log.monitors["stride"]
        return RunSequence(
            x=log.iterates[:, CURRENT_X, : log.variable_count].copy(),
            losses=log.monitors["loss"],
            step_counts=step_counts,
            history_strides=strides,
            history_entries=_pack_histories(log.runs.histories, step_counts, strides),
            get_termination=_detach_terminations(log, self.default_termination),
            method=self.method,
            objective_scale=self.objective_scale,
            trace_error=self.trace_error,
            structure=self.structure,
            method_label=self.method_label,
            inference=self.inference,
            untraced_name=self.untraced_name,
        )

    def build_best_result(self) -> Result:
        sequence = self.build_sequence()
        return sequence.build_result(self.log.best_run, sequence)


@dataclass(frozen=True, eq=False, repr=False)
class CurveFits(Storable):
    """The result of `curve_fit_many`. `fits[i]` is the `Result` of row i.

    The first axis of each array indexes the curves.

    Attributes
    ----------
    x : ndarray of shape (n_curves, n_parameters), or dict
        The parameters; NaN for a curve that diverged. If `p0` is a dict, a dict of such arrays.
    covariance : ndarray of shape (n_curves, n_parameters, n_parameters)
        Their covariances.
    objective, status, converged, steps : ndarray of shape (n_curves,)
        Those of each curve's `Result`.
    compiled : bool
        False if `f` could not be traced, and ran in Python.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> t = np.linspace(0, 4, 20)
    >>> ydata = [2 * np.exp(-t), 3 * np.exp(-t)]
    >>> fits = fastgd.curve_fit_many(lambda t, a, b: a * np.exp(-b * t), t, ydata, [1, 2])
    >>> fits
    2 curves: 2 converged
    >>> fits[1].x.round(3)
    array([3., 1.])
    """

    x: Any
    objective: Array
    status: Array
    covariance: Array
    steps: Array
    compiled: bool
    _runs: RunSequence

    @classmethod
    def from_results(
        cls, runs: RunResults, get_rejection: Callable[[int], Termination | None]
    ) -> CurveFits:
        """`get_rejection` gives the termination of a row whose input cannot be fitted."""
        log, inference = runs.log, runs.inference
        assert inference
        _, first_runs, status_indices = np.unique(
            log.statuses, return_index=True, return_inverse=True
        )
        status = np.array(
            [log.get_termination(run, runs.default_termination).status for run in first_runs]
        )[status_indices]
        failed, x = status == "diverged", log.iterates[:, CURRENT_X, : log.variable_count]
        x[failed], inference.covariances[failed] = math.nan, math.nan
        loss, steps = (log.monitors[name].copy() for name in ("loss", "epoch"))
        sequence, compiled = runs.build_sequence(), not runs.trace_error
        get_termination = sequence.get_termination

        def explain_termination(run: int) -> Termination:
            return (failed[run] and get_rejection(run)) or get_termination(run)

        sequence.get_termination = explain_termination
        parameters = runs.structure.unflatten_rows(x.copy()) if runs.structure else x.copy()
        return cls(parameters, loss, status, inference.covariances, steps, compiled, sequence)

    @property
    def converged(self) -> Array:
        return self.status == "converged"

    def __len__(self) -> int:
        return len(self.status)

    def __getitem__(self, row: int) -> Result:
        return self._runs[row]

    def __repr__(self) -> str:
        counts = zip(*np.unique(self.status, return_counts=True), strict=True)
        return f"{len(self):,} curves: " + ", ".join(
            f"{count:,} {status}" for status, count in counts
        )
