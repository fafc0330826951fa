"""Separation: the status is "unbounded" if and only if there is no finite optimum."""

import warnings

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import csr_array, hstack, random_array

import fastgd

pytestmark = pytest.mark.slow


def make_collinear_clusters(seed):
    rng, y = np.random.default_rng(seed), np.arange(30) % 3
    X = 4 * np.eye(3)[y, :2] + rng.normal(0, 0.3, (30, 2))
    return np.c_[X, X[:, 0] + rng.normal(0, 1e-7, 30)], y


@pytest.mark.parametrize("weight", [1e-6, 1e-9, 1e-12, 1e-15, 1e-30])
def test_tiny_sample_weights_keep_softmax_optimum_finite(weight):
    for seed in range(20):
        X, y = make_collinear_clusters(seed)
        X, y = np.tile(X[:, :2], (3, 1)), np.r_[y, y + 1, y + 2] % 3
        model = fit_without_warnings(
            X, y, loss="logistic", sample_weight=np.repeat([1, weight, weight], 30)
        )
        assert model.converged or (model.status == "budget" and weight < 1e-15)


@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_separation_is_detected_with_nearly_collinear_columns(bounds):
    for seed in range(20):
        with pytest.warns(fastgd.ConvergenceWarning, match="separable"):
            fastgd.fit(*make_collinear_clusters(seed), loss="logistic", bounds=bounds)


def make_one_separable_class(seed, row_count=200):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return X, np.where(X[:, 0] > 0.8, 2, rng.integers(0, 2, row_count))


@pytest.mark.parametrize(
    "variant", ["plain", "many rows", "near copy", "two pairs", "L1 on others"]
)
def test_one_separable_class_is_detected(variant):
    for seed in range(8):
        X, y = make_one_separable_class(seed, 2000 if variant == "many rows" else 200)
        if variant == "near copy":
            X = np.c_[X, X[:, 0] + 1e-6 * np.sin(np.arange(len(y)))]
        if variant == "two pairs":
            y = 2 * (y == 2) + np.arange(len(y)) % 2
        l1 = [0, 0.01, 0.01] if variant == "L1 on others" else 0.0
        with pytest.warns(fastgd.ConvergenceWarning, match="separable"):
            assert fastgd.fit(X, y, loss="logistic", l1=l1).epochs < 100


@pytest.mark.parametrize("constant", [0.0, 3.0])
def test_unpenalized_constant_column_is_not_separation(constant):
    X, y = make_one_separable_class(1)
    model = fastgd.fit(np.c_[X, np.full(200, constant)], y, loss="logistic", l2=[1e-13] * 3 + [0])
    assert model.converged
    assert model.objective == pytest.approx(fastgd.fit(X, y, loss="logistic", l2=1e-13).objective)


@pytest.mark.parametrize("variant", ["dense", "sparse", "chunks", "repeated"])
@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("perturbation", [1e-4, 1e-7, 1e-10])
def test_nearly_collinear_columns_reach_the_optimum(perturbation, variant, separable):
    for seed in range(4):
        well_conditioned, y = make_one_separable_class(seed)
        if not separable:
            y[::9] = 2 - y[::9]
        X = np.c_[
            well_conditioned[:, 1] + perturbation * well_conditioned[:, 0], well_conditioned[:, 1:]
        ]
        well_conditioned[:, 0] = X[:, 0] - X[:, 1]
        inputs = {
            "dense": (X, y),
            "sparse": (csr_array(X), y),
            "chunks": ([(X[:70], y[:70]), (X[70:], y[70:])],),
            "repeated": (np.c_[X, X[:, 0] + X[:, 2]], y),
        }[variant]
        model, baseline = (
            fit_without_warnings(*inputs, loss="logistic"),
            fit_without_warnings(well_conditioned, y, loss="logistic"),
        )
        assert baseline.status == ("unbounded" if separable else "converged")
        assert model.status == baseline.status
        assert model.objective == pytest.approx(baseline.objective, rel=1e-7 if separable else 1e-8)


@pytest.mark.parametrize("bounds", [(0, None), (None, -2), ([1, -np.inf, 0], [np.inf, 3, np.inf])])
def test_softmax_with_one_sided_bounds_is_unbounded(bounds):
    lower, upper = (
        default if bound is None else bound
        for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    for seed in range(16):
        model = fit_without_warnings(
            *make_one_separable_class(seed), loss="logistic", bounds=bounds
        )
        assert model.status == "unbounded"
        assert (model.coef >= lower).all()
        assert (model.coef <= upper).all()


def test_separated_fit_reaches_infimum_with_collinear_columns():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(300, 2)), np.arange(300) < 30]
        y = (X[:, 1] + rng.logistic(size=300) > 0) | (X[:, 2] > 0)
        infimum = fastgd.fit(X[30:, :2], y[30:], loss="logistic").objective * 0.9
        X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
        model = fit_without_warnings(X, y, loss="logistic")
        assert model.status == "unbounded"
        assert model.objective == pytest.approx(infimum, rel=1e-7)


