"""`fit`, `fit_path`, `predict` and `partial_fit` on badly scaled and degenerate problems."""

from dataclasses import replace

import numpy as np
from hypothesis import note
from hypothesis import strategies as st

import fastgd
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.fixtures import oracles
from tests.stress.strategies import (
    IS_LONG_RUN,
    MATRIX_FORMATS,
    VECTOR_FORMATS,
    call_checked,
    cases,
    sample_from,
    stress_test,
)
from tests.support import KINKED_LOSSES, LOSSES, RULES, build_reference_objective, get_theta

CORE_LOSSES = (
    ["squared", "logistic", "softmax", "poisson", "quantile"] if IS_LONG_RUN else ["squared"]
)
EXTENDED_LOSSES = (
    LOSSES if IS_LONG_RUN else ["squared", "logistic", "softmax", "poisson", "quantile"]
)
FORMAT_NAMES = [
    matrix_format
    for matrix_format in MATRIX_FORMATS
    if IS_LONG_RUN or matrix_format != "wide indices"
]
# The only errors that these problems may raise.
ALLOWED_ERRORS = (
    "y has one class|y must be positive|sample_weight is zero|no rows that have any weight|"
    "sample_weight's largest|the (objective|loss) (over|under)flows|beyond 1e150|method='dual' "
    "needs|"
    "diverged|init must be a Model"  # The last occurs when a class is absent.
)


def build_well_scaled_objective(case):
    """Return the reference objective on case.Z, whose weights are those for X times case.scales."""
    options, scales = dict(case.options), case.scales
    with np.errstate(over="ignore"):
        options["l2"] = np.minimum(options.get("l2", 0) / scales / scales, 1e300)
        options["l1"] = options.get("l1", 0) / scales
    options["bounds"] = [bound * scales for bound in options.get("bounds", (-np.inf, np.inf))]
    rows = options.get("sample_weight", np.ones(len(case.y))) > 0  # Zero-weight rows may overflow.
    options |= {
        name: options[name][rows] for name in ("sample_weight", "offset") if name in options
    }
    if "sample_weight" in options:
        options["sample_weight"] = options["sample_weight"] / options["sample_weight"].max()
    return build_reference_objective(case.Z[rows], case.y[rows], case.loss, **options)[0]


def assert_valid_model(case, model, tol, floor_fraction=1e-5):
    """Assert that model.objective matches the weights and, if converged, SciPy's optimum.

    A perfect fit has objective 0, so `tol` is also relative to `floor_fraction` of the initial
    value.
    """
    note(f"{case}\n{model}")
    assert np.isfinite(get_theta(model)).all()
    assert np.isfinite(model.objective)
    assert model.status != "timeout"
    if model.classes is not None and model.classes.size != LOSSES[case.loss][2]:
        return  # A class is absent, so the reference's labels do not apply.
    intercept, objective = (
        case.options.get("fit_intercept", True),
        build_well_scaled_objective(case),
    )
    theta = get_theta(model, intercept) * np.r_[[1.0] * intercept, case.scales]
    with np.errstate(all="ignore"):
        value = objective.value(theta)
        # The error in the scores, and so in the objective, from rounding the weights to float64.
        magnitudes = np.abs(objective.A) + intercept * np.abs(objective.A).mean(axis=0)
        offset, score_error = objective.offset, 4e-15 * (magnitudes @ np.abs(theta).T)
        losses = [
            objective.loss(objective.A @ theta.T + offset + shift, objective.y)[0]
            for shift in (
                0.0,
                score_error,
                -score_error,
                score_error * (np.arange(score_error.shape[-1]) % 2 - 0.5),
            )
        ]
        rounding_error = np.average(
            np.ptp(losses, axis=0) + 1e-14 * np.abs(losses[0]),
            weights=objective.weights / objective.weights.max(),
        )
        initial_value = np.nan_to_num(objective.value(np.zeros_like(theta)), posinf=0)
    if not np.abs(theta).max() < 1e153:
        return  # The reference squares the weights, and overflows.
    with np.errstate(all="ignore"):
        l2 = case.options.get("l2", 0)
        # The reference then omits part of the penalty.
        capped = l2 / case.scales / case.scales > 1e300
        missing_penalty = np.sum(
            np.where(capped, 0.5 * (l2 - 1e300 * case.scales**2) * model.coef**2, 0.0)
        )
    error = abs(model.objective - value - missing_penalty)
    assert error <= 1e-9 * abs(value) + rounding_error + 1e-100 * initial_value + 1e-300
    if model.converged:
        with np.errstate(all="ignore"):
            best_objective = np.fmin(oracles.solve_with_lbfgsb(objective, theta), value)
        tol = max(tol, 2e-4) if case.loss in KINKED_LOSSES else tol
        assert (
            value - best_objective
            <= tol * (abs(best_objective) + floor_fraction * abs(initial_value))
            + 10 * rounding_error
            + 1e-300
        )


