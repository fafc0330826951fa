"""The stochastic driver and its rate policies, on a scripted problem."""

import math

import numpy as np
import pytest

from fastgd import SGD, Adam, StepDecay
from fastgd.kernels.loops.monitor import DIVERGED, RUNNING
from fastgd.kernels.model.rules import Plain
from fastgd.optimize.driver import StochasticDriver
from fastgd.optimize.plateau import PlateauDetector
from fastgd.optimize.rate_policies import (
    CheckAction,
    CurvePolicy,
    LinearModelPolicy,
    UserModelPolicy,
)
from fastgd.optimize.run_log import RunLog


def make_linear_policy():
    policy = LinearModelPolicy(Plain(), rate=1.0, max_rate=2.0, first_check_epoch=2, null_value=10)
    policy.set_initial_value(10.0)
    return policy


POLICY_FACTORIES = [
    make_linear_policy,
    lambda: CurvePolicy(Plain(), rate=1.0, max_rate=2.0, best_value=10.0, epochs_per_round=2),
    lambda: UserModelPolicy(PlateauDetector(10.0, 10.0, rate=1.0), 2, 1e-4),
]


class ScriptedProblem(StochasticDriver):
    """A streamed problem of two slices per epoch. Epoch k ends at the objective `values[k]`."""

    slice_epochs = 1.0

    def __init__(self, policy, values, learning_rate="auto"):
        self.policy, self.values, self.method = policy, values, SGD(learning_rate)
        self.theta, self.rates, self.actions = np.zeros((1, 16)), [], []
        self.log = RunLog(10.0, self.theta, len(values))
        self.monitor = self.log.monitor
        self.log.current["divergence_threshold"] = 1e300

    def run_to_end(self):
        while self.log.epoch < len(self.values):
            self.run_slice(len(self.values))

    def get_current_theta(self):
        return self.theta

    def _bind_resident_rows(self):
        return None

    def _stream_epoch(self, rate):
        self.rates.append(rate)
        yield None
        yield self.values[self.log.epoch]

    def _evaluate_check(self):
        return self.values[self.log.epoch - 1]

    def _save_best(self):
        self.actions.append(("save", self.log.epoch))

    def _roll_back(self):
        self.actions.append(("roll back", self.log.epoch))


@pytest.mark.parametrize("make_policy", POLICY_FACTORIES)
def test_checks_save_a_decrease_and_roll_back_a_large_increase(make_policy):
    problem = ScriptedProblem(make_policy(), [8.0, 5.0, 20.0, 50.0, 4.0, 3.0])
    problem.run_to_end()
    assert problem.actions == [("save", 2), ("roll back", 4), ("save", 6)]
    assert problem.rates[0::2] == problem.rates[1::2]
    assert problem.rates[4] < problem.rates[2]


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("make_policy", POLICY_FACTORIES)
def test_divergence_rolls_back_before_the_check_epoch(make_policy, value):
    problem = ScriptedProblem(make_policy(), [value])
    problem.run_to_end()
    assert problem.actions == [("roll back", 1)]
    assert problem.log.current["status"] == RUNNING
    assert problem.policy.rate < 1


def test_a_schedule_sets_the_rates_and_is_never_rolled_back():
    problem = ScriptedProblem(make_linear_policy(), [8.0, 50.0, math.inf], StepDecay(0.8, 2))
    problem.run_to_end()
    assert (problem.rates, problem.actions) == ([0.8, 0.8, 0.4], [])
    assert problem.log.current["status"] == DIVERGED


@pytest.mark.parametrize("hook_name", ["_evaluate_check", "_roll_back"])
@pytest.mark.parametrize("make_policy", POLICY_FACTORIES)
def test_an_interrupted_check_adapts_the_rate_exactly_once(make_policy, hook_name):
    expected, problem = (ScriptedProblem(make_policy(), [8.0, 50.0]) for _ in range(2))
    expected.run_to_end()

    def interrupt_once():
        delattr(problem, hook_name)
        raise KeyboardInterrupt

    setattr(problem, hook_name, interrupt_once)
    # Once the objective is known, the check completes whether or not the problem waits for it.
    problem.awaits_due_check = hook_name == "_evaluate_check"
    with pytest.raises(KeyboardInterrupt):
        problem.run_to_end()
    assert problem.policy.rate == expected.policy.rate < 1
    assert problem.actions == [("roll back", 2)]


def test_a_plateau_under_adam_raises_eps_and_keeps_the_rate():
    policy = LinearModelPolicy(Adam(), null_value=10.0)
    policy.initialize_rate(1.0, 3.0, 1.0, 1.0)
    policy.set_initial_value(10.0)
    rate = policy.rate
    assert policy.review_objective(1, 10.0) is CheckAction.CONTINUE
    assert (policy.rate, policy.get_tuned_rule().eps) == (rate, 3.0)
