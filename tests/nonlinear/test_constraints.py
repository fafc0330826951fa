"""`constraints=`: its forms, statuses, run options, errors and covariance."""

import itertools
import pickle
import time

import numpy as np
import pytest
from scipy import optimize, sparse, special
from scipy.optimize import LinearConstraint, NonlinearConstraint

import fastgd
from fastgd import costs
from tests.support import make_untraceable

INF = np.inf


def make_equality(fun, **fields):
    return {"type": "eq", "fun": fun, **fields}


def make_inequality(fun, **fields):
    return {"type": "ineq", "fun": fun, **fields}


def measure_distance(x):
    """Its minimum on the disc of radius 5 is 25, at (3, 4)."""
    return (x[0] - 6) ** 2 + (x[1] - 8) ** 2


def measure_slack(x):
    return 25 - x[0] ** 2 - x[1] ** 2


DISC = make_inequality(measure_slack)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr(costs, "MAX_COMPILE_COST", 1)


def assert_converges_to(result, expected, atol=1e-7):
    assert result.converged
    np.testing.assert_allclose(result.x, expected, atol=atol)


@pytest.mark.parametrize(
    "constraints",
    [
        DISC,
        (DISC,),
        make_inequality(lambda x, a, b: [a - x[0], b - x[1]], args=np.array([3, 4])),
        make_inequality(lambda x, radius, power: radius**power - x @ x, args=(5, 2)),
        {"type": "EQ", "fun": measure_slack, "jac": lambda x: -2 * x},
        NonlinearConstraint(lambda x: np.linalg.norm(x), 1, 5),
        NonlinearConstraint(lambda x: x * x, [0, 0], [9, 16], jac="3-point"),
        NonlinearConstraint(lambda x: np.outer(x, x), -INF, [9, INF, INF, 16]),
        LinearConstraint([3, 4], -25, 25),
        LinearConstraint(sparse.eye_array(2), ub=[3, 4]),
        [LinearConstraint([1, 0], 3, 3), make_inequality(lambda x: [4 - x[1], x[1], 1.0])],
        [LinearConstraint([[3, 4], [6, 8]], [25, 50], [25, 50]), make_inequality(lambda x: x[:0])],
        make_inequality(lambda x: measure_slack(x) if x[0] > 1 else 24 - x[1] ** 2),
    ],
)
def test_accepts_scipy_forms(constraints):
    result = fastgd.minimize(measure_distance, [0, 0], constraints=constraints)
    assert_converges_to(result, [3, 4])
    assert result.compiled
    assert result.method == "sqp"


def test_empty_list_is_unconstrained():
    assert fastgd.minimize(measure_distance, [0, 0], constraints=[]).method == "lbfgs"


@pytest.mark.usefixtures("interpreted")
class TestVariables:
    def test_nested_start(self):
        result = fastgd.maximize(
            lambda p: -measure_distance([p["a"], p["b"][1]]) - p["b"][0] ** 2,
            {"a": 0.0, "b": np.zeros(2)},
            constraints=[
                make_inequality(lambda p: measure_slack([p["a"], p["b"][1]])),
                LinearConstraint([0, 1, 0], 2, INF),
            ],
        )
        assert result.objective == pytest.approx(-29)
        np.testing.assert_allclose([result.x["a"], *result.x["b"]], [3, 2, 4])

    def test_scalar_start_serves_scalar_and_vector_functions(self):
        constraints = [make_inequality(lambda x: 2 - x), make_inequality(lambda x: x[0] + 5)]
        assert_converges_to(
            fastgd.minimize(lambda x: (x - 3) ** 2, 0.0, constraints=constraints), 2
        )

    def test_fixed_variable(self):
        bounds = [(-9, 9), (3, 3)]
        result = fastgd.minimize(measure_distance, [0, 0], bounds=bounds, constraints=DISC)
        assert_converges_to(result, [4, 3])

    def test_constraint_may_write_to_its_argument(self):
        def square_in_place(x):
            x **= 2
            return 25 - x.sum()

        constraints = [make_inequality(square_in_place), make_inequality(lambda x: 5 - x)]
        result = fastgd.minimize(measure_distance, [1, 1], constraints=constraints)
        assert_converges_to(result, [3, 4])
        assert result.compiled

    @pytest.mark.parametrize("start", [0, 1])
    @pytest.mark.parametrize("scale", [1e-8, 1e8])
    @pytest.mark.parametrize("position", range(3))
    def test_needs_no_scaling(self, position, scale, start):
        x_scale, f_scale, c_scale = np.where(np.arange(3) == position, scale, 1.0)
        result = fastgd.minimize(
            lambda x: f_scale * measure_distance(x / x_scale),
            [start * x_scale] * 2,
            constraints=make_inequality(lambda x: c_scale * measure_slack(x / x_scale)),
        )
        assert_converges_to(result, [3 * x_scale, 4 * x_scale], 1e-7 * x_scale)