@pytest.mark.parametrize("outlier", [1e6, 1e8, 1e9, 1e10])
def test_opposing_extreme_outlier_is_not_separation(outlier):
    X, y = [-1, -1, -1, 1, 1, 1, outlier], [1, 1, 0, 1, 0, 0, 1]
    model = fastgd.fit(X, y, loss="logistic")
    assert model.converged
    assert model.objective == pytest.approx(6 / 7 * np.log(2), abs=100 / outlier)


@pytest.mark.parametrize("seed", [391, 531, 696, 920, 1038])
def test_tiny_l1_keeps_softmax_coefficients_bounded(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100, 4))
    y = (X @ rng.normal(size=(4, 3)) / 2 + rng.gumbel(size=(100, 3))).argmax(axis=1)
    bounds = [-np.inf] * 3 + [0], [np.inf] * 3 + [1000]
    model = fastgd.fit(X, y, loss="logistic", l1=[0, 0, 1e-13, 0], bounds=bounds)
    assert np.abs(model.coef).max() <= 1000
    assert model.objective == pytest.approx(fastgd.fit(X, y, loss="logistic").objective)


def test_near_collinearity_is_distinguished_from_exact_dependence():
    rng = np.random.default_rng(0)
    well_conditioned = np.c_[
        rng.normal(size=(20_000, 2)), np.eye(30)[rng.integers(30, size=20_000)]
    ]
    y = (well_conditioned[:, 1] + rng.logistic(size=20_000) > 0) | (well_conditioned[:, 2] > 0)
    X = well_conditioned.copy()
    X[:, 1] = X[:, 0] + 1e-9 * X[:, 1]
    model, baseline = (
        fit_without_warnings(X, y, loss="logistic"),
        fit_without_warnings(well_conditioned, y, loss="logistic"),
    )
    assert model.status == baseline.status == "unbounded"
    assert model.objective == pytest.approx(baseline.objective, rel=1e-7)


@pytest.mark.parametrize("stop", ["step", "optimum"])
def test_solver_restart_is_not_reported_as_convergence(stop):
    X, y = make_one_separable_class(0)
    model = fit_without_warnings(
        X, y, loss="logistic", sample_weight=np.linspace(1, 2, 200), stop=stop
    )
    assert model.status == "unbounded"


def test_collinearity_check_uses_only_active_columns():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    pair = rng.normal(size=(200, 2)) + y[:, None]
    sparse_columns = random_array((200, 200_000), density=2e-5, random_state=rng)
    options = {"loss": "logistic", "l1": np.r_[0, 0, np.full(200_000, 3e-3)]}
    baseline = fastgd.fit(hstack([csr_array(pair), sparse_columns]), y, **options)
    model = fastgd.fit(
        hstack([csr_array(pair @ [[1, 1], [0, 1e-7]]), sparse_columns]), y, **options
    )
    assert model.converged
    assert model.objective == pytest.approx(baseline.objective, rel=1e-7)


@pytest.mark.parametrize("constraint", ["l1", "bounds"])
def test_wide_separable_data_has_no_optimum(constraint):
    rng = np.random.default_rng(0)
    X = random_array((300, 6000), density=1e-3, random_state=rng)
    options = {"l1": 0.01 * (np.arange(6000) < 10), "bounds": (0, None)}
    model = fit_without_warnings(
        X, np.arange(300) % 2, loss="logistic", **{constraint: options[constraint]}
    )
    assert model.status == "unbounded"


def test_zero_columns_are_not_separation():
    X, y = np.zeros((20, 2)), np.arange(20) % 2
    model = fastgd.fit(X, y, loss="logistic", fit_intercept=False, bounds=(0, None))
    assert (model.converged, model.objective) == (True, pytest.approx(np.log(2)))


def test_the_warning_names_both_columns_whose_difference_separates():
    rng, separated_rows = np.random.default_rng(0), np.arange(300) < 30
    X, y = rng.normal(size=(300, 3)), separated_rows | (rng.random(300) < 0.5)
    X[:, 1] = X[:, 0] + 1e-5 * separated_rows
    with pytest.warns(fastgd.ConvergenceWarning, match=r"\(chiefly columns 0, 1\)"):
        fastgd.fit(X, y, loss="logistic")


def fit_without_warnings(*data, **options):
    with warnings.catch_warnings(action="ignore", category=fastgd.ConvergenceWarning):
        return fastgd.fit(*data, **options)


