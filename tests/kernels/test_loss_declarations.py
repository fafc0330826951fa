"""What a loss declares about itself: the checks on a new class, and agreement with its formula."""

from dataclasses import dataclass

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import fastgd
from fastgd.kernels.model.losses import LOSSES, Likelihood, Loss, Poisson, as_loss, tabulate_terms
from fastgd.runtime.elementary import exp, log
from fastgd.runtime.jit import packable
from fastgd.sklearn import GDRegressor
from tests import support


# The kernel cache does not hash this file, so rename the class if you change `compute_terms`.
@packable
@dataclass(frozen=True)
class NegativeBinomial(Loss):
    """A loss that the package does not have: counts with variance mean + mean^2 / size."""

    size: float
    link = "log"
    target_domain = "nonnegative"
    shape = "smooth"
    convex = True
    can_separate = True
    likelihood = Likelihood(has_dispersion=False, can_overdisperse=True, uses_student_t=False)
    power = 1.0

    def compute_terms(self, z, y):
        mean = exp(z)
        fraction = mean / (self.size + mean)
        value = (self.size + y) * log(1.0 + mean / self.size) - y * z
        return value, (self.size + y) * fraction - y, (self.size + y) * fraction * (1.0 - fraction)

    def compute_lower_bound(self, y):
        return (self.size + y) * np.log1p(y / self.size) - special.xlogy(y, y)

    def compute_variance(self, mean):
        return mean + mean**2 / self.size

    def compute_information(self, scores):
        return self.size / (1 + self.size * np.exp(-scores))

    def compute_log_normalizer(self, y, weights, dispersion):
        log_coefficient = special.gammaln(y + self.size) - special.gammaln(self.size)
        return log_coefficient - special.gammaln(y + 1) - y * np.log(self.size)


def make_counts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    return X, rng.negative_binomial(2, 2 / (2 + np.exp(1 + X @ [0.5, -0.3])))


def test_new_log_link_loss_matches_statsmodels():
    X, y = make_counts()
    model = fastgd.fit(X, y, loss=NegativeBinomial(2.0), errors="model")
    family = sm.families.NegativeBinomial(alpha=0.5)
    expected = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-13)
    summary = model.summary()
    assert_allclose(support.get_theta(model), expected.params, rtol=1e-7)
    assert_allclose(model.predict(X), expected.fittedvalues, rtol=1e-7)
    assert_allclose(summary.stderr, expected.bse, rtol=1e-7)
    assert summary.dispersion == 1
    assert_allclose(
        [summary.log_likelihood, summary.aic, summary.deviance, summary.pearson_dispersion],
        [expected.llf, expected.aic, expected.deviance, expected.pearson_chi2 / expected.df_resid],
        rtol=1e-7,
    )


def test_new_loss_has_its_domain_checked_and_is_scored():
    X, y = make_counts()
    with pytest.raises(ValueError, match="y must be zero or more for the NegativeBinomial loss"):
        fastgd.fit(X, y - 1, loss=NegativeBinomial(2.0))
    score = GDRegressor(loss=NegativeBinomial(2.0)).fit(X, y).score(X, y)
    assert score == pytest.approx(GDRegressor(loss="poisson").fit(X, y).score(X, y), abs=0.005)


DECLARATIONS = {
    name: value
    for name, value in vars(NegativeBinomial).items()
    if not name.startswith("_")
    and name not in ("Packed", "compute_terms", "classifies", "log_link")
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_omitted_declaration_is_rejected(name):
    with pytest.raises(TypeError, match=f"the loss Incomplete must define {name}$"):
        type("Incomplete", (Loss,), {k: v for k, v in DECLARATIONS.items() if k != name})


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"shape": "piecewise_linear"}, TypeError, "define get_kink, smooth_kinks, solve_implicit"),
        ({"shape": "piecewise_quadratic"}, TypeError, "define get_kink$"),
        ({"link": "probit"}, ValueError, "Invalid.link must be one of .* got 'probit'"),
        ({"target_domain": "counts"}, ValueError, "Invalid.target_domain must be one of"),
    ],
)
def test_invalid_declaration_is_rejected(overrides, error, pattern):
    with pytest.raises(error, match=pattern):
        type("Invalid", (Loss,), DECLARATIONS | overrides)


def test_new_formula_cannot_inherit_declarations():
    with pytest.raises(TypeError, match="the declarations of Poisson do not apply"):
        type("Derived", (Poisson,), {"compute_terms": NegativeBinomial.compute_terms})


def test_every_builtin_loss_has_a_test_entry():
    tested_names = {as_loss(loss).option_name for loss, _, _ in support.LOSSES.values()}
    assert tested_names == LOSSES.keys()


def test_dispersion_is_estimated_where_statsmodels_estimates_it():
    likelihoods = {name: loss_class.likelihood for name, loss_class in LOSSES.items()}
    estimated = {name for name, entry in likelihoods.items() if entry and entry.has_dispersion}
    assert estimated == {"squared", "gamma", "tweedie"}


@pytest.mark.parametrize(
    "loss",
    [NegativeBinomial(2.0), *(cls() for cls in LOSSES.values() if cls.likelihood)],
    ids=repr,
)
def test_declared_family_agrees_with_the_formula(loss):
    scores, step = np.linspace(-2, 2, 9), 1e-6
    mean, terms = loss.compute_mean(scores), np.empty((3, scores.size))
    tabulate_terms(loss.packed, scores, mean, terms)
    # With y at its mean, the score is optimal and the curvature is the Fisher information.
    assert_allclose(terms[1], 0, atol=1e-13)
    assert_allclose(terms[2], loss.compute_information(scores), rtol=1e-12)
    if not loss.classifies:
        assert_allclose(terms[0], loss.compute_lower_bound(mean), rtol=1e-12, atol=1e-13)
    mean_change = loss.compute_mean(scores + step) - loss.compute_mean(scores - step)
    assert_allclose(
        (mean_change / (2 * step)) ** 2 / loss.compute_variance(mean), terms[2], rtol=1e-7
    )
