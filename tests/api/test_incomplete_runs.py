"""What a call returns or raises when it ends before convergence."""

import itertools
import pickle
import time
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import ConvergenceWarning, budget, fit, fit_path, minimize, train
from fastgd.api import function_run
from fastgd.api.linear_options import FitOptions
from tests.support import make_problem

X, y = make_problem(60, 3)
Y = np.c_[y, -y]


def test_interrupt_keeps_the_partial_model_of_the_last_target():
    options = {"method": fastgd.Batch(0.1), "tol": None}
    call_numbers = itertools.count(1)

    def interrupt_second_target(state):
        if next(call_numbers) == 5 + 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(X, Y, max_epochs=5, callback=interrupt_second_target, **options)
    model = caught.value.result
    assert model.message == "Interrupted after 1 of 2 targets."
    assert_allclose(model.coef[1], fit(X, -y, max_epochs=2, **options).coef)


def test_timeout_in_the_first_pass_of_a_later_target_keeps_the_finished_one(monkeypatch):
    solve, solved_models, clock = FitOptions.solve, [], Mock(return_value=time.monotonic())

    def solve_and_record(*arguments):
        solved_models.append(solve(*arguments))
        return solved_models[-1]

    def read_chunks():
        if solved_models:
            clock.return_value += 100
        yield from [(X[:30], Y[:30]), (X[30:], Y[30:])]

    monkeypatch.setattr(time, "monotonic", clock)
    monkeypatch.setattr(FitOptions, "solve", solve_and_record)
    with pytest.warns(ConvergenceWarning, match="max_time after 1 of 2 targets"):
        model = fit(read_chunks, max_time=10)
    assert_allclose(model.coef, [solved_models[0].coef, np.zeros(3)])


def test_timeout_error_of_a_callback_propagates():
    with pytest.raises(TimeoutError, match="from the callback"):
        fit(X, Y, method="batch", callback=Mock(side_effect=TimeoutError("from the callback")))


@pytest.mark.slow
def test_unconverged_strength_is_named_in_the_warning():
    # The unpenalised column separates the classes.
    options = {"loss": "logistic", "penalty_factor": [0, 1, 1]}
    with pytest.warns(ConvergenceWarning, match="At strength 0.1: "):
        assert not fit_path(X, X[:, 0] > 0, strengths=[0.1], **options).converged.any()
    with pytest.warns(ConvergenceWarning, match="At strength "):
        assert not fit(X, X[:, 0] > 0, l1="cv", **options).converged


def fail_first_search(monkeypatch, error):
    constructor = Mock(wraps=function_run.LocalSearch, side_effect=[error, DEFAULT])
    monkeypatch.setattr(function_run, "LocalSearch", constructor)


def test_interrupt_before_the_solver_exists_has_no_result(monkeypatch):
    fail_first_search(monkeypatch, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(lambda x: x**2, 3.0)
    assert caught.value.result is None


def test_timeout_before_the_solver_exists_returns_the_start(monkeypatch):
    fail_first_search(monkeypatch, budget.BudgetExhaustedError)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        result = minimize(lambda x: x**2, 3.0, max_time=100)
    assert (result.status, result.x, result.objective) == ("timeout", 3, 9)


@pytest.mark.parametrize("should_stop", [False, True])
def test_loss_that_changes_at_convergence_is_not_converged(should_stop):
    settings = {"shift": 0.0}

    def compute_loss(mean, y):
        return np.mean((mean - settings["shift"] - y) ** 2)

    def change_loss(step):
        if step.step == last_epoch:
            settings["shift"] = 5.0
        return should_stop and step.step == last_epoch

    last_epoch = train(compute_loss, 1.0, y, method="batch", callback=lambda step: False).epochs
    result = train(compute_loss, 1.0, y, method="batch", callback=change_loss)
    assert result.status == ("stopped" if should_stop else "converged")
    assert result.x == pytest.approx(y.mean() + (0 if should_stop else 5), abs=1e-3)


def test_unpickled_budgeted_function_has_no_deadline():
    with budget.WorkBudget(deadline=-1.0):
        function = budget.BudgetedFunction(abs)
    with pytest.raises(budget.BudgetExhaustedError):
        function(-2)
    assert pickle.loads(pickle.dumps(function))(-2) == 2