def is_separable(X, y, class_count, direction_bounds):
    """Return whether a direction in `direction_bounds` lowers some row's loss and raises none.

    Solves a linear program.
    """
    X, equality_constraints = np.c_[X, np.ones(len(X))], {}
    if class_count:
        class_vectors = np.eye(class_count) if class_count > 2 else np.array([[0], [1]])
        margins = np.array(
            [
                np.kron(class_vectors[label] - other, x)
                for x, label in zip(X, y, strict=True)
                for other in class_vectors
            ]
        )
    else:
        margins, equality_constraints = (
            -X * (y == 0)[:, None],
            {"A_eq": X * y[:, None], "b_eq": 0 * y},
        )
    direction_bounds = [*direction_bounds, (-1, 1)] * (margins.shape[1] // X.shape[1])
    return (
        linprog(
            -margins.sum(axis=0),
            -margins,
            0 * margins[:, 0],
            bounds=direction_bounds,
            **equality_constraints,
        ).fun
        < -1e-6
    )


# ((l2, l1, lower, upper) of a column, bounds on its component of a recession direction)
COLUMN_CONSTRAINTS = [
    *[((0, 0, -np.inf, np.inf), (-1, 1))] * 4,
    ((0, 0, -1000, np.inf), (0, 1)),
    ((0, 0, -np.inf, 0.5), (-1, 0)),
    ((0, 0, -1000, 1000), (0, 0)),
    ((1e-2, 0, -np.inf, np.inf), (0, 0)),
    ((1e-15, 0, -np.inf, np.inf), (0, 0)),
    ((0, 1e-2, -np.inf, np.inf), (0, 0)),
]


@pytest.mark.parametrize("class_count", [0, 2, 4], ids=["poisson", "logistic", "softmax"])
def test_status_matches_linear_program(class_count):
    statuses = set()
    for seed in range(60):
        rng, row_count = np.random.default_rng(seed), (12, 40, 200)[seed % 3]
        X = np.c_[rng.normal(size=(row_count, 2)), rng.random(row_count) < 0.2]
        scores = X @ rng.normal(size=(3, class_count or 1)) * rng.choice([0.5, 3, 1000])
        if class_count:
            y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
            y[:class_count] = range(class_count)
        else:
            y = rng.poisson(np.exp(scores[:, 0].clip(-20, 2)))
        constraints = [COLUMN_CONSTRAINTS[k] for k in rng.integers(len(COLUMN_CONSTRAINTS), size=3)]
        l2, l1, *bounds = np.array([settings for settings, _ in constraints]).T
        model = fit_without_warnings(
            X,
            y,
            loss="logistic" if class_count else "poisson",
            l2=l2,
            l1=l1,
            bounds=tuple(bounds),
            sample_weight=10 ** rng.uniform(-12, 0, row_count) if seed % 2 else None,
        )
        separable = is_separable(
            X, y, class_count, [direction_bounds for _, direction_bounds in constraints]
        )
        assert model.status == ("unbounded" if separable else "converged"), seed
        statuses.add(model.status)
    assert len(statuses) == 2


def test_classes_that_only_penalised_columns_separate_have_an_optimum():
    (X, y), noise = make_collinear_clusters(0), np.arange(30) // 3 - 4.5
    X = np.c_[X[:, :2], noise, noise + 1e-7 * noise**2]
    assert fastgd.fit(X, y, loss="logistic", l2=[0.01, 0.01, 0, 0]).converged


@pytest.mark.parametrize(
    ("method", "seed"),
    [("lbfgs", 0), ("batch", 0), ("minibatch", 0), *(("auto", seed) for seed in range(16))],
)
@pytest.mark.parametrize("kind", ["first label", "no counts", "one class", "two classes", "a pair"])
def test_separation_by_several_columns_under_any_method(kind, method, seed):
    rng = np.random.default_rng(seed)
    x, label = rng.normal(size=(6000, 3)), rng.integers(30, size=6000)
    z = x @ [1, -1, 0.5] + 0.5 * rng.normal(size=30)[label]
    X, y = np.c_[x, np.eye(30)[label, 1:]], z + rng.logistic(size=6000) > 0
    loss, y = {
        "first label": ("logistic", y | (label == 0)),
        "no counts": ("poisson", rng.poisson(np.exp(z / 2)) * (label > 0)),
        "one class": ("logistic", np.where(x[:, 0] > 1, 2, y)),
        "two classes": ("logistic", np.where(abs(x[:, 0]) > 1, 2 + (x[:, 0] < 0), y)),
        "a pair": ("logistic", y + 2 * (x[:, 0] > 0.3)),
    }[kind]
    assert fit_without_warnings(X, y, loss=loss, method=method).status == "unbounded"
