"""Estimates with their errors, as a table for a terminal or a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from fastgd.runtime.memory import Array

_HEADINGS = "", "estimate", "std. error", "p", "2.5%", "97.5%", ""


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return aligned lines, with the first column left-justified and unprintable cells escaped."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(
            ["", name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]
        ).rstrip()
        for name, *cells in rows
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A table of estimates and standard errors: the result of `summary()`.

    Attributes
    ----------
    title : str
        The model and the kind of errors.
    names, estimate : ndarray
        The name and estimate of each term.
    stderr : ndarray
        The standard errors: 0 for a fixed term, and not finite for an undetermined one.
    p_value : ndarray
        Two-sided, against zero.
    low, high : ndarray
        The limits of the 95% intervals.
    notes : list of str
        For each term, why it has no p-value, or "".
    degrees_of_freedom : float or None
        Of Student's t; None for the normal distribution.
    log_likelihood, aic, deviance, dispersion : float or None
        The fit statistics that apply to the model.
    pearson_dispersion : float or None
        The estimated dispersion, where the model assumes that `dispersion` is 1.
    weight_kind : str or None
        How the errors interpreted `sample_weight`, if there was one.
    remarks : tuple of str
        Printed below the table.

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.fit([[0], [1], [2], [3]], [1, 3, 4, 8], errors="model")
    >>> model.summary().stderr.round(3)
    array([0.794, 0.424])
    """

    title: str
    names: Array
    estimate: Array
    stderr: Array
    p_value: Array
    low: Array
    high: Array
    notes: list[str]
    degrees_of_freedom: float | None = None
    log_likelihood: float | None = None
    aic: float | None = None
    deviance: float | None = None
    dispersion: float | None = None
    pearson_dispersion: float | None = None
    weight_kind: str | None = None
    remarks: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the table's columns, as `pandas.DataFrame` and `polars.DataFrame` accept them.

        Returns
        -------
        dict
            The columns "names", "estimate", "stderr", "p_value", "low", "high" and "notes".

        Examples
        --------
        >>> import fastgd
        >>> model = fastgd.fit([[0], [1], [2], [3]], [1, 3, 4, 8], errors="model")
        >>> model.summary().to_dict()["names"]
        ['intercept', 'x[0]']
        """
        numeric_fields = "estimate", "stderr", "p_value", "low", "high"
        columns = {name: getattr(self, name) for name in numeric_fields}
        return {"names": self.names.tolist(), **columns, "notes": self.notes}

    def _format_rows(self) -> list[list[str]]:
        columns = (
            self.names,
            self.estimate,
            self.stderr,
            self.p_value,
            self.low,
            self.high,
            self.notes,
        )
        return [
            [name, f"{value:.6g}", *["-"] * 4, note]
            if note
            else [name, f"{value:.6g}", f"{error:.4g}", f"{p:.3g}", f"{low:.6g}", f"{high:.6g}", ""]
            for name, value, error, p, low, high, note in zip(*columns, strict=True)
        ]

    def _format_caption(self) -> str:
        fit_statistics = {
            "log-likelihood": self.log_likelihood,
            "AIC": self.aic,
            "deviance": self.deviance,
            "dispersion": self.dispersion,
            "Pearson's dispersion": self.pearson_dispersion,
            "degrees of freedom": self.degrees_of_freedom,
        }
        statistics_text = ", ".join(
            f"{name} {x:.8g}" for name, x in fit_statistics.items() if x is not None
        )
        return f"{self.title}{statistics_text and '; '}{statistics_text}"

    @classmethod
    def from_estimates(
        cls,
        title: str,
        names: Any,
        estimate: Array,
        variance: Array,
        note_masks: dict[str, Any],
        **fit_statistics: Any,
    ) -> Summary:
        """Compute the p-values and intervals.

        `note_masks` maps each note to a mask of its terms.
        """
        degrees_of_freedom = fit_statistics.get("degrees_of_freedom")
        degrees_of_freedom = np.inf if degrees_of_freedom is None else degrees_of_freedom
        with np.errstate(all="ignore"):
            stderr = np.sqrt(variance)
            p_value = 2 * special.stdtr(degrees_of_freedom, -np.abs(estimate / stderr))
            half_width = special.stdtrit(degrees_of_freedom, 0.975) * stderr
        note_masks = note_masks | {"not determined": ~np.isfinite(stderr)}
        notes = np.select([*note_masks.values()], [*note_masks], "")
        p_value[notes != ""] = np.nan
        interval = estimate - half_width, estimate + half_width
        return cls(
            title,
            np.array(names, object),
            estimate,
            stderr,
            p_value,
            *interval,
            notes.tolist(),
            **fit_statistics,
        )

    def __repr__(self) -> str:
        return "\n".join(
            [
                self._format_caption(),
                *format_table([_HEADINGS, *self._format_rows()]),
                *self.remarks,
            ]
        )

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: Sequence[str]) -> str:
            return (
                "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
            )

        body = format_row("th", _HEADINGS) + "".join(
            format_row("td", cells) for cells in self._format_rows()
        )
        for remark in self.remarks:
            body += f'<tr><td colspan="{len(_HEADINGS)}">{html.escape(remark)}</td></tr>'
        # The classes keep MathJax from reading a name with dollar signs as a formula.
        opening_tag = '<table class="tex2jax_ignore mathjax_ignore">'
        return (
            f"{opening_tag}<caption>{html.escape(self._format_caption())}</caption>{body}</table>"
        )


class CovarianceEstimates(NamedTuple):
    """The covariances and metadata from which a function's or a curve's runs are summarised."""

    names: list[str]
    covariances: Any  # An array with one matrix per run, or a dict by run index.
    bounds: Array  # Rows of lower and upper bounds.
    degrees_of_freedom: int | None = None
    is_likelihood: bool = False
    run_degrees_of_freedom: Array | None = None  # If it differs between runs.
    equality_count: int = 0  # Independent equality constraints, each of which saves a parameter.

    def select_run(self, run: int) -> CovarianceEstimates:
        """Return the inference with the degrees of freedom of one run."""
        if self.run_degrees_of_freedom is None:
            return self
        degrees_of_freedom = int(self.run_degrees_of_freedom[run])
        return self._replace(degrees_of_freedom=degrees_of_freedom, run_degrees_of_freedom=None)

    def get_covariance(self, run: int) -> Array | None:
        return self.covariances.get(run) if self.is_likelihood else self.covariances[run]

    def build_summary(
        self, title: str, estimate: Array, covariance: Array, log_likelihood: float
    ) -> Summary:
        fixed, fit_statistics = self.bounds[0] == self.bounds[1], dict[str, Any]()
        note_masks = {"fixed": fixed, "on a bound": (estimate == self.bounds).any(axis=0)}
        if self.is_likelihood:
            note_masks["set by constraints"] = covariance.diagonal() == 0
            aic = float(2 * (np.count_nonzero(~fixed) - self.equality_count) - 2 * log_likelihood)
            fit_statistics = {"log_likelihood": log_likelihood, "aic": aic}
        fit_statistics["degrees_of_freedom"] = self.degrees_of_freedom
        return Summary.from_estimates(
            title, self.names, estimate, covariance.diagonal(), note_masks, **fit_statistics
        )