@pytest.mark.usefixtures("interpreted")
class TestStatus:
    @pytest.mark.parametrize("wrap", [lambda f: f, make_untraceable], ids=["traced", "untraced"])
    @pytest.mark.parametrize(
        ("f", "x0", "constraint", "bounds", "expected"),
        [
            (lambda x: 3 * x[0] + 4 * x[1], [3, 4], make_equality(measure_slack), None, -25),
            (lambda x: x @ (x * [1, 2, 3]), [0, 1, 0], make_equality(lambda x: x @ x - 1), None, 1),
            (lambda x: x @ (x * [1, 2]), [0, 0], make_equality(measure_slack), None, 25),
            (lambda x: (x[0] - 1) ** 3, [2, 0], LinearConstraint([0, 1], 0, 0), (-2, 2), -27),
            (lambda x: x[0] ** 3, [0, 0], LinearConstraint([0, 1], 0, 0), (-2, 2), -8),
            (lambda x: -x[0] * x[1], [0, 0], LinearConstraint([1, 1], ub=2), (0, INF), -1),
            (lambda x: -(x[0] ** 4), [0, 0], DISC, None, -625),
        ],
        ids=["maximum", "saddle", "zero normal", "inflection", "cubic", "vertex", "quartic"],
    )
    def test_leaves_a_kkt_point_that_is_no_minimum(self, wrap, f, x0, constraint, bounds, expected):
        result = fastgd.minimize(wrap(f), x0, bounds=bounds, constraints=constraint)
        assert result.converged
        assert result.objective == pytest.approx(expected)
        assert result.history.loss[0] == f(np.array(x0, float))

    @pytest.mark.parametrize("power", [2, 4])
    def test_large_constant_does_not_hide_a_maximum(self, power):
        constraint = LinearConstraint([1, 0], -1, 1)
        result = fastgd.minimize(lambda x: 1e9 - x[0] ** power, [0, 0], constraints=constraint)
        assert result.converged
        assert abs(result.x[0]) == pytest.approx(1)

    @pytest.mark.parametrize("width", [0.01, 0.02, 0.001])
    def test_collapsed_mixture_ranks_below_a_converged_run(self, width):
        data = np.random.default_rng(0).normal(size=30) + np.repeat([0, 4], 15)

        def compute_loss(p):
            component = p[0] * np.exp(-0.5 * ((data - p[2]) / p[3]) ** 2) / p[3]
            return -np.sum(np.log(component + p[1] * np.exp(-0.5 * data**2)))

        result = fastgd.minimize(
            compute_loss,
            starts=np.array([[0.1, 0.9, data.min(), width], [0.5, 0.5, 4, 1]]),
            bounds=([0, 0, -9, 0], [1, 1, 9, 9]),
            constraints=LinearConstraint([1, 1, 0, 0], 1, 1),
        )
        assert sorted(run.status for run in result.runs) == ["converged", "unbounded"]
        assert result.converged
        assert result.x[3] > 0.1

    def test_constraint_that_excludes_a_pole(self):
        constraint = LinearConstraint([1, 0], 1e-10)
        result = fastgd.minimize(
            lambda x: np.log(x[0]) + abs(x[1] - 1), [1, 0], constraints=constraint
        )
        assert result.converged
        np.testing.assert_allclose(result.x, [1e-10, 1], 1e-4)

    def test_infinite_derivative_at_the_start(self):
        moments = LinearConstraint([[1, 1, 1], [0, 1, 2]], [1, 1], [1, 1])
        result = fastgd.minimize(
            lambda p: special.xlogy(p, p).sum(), [0, 1, 0], bounds=(0, 1), constraints=moments
        )
        assert_converges_to(result, 1 / 3)

    def test_optimum_at_a_kink_of_a_constraint(self):
        result = fastgd.minimize(
            lambda x: np.sum((x - [3, 1, 0.2, -2.5]) ** 2),
            np.zeros(4),
            constraints=make_inequality(lambda x: 2 - np.abs(x).sum()),
        )
        assert_converges_to(result, [1.25, 0, 0, -0.75], 1e-5)

    @pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
    def test_converges_only_at_the_optimum_among_many_kinks(self):
        errors = []
        for seed in 22, 23, 24, 25, 26, 100:
            rng = np.random.default_rng(seed)
            matrix = rng.normal(size=(15, 6)) * 10.0 ** rng.integers(-1, 2, 6)
            cost = rng.normal(size=21)[15:]
            constraint = make_inequality(lambda x, a: 1 - np.abs(a @ x).max(), args=(matrix,))
            result = fastgd.minimize(np.dot, np.zeros(6), args=(cost,), constraints=constraint)
            box, free = LinearConstraint(matrix, -1, 1), optimize.Bounds(-INF, INF)
            if result.converged:
                errors.append(
                    result.objective / optimize.milp(cost, constraints=box, bounds=free).fun - 1
                )
        assert np.abs(errors).max() < 1e-7

    def test_curvature_too_small_for_differences(self):
        t = np.linspace(0, 1, 100)
        powers, y = np.vander(t, 11), np.sin(6 * t) + 0.05 * np.sin(999 * t)
        result = fastgd.minimize(
            lambda x: np.sum((powers @ x - y) ** 2),
            np.zeros(11),
            constraints=LinearConstraint(np.eye(11)[-1], 0, 0),
        )
        assert result.converged
        assert result.objective == pytest.approx(np.linalg.lstsq(powers[:, :-1], y)[1][0], 1e-7)

    def test_distant_flat_minimum_is_not_unbounded(self):
        result = fastgd.minimize(
            lambda x: (x[0] / 1e12 - 1) ** 4 + x[1], [1, 3], constraints=LinearConstraint([0, 1], 2)
        )
        assert result.converged
        np.testing.assert_allclose(result.x, [1e12, 2], 1e-2)

    def test_variable_with_a_large_offset(self):
        result = fastgd.minimize(
            lambda x: np.cosh(x[0] - 1.7e9) + (x[1] - 1) ** 2,
            [1.7e9 + 1, 0],
            constraints=LinearConstraint([0, 1], 2),
        )
        assert result.converged
        np.testing.assert_allclose(result.x - [1.7e9, 2], 0, atol=1e-3)

    def test_a_jump_in_f_is_not_an_optimum(self):
        def jump_to_infinity(x):
            return np.where(x[0] + 2 * x[1] > 1, INF, measure_distance(x))

        with pytest.warns(fastgd.ConvergenceWarning, match="stalled"):
            assert fastgd.minimize(jump_to_infinity, [-1, -1], constraints=DISC).status == "budget"

    @pytest.mark.parametrize(
        ("constraints", "bounds", "description"),
        [
            (LinearConstraint([1, 1], 5, 5), (0, 1), r"constraints is violated by 3\.$"),
            (
                [DISC, make_equality(lambda x: x @ x + 2)],
                None,
                r"constraints\[1\] is violated by 2\.$",
            ),
            ([make_inequality(lambda x: [1.0, x[0] - 3])], (0, 1), r"row 1 of constraints\[0\]"),
            (LinearConstraint([[1, -1]] * 2, [1e-6, -INF], [INF, 0]), None, "violated by 1e-06"),
        ],
    )
    def test_infeasible_names_the_constraint(self, constraints, bounds, description):
        with pytest.warns(fastgd.ConvergenceWarning, match=description):
            result = fastgd.minimize(np.sum, [1, 1], bounds=bounds, constraints=constraints)
        assert result.status == "infeasible"

    @pytest.mark.parametrize(
        "constraint", [LinearConstraint([1, -1], 1, 1), make_equality(lambda x: x[1] - x[0] ** 2)]
    )
    def test_unbounded(self, constraint):
        with pytest.warns(fastgd.ConvergenceWarning, match="no finite optimum"):
            result = fastgd.maximize(lambda x: x[0], [1, 1], constraints=constraint)
        assert result.status == "unbounded"


