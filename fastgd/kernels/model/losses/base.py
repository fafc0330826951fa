"""The `Loss` base class: what each loss must declare, and what is derived from it."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, get_args

import numpy as np

from fastgd import checks
from fastgd.runtime.jit import Setting
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real

LossTerms = tuple[Real, Real, Real]
Link = Literal["identity", "log", "logit"]
TargetDomain = Literal["real", "nonnegative", "positive", "labels"]
Shape = Literal["quadratic", "smooth", "piecewise_quadratic", "piecewise_linear", "barrier"]

_INVERSE_LINKS: dict[Link, Callable[[Array], Array]] = {
    "identity": lambda scores: scores,
    "log": np.exp,
    "logit": lambda scores: np.tanh(scores / 2),  # The mean of labels -1 and 1.
}


class Likelihood(NamedTuple):
    """The dispersion of a loss that is a negative log-likelihood. No field has a default."""

    has_dispersion: bool  # Whether it is estimated; otherwise it is 1.
    can_overdisperse: bool  # Whether Pearson's statistic can contradict a dispersion of 1.
    uses_student_t: bool  # Under errors="model".


class Kink(NamedTuple):
    """A jump in the loss's derivative, whose expected curvature is a density of residuals."""

    quantile: float  # The quantile of the residuals at which the kink lies.
    half_width: float  # Of the parabola that rounds it, in units of the score.


class CompiledLoss:
    """The loss methods that are compiled into kernels."""

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        """Return the loss and its first and second derivatives with respect to `z`.

        `z` may be a SIMD vector, so a formula uses `where` instead of `if`.
        """
        raise NotImplementedError

    def solve_implicit(
        self, z: float, y: float, previous_derivative: float, step_size: float
    ) -> float:
        """Solve s = loss'(z - step_size * (s - previous_derivative)) for the derivative s.

        This is the implicit (proximal) update of dual coordinate ascent.
        """
        score = z
        _, derivative, curvature = self.compute_terms(score, y)
        residual = step_size * (derivative - previous_derivative)
        low, high = min(z, z - residual), max(z, z - residual)
        previous_step = math.inf
        # Safeguarded Newton's method: bisect when a step leaves the bracket or does not shrink.
        for _ in range(100):
            step = residual / (1.0 + step_size * curvature)
            if abs(residual) <= 0.1 * min(
                abs(score - z), step_size * abs(derivative - previous_derivative)
            ):
                break
            accept_newton = low <= score - step <= high and abs(step) < 0.9 * previous_step
            next_score = score - step if accept_newton else 0.5 * (low + high)
            if next_score == score:
                break
            score, previous_step = next_score, abs(next_score - score)
            _, derivative, curvature = self.compute_terms(score, y)
            residual = score - z + step_size * (derivative - previous_derivative)
            low, high = (low, score) if residual > 0.0 else (score, high)
        return derivative