def fit_case(case, matrix_format, vector_format, **options):
    options |= {
        name: VECTOR_FORMATS[vector_format](value) if isinstance(value, np.ndarray) else value
        for name, value in case.options.items()
    }
    X, y = MATRIX_FORMATS[matrix_format](case.X), VECTOR_FORMATS[vector_format](case.y)
    model = call_checked(
        fastgd.fit, X, y, loss=LOSSES[case.loss][0], allowed_error=ALLOWED_ERRORS, **options
    )
    scores = model and call_checked(model.decision_function, X, options.get("offset"))
    assert scores is None or np.isfinite(scores).all()
    return model


@stress_test(
    0.3,
    cases(EXTENDED_LOSSES),
    sample_from(VECTOR_FORMATS),
    sample_from(VECTOR_FORMATS),
    min_converged=0.7,
)
def test_the_default_fit(case, matrix_format, vector_format):
    if model := fit_case(case, matrix_format, vector_format):
        assert_valid_model(case, model, 2e-8)


@stress_test(
    0.1,
    cases(CORE_LOSSES),
    sample_from(FORMAT_NAMES),
    sample_from(["auto", "auto", "lbfgs", "dual"]),
    min_converged=0.7,
)
def test_any_storage_and_solver(case, matrix_format, method):
    if model := fit_case(case, matrix_format, "plain", method=method, max_epochs=500):
        assert_valid_model(case, model, 2e-8)


@stress_test(
    0.1,
    cases(CORE_LOSSES),
    sample_from(["plain", "CSR"]),
    sample_from(
        [fastgd.Batch, fastgd.MiniBatch, fastgd.SGD] if IS_LONG_RUN else [fastgd.Batch, fastgd.SGD]
    ),
    sample_from(["auto", "auto", 0.1]),
    sample_from(RULES if IS_LONG_RUN else ["plain"]),
    st.booleans(),
    min_converged=0.3,
)
def test_the_descents(case, matrix_format, method_class, rate, rule, standardize):
    is_dense_squared = case.loss == "squared" and matrix_format == "plain"
    method = method_class(learning_rate=rate, rule=rule if is_dense_squared else "plain")
    options = {
        "method": method,
        "standardize": standardize or not is_dense_squared,
        "max_epochs": 200,
    }
    if model := fit_case(case, matrix_format, "plain", **options):
        assert_valid_model(case, model, 4e-3, 1e-3 if case.loss in KINKED_LOSSES else 1e-5)


@stress_test(0.02, cases(CORE_LOSSES), st.integers(1, 5), min_converged=0.7)
def test_chunks(case, chunk_count):
    options = dict(case.options)
    row_options = [options.pop(name, None) for name in ("sample_weight", "offset")]
    chunks = [
        tuple(array if array is None else array[rows] for array in (case.X, case.y, *row_options))
        for rows in np.array_split(np.arange(len(case.y)), chunk_count)
    ]
    if model := call_checked(
        fastgd.fit,
        chunks,
        loss=LOSSES[case.loss][0],
        allowed_error=ALLOWED_ERRORS,
        max_epochs=100,
        **options,
    ):
        assert_valid_model(case, model, 2e-8)