class TestUntracedFunctions:
    @pytest.mark.parametrize("jac", [None, lambda x: -2 * x, lambda x: sparse.csr_array([-2 * x])])
    def test_untraced_constraint_is_named(self, jac):
        constraints = [DISC, make_inequality(make_untraceable(measure_slack), jac=jac)]
        result = fastgd.minimize(measure_distance, [9, -9], constraints=constraints)
        assert_converges_to(result, [3, 4])
        assert not result.compiled
        assert "constraints[1] ran in Python" in result.message

    def test_noisy_constraint(self):
        rounded = make_inequality(lambda x: 25 - float(np.float32(x @ x)))
        result = fastgd.minimize(measure_distance, [-6, 6], constraints=rounded)
        assert_converges_to(result, [3, 4], 1e-2)

    @pytest.mark.parametrize("changed", ["f", "constraint"])
    def test_result_holds_for_the_real_functions(self, changed, interpreted):
        factors = {"f": 1.0, "constraint": 1.0}
        result = fastgd.minimize(
            lambda x: measure_distance(factors["f"] * x),
            [0, 0],
            constraints=make_inequality(lambda x: measure_slack(factors["constraint"] * x)),
            callback=lambda _: factors.update({changed: 4.0}),
        )
        assert_converges_to(result, [1.5, 2] if changed == "f" else [0.75, 1])
        assert not result.compiled