class Loss(Setting, CompiledLoss):
    """Base class of losses: the compiled methods, and the properties that other code queries.

    A property that could make a result wrong has no default. A subclass that omits one raises
    TypeError when it is defined; `_list_required_names` has the rules.
    """

    link: ClassVar[Link]
    target_domain: ClassVar[TargetDomain]  # Labels are encoded as -1 and 1 for `compute_terms`.
    # Under "barrier", a few rows hold nearly all the curvature, which changes quickly.
    shape: ClassVar[Shape]
    convex: ClassVar[bool]
    # The loss of some rows decreases monotonically as |z| grows without bound.
    can_separate: ClassVar[bool]
    likelihood: ClassVar[Likelihood | None]  # If None, errors="model" gives the sandwich estimator.

    # Derived from `target_domain` and `link`.
    classifies: ClassVar[bool]
    log_link: ClassVar[bool]

    # Each of these defaults only disables a feature or an optimisation.
    # Enables `predict_proba`, proportions as targets, and a softmax for three or more classes.
    has_probabilities: ClassVar[bool] = False
    has_soft_labels: ClassVar[bool] = False  # Some targets lie strictly between -1 and 1.
    max_curvature: ClassVar[float | None] = None  # Over all scores and targets.
    # `compute_lower_bound` is only an estimate, and a loss below it indicates divergence.
    is_user_defined: ClassVar[bool] = False
    # The initial score, for a loss whose targets do not determine one.
    initial_score: float | None = None

    def __init_subclass__(cls) -> None:
        _check_declarations(cls)
        cls.classifies = cls.target_domain == "labels"
        cls.log_link = cls.link == "log"

    @property
    def quadratic(self) -> bool:
        return self.shape == "quadratic"

    @property
    def is_smooth(self) -> bool:
        return self.shape in ("quadratic", "smooth")

    @property
    def is_piecewise_quadratic(self) -> bool:
        return self.shape == "piecewise_quadratic"

    @property
    def is_piecewise_linear(self) -> bool:
        return self.shape == "piecewise_linear"

    @property
    def is_barrier(self) -> bool:
        return self.shape == "barrier"

    @property
    def supports_dual_ascent(self) -> bool:
        """Whether `solve_implicit` has a unique solution and finds it."""
        return self.convex

    def get_canonical_form(self) -> Loss:
        """Return the loss that implements this one, which differs at a limit of a parameter."""
        return self

    def find_invalid_targets(self, y: Array) -> tuple[Array, str] | None:
        """Return a mask of the targets outside `target_domain`, and a description of the domain."""
        if self.target_domain == "nonnegative":
            return y < 0, "zero or more"
        return (y <= 0, "positive") if self.target_domain == "positive" else None

    def compute_lower_bound(self, y: Array) -> Array | float:
        """Return each row's infimum of the loss over z. The deviance is measured from it."""
        raise NotImplementedError

    def get_kink(self) -> Kink | None:
        """Return the kink, sharp or rounded, that standard errors must smooth over."""
        return None

    def smooth_kinks(self, width: float) -> Loss:
        """Return this loss with any kink smoothed over an interval of `width` in z."""
        return self

    def estimate_at_residual(self, residual: float) -> float:
        """Estimate the loss at `residual`, for a robust loss; otherwise return infinity.

        A loss is robust here if outlying targets add only a constant to it.
        """
        return math.inf

    # The remaining methods define the family of a `likelihood`, as in statsmodels.

    def compute_mean(self, scores: Array) -> Array:
        """Apply the inverse link. The mean is in the units of the encoded targets."""
        return _INVERSE_LINKS[self.link](scores)

    def compute_variance(self, mean: Array) -> Array:
        """Return the variance function: the targets' variance at a dispersion of 1."""
        raise NotImplementedError

    def compute_information(self, scores: Array) -> Array:
        """Return the expected second derivative of the loss in the score."""
        raise NotImplementedError

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        """Return each row's log-likelihood plus loss / dispersion, per unit of weight."""
        raise NotImplementedError

    def get_likelihood_dispersion(self, mean_loss: float, estimate: float) -> float:
        """Return the dispersion at which the log-likelihood is reported."""
        return estimate


def _list_required_names(cls: type[Loss]) -> list[str]:
    """Return the attributes and methods that `cls` must define, given those that it has defined."""
    names = ["link", "target_domain", "shape", "convex", "can_separate", "likelihood"]
    names += ["compute_lower_bound"]
    if getattr(cls, "likelihood", None):
        names += ["compute_variance", "compute_information", "compute_log_normalizer"]
    if getattr(cls, "link", None) == "log":
        names += ["power"]  # Of the Tweedie deviance that the scikit-learn estimators score with.
    if getattr(cls, "shape", None) == "piecewise_quadratic":
        names += ["get_kink"]
    if getattr(cls, "shape", None) == "piecewise_linear":
        names += ["get_kink", "smooth_kinks", "solve_implicit"]
    is_residual_loss = getattr(cls, "target_domain", None) == "real"
    if is_residual_loss and getattr(cls, "shape", None) != "quadratic":
        names += ["estimate_at_residual"]  # Otherwise outlying targets loosen the tolerance.
    return names


def _check_declarations(cls: type[Loss]) -> None:
    """Raise TypeError if `cls` omits a declaration, or inherits one made for another formula."""
    for parent in cls.__mro__[1:]:
        formula = vars(parent).get("compute_terms", cls.compute_terms)
        if issubclass(parent, Loss) and formula is not cls.compute_terms:
            raise TypeError(
                f"{cls.__name__} overrides compute_terms, so the declarations of "
                f"{parent.__name__} do not apply to it; derive it from Loss"
            )
    missing_names = [
        name
        for name in _list_required_names(cls)
        if getattr(cls, name, NotImplemented) is getattr(Loss, name, NotImplemented)
    ]
    if missing_names:
        raise TypeError(f"the loss {cls.__name__} must define {', '.join(missing_names)}")
    for name, literal in ("link", Link), ("target_domain", TargetDomain), ("shape", Shape):
        if not isinstance(value := getattr(cls, name), property):
            checks.check_choice(f"{cls.__name__}.{name}", value, get_args(literal))