@stress_test(
    0.06, cases(CORE_LOSSES), sample_from(["plain", "byte-swapped", "CSR"]), st.integers(1, 9)
)
def test_partial_fit(case, matrix_format, chunk_size):
    options, class_count = dict(case.options), LOSSES[case.loss][2]
    options.pop("init", None)
    row_options = {
        name: options.pop(name) for name in ("sample_weight", "offset") if name in options
    }
    estimator = (GDClassifier if class_count else GDRegressor)(LOSSES[case.loss][0], **options)
    labels = (
        {"classes": [-1.0, 1.0] if class_count == 2 else [0.0, 1.0, 2.0]} if class_count else {}
    )
    for start in range(0, min(len(case.y), 4 * chunk_size), chunk_size):
        rows, before = slice(start, start + chunk_size), getattr(estimator, "coef_", np.nan)
        X, chunk_options = (
            MATRIX_FORMATS[matrix_format](case.X[rows]),
            {k: v[rows] for k, v in row_options.items()},
        )
        if (
            call_checked(
                estimator.partial_fit,
                X,
                case.y[rows],
                allowed_error=ALLOWED_ERRORS,
                **labels,
                **chunk_options,
            )
            is None
        ):
            np.testing.assert_array_equal(getattr(estimator, "coef_", np.nan), before)
        elif hasattr(estimator, "coef_"):
            assert np.isfinite(get_theta(estimator.model_)).all(), case


@stress_test(
    0.05,
    cases(CORE_LOSSES),
    sample_from(["plain", "CSR"]),
    sample_from([0.0, 0.5, 1.0]),
    sample_from([None, 2]),
)
def test_each_point_of_a_path(case, matrix_format, l1_ratio, cv):
    options = {k: v for k, v in case.options.items() if k not in ("l1", "l2", "init")}
    path = call_checked(
        fastgd.fit_path,
        MATRIX_FORMATS[matrix_format](case.X),
        case.y,
        loss=LOSSES[case.loss][0],
        l1_ratio=l1_ratio,
        strengths=4,
        cv=cv,
        allowed_error=f"{ALLOWED_ERRORS}|cv=2 needs|penalty overflows",
        **options,
    )
    if path:
        assert np.isfinite(path.strengths).all()
        assert cv is None or not np.isnan(path.cv_loss[path.best_index])
        for model in path[0], path[1], path[-1]:
            assert_valid_model(
                replace(case, options=options | {"l1": model.l1, "l2": model.l2}), model, 2e-8
            )


@stress_test(
    0.05, cases(CORE_LOSSES), sample_from(["plain", "CSR"]), sample_from(["model", "robust"])
)
def test_p_values_are_scale_invariant(case, matrix_format, errors):
    options = {k: v for k, v in case.options.items() if k not in ("l1", "l2", "bounds", "init")}
    options |= {"loss": LOSSES[case.loss][0], "errors": errors}
    options["allowed_error"] = f"{ALLOWED_ERRORS}|errors"
    badly_scaled, well_scaled = (
        call_checked(fastgd.fit, MATRIX_FORMATS[matrix_format](X), case.y, **options)
        for X in (case.X, case.Z)
    )
    if badly_scaled and well_scaled:
        summary, expected = badly_scaled.summary(), well_scaled.summary()
        note(f"{case}\n{summary}\n{expected}")
        assert not (summary.stderr < 0).any()
        # In a perfect fit, the residuals are only rounding error.
        if case.loss not in KINKED_LOSSES and np.nanmax(expected.p_value, initial=0) > 1e-6:
            finite = np.isfinite(summary.stderr)  # A variance may overflow.
            np.testing.assert_allclose(summary.p_value[finite], expected.p_value[finite], atol=0.01)


@stress_test(0.03, cases(["squared"]), sample_from(["plain", "Fortran", "CSR"]))
def test_many_targets(case, matrix_format):
    case.options.pop("init", None)
    intercept = case.options.get("fit_intercept", True)
    Y, X = np.c_[case.y, case.y[::-1] * 1e-6], MATRIX_FORMATS[matrix_format](case.X)
    if (
        joint_model := call_checked(fastgd.fit, X, Y, allowed_error=ALLOWED_ERRORS, **case.options)
    ) and joint_model.converged:
        for k, y in enumerate(Y.T):
            start = {
                "init": np.r_[joint_model.intercept[k], joint_model.coef[k]][
                    -intercept - X.shape[1] :
                ]
            }
            evaluation_options = {
                "method": "batch",
                "max_epochs": 0,
                "tol": None,
                "allowed_error": ALLOWED_ERRORS,
            }
            if single_model := call_checked(
                fastgd.fit, X, y, **case.options, **start, **evaluation_options
            ):
                assert_valid_model(
                    replace(case, y=y), replace(single_model, status="converged"), 2e-8
                )