class TestRunOptions:
    def test_callback_sees_each_step_of_the_history(self):
        steps = []
        result = fastgd.minimize(measure_distance, [9, -9], constraints=DISC, callback=steps.append)
        assert_converges_to(result, [3, 4])
        recorded = {step.step: step.x for step in steps}
        np.testing.assert_array_equal(result.history.x[1:], [*recorded.values()])

    def test_callback_stops_the_run(self):
        result = fastgd.minimize(
            measure_distance, [9, -9], constraints=DISC, callback=lambda _: True
        )
        assert (result.status, result.steps) == ("stopped", 1)
        assert "constraints is violated" in result.message

    def test_step_limit_reports_the_violation(self):
        with pytest.warns(fastgd.ConvergenceWarning, match="constraints is violated by 75"):
            result = fastgd.minimize(measure_distance, [6, 8], constraints=DISC, max_steps=0)
        assert result.status == "budget"

    def test_without_tol_every_step_is_taken(self):
        result = fastgd.minimize(measure_distance, [0, 0], constraints=DISC, tol=None, max_steps=60)
        assert (result.status, result.steps) == ("budget", 60)
        np.testing.assert_allclose(result.x, [3, 4])

    def test_max_time(self):
        def sleep_and_measure(x):
            time.sleep(0.01)
            return measure_slack(x)

        slow = make_inequality(make_untraceable(sleep_and_measure))
        with pytest.warns(fastgd.ConvergenceWarning, match="max_time"):
            result = fastgd.minimize(measure_distance, [9, -9], constraints=slow, max_time=0.2)
        assert result.status == "timeout"
        assert result.objective == measure_distance(result.x)

    @pytest.mark.parametrize("call_count", [8, 20, 31])
    def test_interrupt_carries_the_result(self, call_count):
        calls = itertools.count()

        def interrupt_once(x):
            if next(calls) == call_count:
                raise KeyboardInterrupt
            return measure_slack(x)

        constraint = make_inequality(make_untraceable(interrupt_once))
        with pytest.raises(KeyboardInterrupt) as caught:
            fastgd.minimize(measure_distance, [9, -9], constraints=constraint, errors="model")
        result = caught.value.result
        assert result.status == "stopped"
        assert result.objective == measure_distance(result.x)

    def test_starts_do_not_depend_on_threads_or_batches(self, monkeypatch):
        def solve(threads):
            circle = make_equality(measure_slack)
            result = fastgd.minimize(
                measure_distance, [1, 1], constraints=circle, starts=30, threads=threads
            )
            return [run.x for run in result.runs]

        expected = solve(1)
        np.testing.assert_allclose(expected, [[3, 4]] * 30)
        monkeypatch.setattr(costs, "START_BATCH_ENTRIES", 3000)
        monkeypatch.setattr(costs, "MULTISTART_THREAD_WORK", 1)
        np.testing.assert_array_equal(solve(2), expected)

    def test_feasible_run_ranks_above_a_lower_infeasible_one(self, interpreted):
        band = make_inequality(lambda x: 2 * np.exp(-((x[0] - 500) ** 2)) - 1)
        result = fastgd.minimize(lambda x: x @ x, starts=[[1.0], [500.0]], constraints=band)
        assert [run.status for run in result.runs] == ["infeasible", "converged"]
        assert_converges_to(result, 500 - np.sqrt(np.log(2)))

    def test_save_load_and_pickle(self, tmp_path):
        untraced = make_equality(make_untraceable(measure_slack))
        fitted = fastgd.minimize(measure_distance, [1, 1], constraints=untraced, errors="model")
        with pytest.warns(fastgd.ConvergenceWarning):
            failed = fastgd.minimize(measure_distance, [7, 7], bounds=(6, 9), constraints=DISC)
        for result in fitted, failed:
            result.save(tmp_path / "result")
            for copy in fastgd.load(tmp_path / "result"), pickle.loads(pickle.dumps(result)):
                assert (copy.status, str(copy)) == (result.status, str(result))
                assert copy.runs[0].message == result.message
                if result is fitted:
                    assert copy.summary().aic == fitted.summary().aic


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"constraints": measure_slack}, TypeError, "constraints must be a LinearConstraint"),
        ({"constraints": [DISC, optimize.Bounds(0, 1)]}, TypeError, r"constraints\[1\] must be"),
        ({"constraints": {"fun": measure_slack}}, ValueError, "lacks the key 'type'"),
        ({"constraints": DISC | {"arg": 1}}, ValueError, "has the key 'arg'"),
        ({"constraints": DISC | {"type": "<="}}, ValueError, "'ineq'"),
        ({"constraints": DISC | {"fun": 3}}, TypeError, "fun of constraints"),
        ({"constraints": DISC | {"jac": "exact"}}, TypeError, "jac of constraints"),
        ({"constraints": make_inequality(lambda x: x[0] > 1)}, TypeError, "write a <= b as"),
        ({"constraints": make_inequality(lambda x: None)}, TypeError, "real numbers, not None"),
        ({"constraints": make_inequality(lambda x: np.log(-x))}, ValueError, "NaN or infinite at"),
        ({"constraints": LinearConstraint([1, 2, 3], 0)}, ValueError, "must have 2 columns"),
        ({"constraints": LinearConstraint([1, np.nan], 0)}, ValueError, "A of constraints"),
        ({"constraints": LinearConstraint(np.eye(2), [0, 2], 1)}, ValueError, "row 1 .* lb=2"),
        ({"constraints": NonlinearConstraint(np.exp, np.nan, 1)}, ValueError, "lb=nan"),
        ({"constraints": NonlinearConstraint(np.exp, [0, 0, 0], 1)}, ValueError, "1 or 2 entries"),
        (
            {"constraints": LinearConstraint([1, 1], keep_feasible=True)},
            ValueError,
            "keep_feasible",
        ),
        ({"method": "lbfgs"}, ValueError, "method='lbfgs' does not support constraints"),
        ({"method": fastgd.Batch(0.1)}, ValueError, "does not support constraints"),
        ({"stop": "step"}, ValueError, "stop='step' does not support constraints"),
        ({"x0": np.ones(3000)}, ValueError, "up to 2,048 variables, not 3,000"),
    ],
)
def test_rejects_bad_options(options, error_type, message, interpreted):
    with pytest.raises(error_type, match=message):
        fastgd.minimize(measure_distance, **{"x0": [1, 1], "constraints": DISC} | options)


