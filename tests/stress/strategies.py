"""Hypothesis strategies for edge-case input, and checks on the outcome of a call."""

import os
import re
import warnings
from dataclasses import dataclass, field

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import sparse

import fastgd
from tests.support import LOSSES

EXAMPLE_COUNT = int(os.environ.get("FASTGD_STRESS_EXAMPLES", 1500))
IS_LONG_RUN = EXAMPLE_COUNT > 10_000  # Only a long run is worth compiling every specialisation.
SEED = int(os.environ.get("FASTGD_STRESS_SEED", 0))

_ARGUMENT_NAME_PATTERN = (
    "X|y|l1|l2|bounds|sample_weight|offset|init|validation|method|loss|classes|x0|p0|f|grad|xdata|"
    "ydata|sigma|x|direction|theta|order|rate|batch_size|gradient|tol|stop|seed|threads|starts|"
    "max_epochs|max_steps|max_time|fit_intercept|standardize|callback|progress|absolute_sigma|"
    "chunks?|fastgd|learning_rate|params|data|errors|cv|strengths|penalty_factor|class_weight"
)


_converged_fractions = []  # One entry for each result since the current test began.


def _require_convergence(min_fraction, test):
    def run_test():
        _converged_fractions.clear()
        test()
        assert np.mean(_converged_fractions) >= min_fraction

    return run_test


def stress_test(example_fraction, *strategies, min_converged=None):
    """Return a decorator for a Hypothesis test with `example_fraction` of EXAMPLE_COUNT examples.

    An odd SEED partitions every pass. A test that checks only converged runs sets `min_converged`,
    the minimum fraction of runs that must converge.
    """

    def decorate(test):
        test = hypothesis.seed(SEED)(hypothesis.given(*strategies)(test))
        test = hypothesis.settings(
            max_examples=int(example_fraction * EXAMPLE_COUNT), derandomize=False
        )(test)
        test = _require_convergence(min_converged, test) if min_converged else test
        return pytest.mark.usefixtures("small_parts")(test) if SEED % 2 else test

    return decorate


def compute_fingerprint(value):
    if sparse.issparse(value):  # Cached flags may be set, but the arrays must not change.
        return [
            compute_fingerprint(item) for item in vars(value).values() if hasattr(item, "__len__")
        ]
    if isinstance(value, list | tuple):
        return [item if type(item) is float else compute_fingerprint(item) for item in value]
    if not hasattr(value, "__array__"):
        return value.__class__
    array = np.asarray(value)
    return (
        array.shape,
        array.dtype,
        repr(array.tolist()) if array.dtype == object else array.tobytes(),
    )


def call_checked(call, *arguments, allowed_error=rf"\b({_ARGUMENT_NAME_PATTERN})\b", **options):
    """Return the result of `call`, or None if it raises an error that matches `allowed_error`.

    Fails on any other error, on a modified input, and on a warning that disagrees with the status.
    """
    inputs = [*arguments, *options.values()]
    before = compute_fingerprint(inputs)
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("error")
        warnings.simplefilter("always", fastgd.ConvergenceWarning)
        try:
            result = call(*arguments, **options)
            if hasattr(result, "converged"):
                _converged_fractions.append(np.mean(result.converged))
        except Exception as error:
            is_expected_type = isinstance(error, ValueError | TypeError | fastgd.DivergenceError)
            raised_by_f = "f raised this" in str(getattr(error, "__notes__", ""))
            if not (raised_by_f or (is_expected_type and re.search(allowed_error, str(error)))):
                raise
            hypothesis.note(f"refused: {error}")
            result = None
    assert compute_fingerprint(inputs) == before, "an input was written to"
    if (
        call is not fastgd.load
        and hasattr(result, "status")
        and options.get("tol", "auto") is not None
    ):
        assert bool(recorded_warnings) != np.isin(result.status, ("converged", "stopped")).all()
    return result


def _make_read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


def _make_misaligned(array):
    buffer = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    buffer[...] = array
    return buffer


def _make_int64_csr(X):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