@pytest.mark.parametrize(
    ("fun", "jac", "message"),
    [
        (measure_slack, lambda x: 2 * x, r"disagrees with its fun: near x0, entry \[0, 0\]"),
        (measure_slack, lambda x: np.eye(2), r"of shape \(1, 2\)"),
        (lambda x: x[: 1 + (x[0] != 1)], None, "returned 1 values at x0, but 2"),
        (lambda x, rng=np.random.default_rng(0): x[0] + rng.random(), None, "from call to call"),  # noqa: B008
    ],
)
def test_rejects_bad_untraced_constraint(fun, jac, message):
    constraint = make_inequality(make_untraceable(fun), jac=jac)
    with pytest.raises(ValueError, match=message):
        fastgd.minimize(measure_distance, [1, 1], constraints=constraint)


@pytest.mark.usefixtures("interpreted")
class TestCovariance:
    @pytest.mark.parametrize("wrap", [lambda f: f, make_untraceable], ids=["traced", "untraced"])
    @pytest.mark.parametrize("lower", [1, -INF])
    def test_simplex_has_the_multinomial_covariance(self, lower, wrap):
        counts = np.array([10.0, 30, 60, 100])
        result = fastgd.maximize(
            wrap(lambda p: counts @ np.log(p)),
            np.full(4, 0.5),
            bounds=(0, 1),
            constraints=LinearConstraint(np.ones(4), lower, 1),
            errors="model",
        )
        p = counts / 200
        np.testing.assert_allclose(result.covariance, (np.diag(p) - np.outer(p, p)) / 200, 1e-3)
        parameter_count = 3 if lower == 1 else 4
        assert result.summary().aic == pytest.approx(2 * parameter_count - 2 * result.objective)

    @pytest.mark.parametrize("wrap", [lambda f: f, make_untraceable], ids=["traced", "untraced"])
    def test_curvature_of_a_constraint_counts(self, wrap):
        # Along the circle f = 125 - 100 cos(angle), and x moves by (-4, 3) per radian.
        constraint = make_inequality(wrap(measure_slack))
        result = fastgd.minimize(measure_distance, [0, 0], constraints=constraint, errors="model")
        np.testing.assert_allclose(result.covariance, np.outer([-4, 3], [-4, 3]) / 100, 1e-5)

    @pytest.mark.parametrize(
        "matrix", [[[1, 1, 1, 1]], [[1, 1, 0, 0], [1, -1, 0, 0]], [[1, 1, 0, 0], [1, 0, -1, 0]]]
    )
    def test_estimate_that_is_zero_up_to_rounding_error(self, matrix):
        center = np.array([1e-17, 1, 1e-17, 2])
        result = fastgd.minimize(
            lambda x: np.sum((x - center) ** 2) / 2,
            center,
            constraints=LinearConstraint(matrix, matrix @ center, matrix @ center),
            errors="model",
        )
        expected = np.eye(4) - np.linalg.pinv(matrix) @ matrix
        np.testing.assert_allclose(result.covariance, expected, atol=1e-9)
        assert result.summary().aic == pytest.approx(2 * (4 - len(matrix)))

    def test_inactive_constraint_changes_nothing(self):
        constraint = LinearConstraint([1, 1], ub=20)
        result = fastgd.minimize(measure_distance, [0, 0], constraints=constraint, errors="model")
        np.testing.assert_allclose(result.covariance, np.eye(2) / 2, atol=1e-12)

    def test_notes_name_the_parameters_without_an_error(self):
        with pytest.warns(fastgd.DataWarning, match=r"x\[2\], x\[3\]"):
            result = fastgd.minimize(
                lambda x: measure_distance(x) + x[2],
                np.ones(4),
                bounds=(0, 10),
                constraints=LinearConstraint([1, 0, 0, 0], 2, 2),
                errors="model",
            )
        summary = result.summary()
        assert summary.notes == ["set by constraints", "", "on a bound", "not determined"]
        assert summary.stderr[1] == pytest.approx(np.sqrt(0.5))


def test_start_on_an_underflowed_plateau_is_not_converged():
    def compute_well(x, centre):
        return -np.exp(-np.sum((x - centre) ** 2))

    diagonal = LinearConstraint([1, -1], 0, 0)
    near = fastgd.minimize(compute_well, [0, 0], args=(30.0,), constraints=diagonal)
    assert (near.status, near.objective) == ("converged", pytest.approx(-1))
    with pytest.warns(fastgd.ConvergenceWarning, match="plateau"):
        distant = fastgd.minimize(compute_well, [0, 0], args=(1e6,), constraints=diagonal)
    assert distant.status == "stationary"


@pytest.mark.parametrize("f", [lambda x: 0, lambda x: max(x[0] - 5, 0.0)])
def test_flat_minimum_is_converged(f):
    result = fastgd.minimize(f, [0, 0], constraints=LinearConstraint([1, -1], 1, 1))
    assert result.converged
    assert result.x[0] - result.x[1] == pytest.approx(1)