VECTOR_FORMATS = {
    "plain": np.copy,
    "read-only": _make_read_only,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "misaligned": _make_misaligned,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "long double": lambda array: array.astype(np.longdouble),
    "objects": lambda array: array.astype(object),
    "list": np.ndarray.tolist,
}
MATRIX_FORMATS = VECTOR_FORMATS | {
    "Fortran": np.asfortranarray,
    "CSR": sparse.csr_array,
    "CSC": sparse.csc_matrix,
    "COO": sparse.coo_array,
    "wide indices": _make_int64_csr,
}
COLUMN_GENERATORS = {
    "normal": lambda rng, first_column: rng.normal(size=first_column.size),
    "heavy": lambda rng, first_column: rng.standard_t(1.5, first_column.size),
    "binary": lambda rng, first_column: rng.integers(2, size=first_column.size) * 1.0,
    "rare": lambda rng, first_column: (
        (np.arange(first_column.size) == rng.integers(first_column.size)) * 1.0
    ),
    "shifted": lambda rng, first_column: 1e4 + rng.normal(size=first_column.size),
    "duplicate": lambda rng, first_column: first_column,
    "constant": lambda rng, first_column: np.full(first_column.size, 0.1),
    "empty": lambda rng, first_column: np.zeros(first_column.size),
}

rngs = st.integers(0, 2**16).map(np.random.default_rng)
magnitudes = st.sampled_from([0, 0, 0, 0, -150, -100, -20, -6, 6, 20, 100, 150]).map(
    lambda exponent: 10.0**exponent
)


def sample_from(options):
    return st.sampled_from(list(options))


@dataclass
class StressCase:
    """A well-scaled problem Z, and its badly scaled equivalent X = Z * scales."""

    Z: np.ndarray
    scales: np.ndarray
    y: np.ndarray
    loss: str
    options: dict = field(default_factory=dict)

    @property
    def X(self):
        return self.Z * self.scales


def _draw_targets(draw, rng, z, loss):
    z = z.clip(-4, 4) + draw(sample_from([0.0, 1.0, 1.0])) * rng.normal(size=z.size)
    if class_count := LOSSES[loss][2]:
        ranks = np.argsort(np.argsort(z)) * draw(sample_from([class_count] * 9 + [1])) // z.size
        return 2.0 * ranks - 1 if class_count == 2 else ranks * 1.0
    y = {"poisson": np.floor(np.exp(z)), "tweedie": np.floor(np.exp(z)), "gamma": np.exp(z)}.get(
        loss, z
    )
    y = draw(sample_from([y] * 8 + [np.zeros_like(y), np.full_like(y, 3.0)]))
    return y * draw(magnitudes)


@st.composite
def cases(draw, losses=LOSSES):
    rng, loss = draw(rngs), draw(sample_from(losses))
    row_count = draw(sample_from([30, 9, 70, 1, 2, 3, 8, 17]))
    first_column = rng.normal(size=row_count)
    kinds = draw(st.lists(sample_from(COLUMN_GENERATORS), max_size=draw(sample_from([3, 3, 9]))))
    Z = np.column_stack(
        [first_column, *(COLUMN_GENERATORS[kind](rng, first_column) for kind in kinds)]
    )
    column_count = Z.shape[1]
    scales = np.array([draw(magnitudes) for _ in range(min(column_count, 3))])[
        np.arange(column_count) % min(column_count, 3)
    ]
    z = (Z - Z.mean(axis=0)) @ rng.normal(size=column_count) / column_count**0.5
    case = StressCase(Z, scales, _draw_targets(draw, rng, z, loss), loss)
    choices = {
        "l2": [1e-2 * scales**2, 1e-6 * scales**2, 1e-3, draw(magnitudes)],
        "l1": [3e-2 * scales, 1e-2, draw(magnitudes)],
        "bounds": [
            (0, np.inf),
            (-0.3 / scales, 0.5 / scales),
            (0.1 / scales, np.inf),
            (9 / scales, np.inf),
        ],
        "sample_weight": [
            rng.integers(3, size=row_count) * draw(magnitudes),
            np.exp(3 * rng.normal(size=row_count)),
        ],
        "fit_intercept": [False],
    }
    if LOSSES[loss][2] < 3:
        choices["offset"] = [rng.normal(size=row_count)]
    shape = (3, column_count) if LOSSES[loss][2] == 3 else (column_count,)
    choices["init"] = [distance * rng.normal(size=shape) / scales for distance in (1, 30)]
    for name in draw(st.lists(sample_from(choices), max_size=3, unique=True)):
        case.options[name] = draw(sample_from(choices[name]))
    if "init" in case.options and "fit_intercept" not in case.options:
        case.options["init"] = np.insert(case.options["init"], 0, 0.0, axis=-1)
    return case
