"""The numpydoc text that several public functions and classes share."""

import inspect
import re
from collections.abc import Callable, Mapping

_SECTIONS = {
    "training_data": """\
X : array-like, sparse matrix, table, Dask collection or iterable
    Unscaled features, rows x columns. It may be a memory map, or a pandas, Polars or Arrow table.
    Without `y`, a re-iterable of `(X, y)` chunks.
y : array-like of shape (n_samples,), optional
    Targets or labels. The logistic loss also takes proportions of successes.""",
    "linear_loss": """\
loss : str, Huber, Quantile, Tweedie or callable, default="squared"
    "squared", "logistic", "hinge", "squared_hinge", "poisson", "gamma", a loss object, or a
    function of one score and one target.""",
    "penalties": """\
l2, l1 : float, array-like, dict or "cv", default=0.0
    Penalty strengths on the mean loss: one value, one per feature, or a dict by column name.
    "cv" chooses the strength by five-fold cross-validation.
penalty_factor : float, array-like, dict, "std" or "adjusted_std", optional
    Multiplies `l1`, and its square multiplies `l2`. "std" is each feature's standard deviation.
    The default is 1, or with "cv" it is "adjusted_std", as in `fastgd.fit_path`.""",
    "weight_bounds": """\
bounds : tuple or dict, optional
    `(lower, upper)` on the weights, each one number, one per feature, or a dict by column name;
    or a dict of such pairs.""",
    "row_options": """\
sample_weight : float, array-like or str, optional
    Row weights: 3 equals three copies of the row, and 0 omits it. A string names a column of X,
    which is then not a feature.
class_weight : dict or "balanced", optional
    Factors on the row weights, by label.
offset : float, array-like or str, optional
    Added to each row's score. A string names a column of X, which is then not a feature.""",
    "weight_kind": """\
weight_kind : {"auto", "frequency", "precision"}, default="auto"
    Whether standard errors read a `sample_weight` of 3 as three rows, or as one row of a third
    of the variance. "auto" is "frequency" if every weight is an integer. A class weight is never
    a frequency.""",
    "fit_intercept": """\
fit_intercept : bool, default=True
    Whether the model has an intercept. It is never penalised.""",
    "initialization": """\
standardize : bool, default=True
    Whether to descend on standardised features. The optimum is the same.
init : array-like or Model, optional
    The initial `[intercept, *coef]`, or a model to resume.""",
    "seed": """\
seed : int, default=0
    Seeds all randomness: shuffles, held-out rows and random starts.""",
    "threads": """\
threads : int, optional
    The thread count; by default one per core. The result does not depend on it.""",
    "stop": """\
stop : {"optimum", "step", "loss"}, default="optimum"
    What `tol` bounds: the distance from the optimum, the step, or the decrease in the loss.""",
    "tol": """\
tol : float, "auto" or None, default="auto"
    The relative tolerance. None runs until the iteration or time limit, without a warning.""",
    "max_epochs": """\
max_epochs : int, optional
    The limit on epochs.""",
    "max_steps": """\
max_steps : int, optional
    The limit on the steps of each run, or on the epochs of a stochastic method.""",
    "max_time": """\
max_time : float, optional
    The time limit, in seconds.""",
    "linear_monitoring": """\
validation : float or tuple, optional
    A fraction of the rows, or `(X, y)`, for early stopping at the best weights.
callback : callable, optional
    Called with a `State` after each epoch. Returning True ends the run.""",
    "step_callback": """\
callback : callable, optional
    Called with a `Step` after each step or epoch. Returning True ends the run.""",
    "progress": """\
progress : bool or "auto", default="auto"
    Whether to show a progress bar. "auto" shows one after a second, in a terminal or notebook.""",
    "estimator_parameters": """\
{penalties}
{weight_bounds}
sample_weight : str, optional
    The column of X that holds row weights. Pass values to `fit` instead.
class_weight : dict or "balanced", optional
    Factors on the row weights, by label. Only for `GDClassifier`.
offset : str, optional
    The column of X that is added to the scores. Pass values to `fit` instead.
errors : {"model", "robust"}, optional
    The standard errors to compute, for `model_.summary()`.
clusters : str or list of str, optional
    The one or two columns of X that hold cluster labels, for cluster-robust errors.
{weight_kind}
{fit_intercept}
method : str, Batch, MiniBatch or SGD, default="auto"
    "auto", "newton", "lbfgs", "dual", "batch", "minibatch" or "sgd". Under "auto", setting
    `batch_size` selects "minibatch", and setting `learning_rate` or `rule` selects "sgd".
learning_rate : float, schedule, callable or "auto", default="auto"
    The step size of a descent method.
batch_size : int, optional
    The rows per update of "minibatch".
rule : str or rule, default="plain"
    The update rule of a descent method, such as "adam" or `Momentum(0.9)`.
{initialization}
{seed}
{threads}
{stop}
{tol}
{max_epochs}
{max_time}
{linear_monitoring}
{progress}""",
    "estimator_attributes": """\
model_ : Model
    The fitted model, with its status, history and `summary()`.
n_iter_ : int
    The number of epochs, at least 1.
n_features_in_ : int
    The number of columns of X.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The column names, if X was a table whose names are all strings.""",
    "X": """\
X : array-like, sparse matrix or table of shape (n_samples, n_features)
    Unscaled features. A table's columns are matched by name, and may be categorical.""",
    "y": """\
y : array-like of shape (n_samples,) or (n_samples, n_targets)
    Targets or labels.""",
    "sample_weight": """\
sample_weight : float or array-like of shape (n_samples,), optional
    Row weights. The default is the column that the parameter `sample_weight` names, if any.""",
    "offset": """\
offset : float or array-like of shape (n_samples,) or (n_samples, n_classes), optional
    Added to the scores. Required once the estimator has been fitted with offset values.""",
    "prediction_input": """\
X : array-like, sparse matrix, table or Dask collection
    Unscaled features. A table's columns are matched by name. A category that was not in the
    training rows gets the mean score of its column. A Dask collection gives a lazy Dask array.
offset : float, array-like or str, optional
    Added to the scores. If the model's offset is a column, the default reads it from X.""",
    "function": """\
f : callable
    `f(x, *args)`, which returns one number, in plain Python and NumPy.""",
    "args": """\
args : tuple, default=()
    Extra arguments of `f`.""",
    "point": """\
x : float, array-like, or nested dicts, lists and tuples of them
    The point at which to differentiate.""",
    "variable_bounds": """\
bounds : tuple, list or dict, optional
    `(lower, upper)`, each one number or one per variable; or a pair for each variable, in a list
    or by name. Equal bounds fix a variable.""",
    "starts": """\
starts : int or array-like, optional
    One start per row; or a count of starts: the initial point, and random ones within `bounds`
    or else around it.""",
    "run_options": """\
{max_steps}
{stop}
{tol}
{max_time}
{seed}
{threads}
{step_callback}
{progress}""",
    "minimize_parameters": """\
{function}
x0 : float, array-like, or nested dicts, lists and tuples of them, optional
    The initial point. Required unless `starts` holds the points.
grad : callable, optional
    The gradient, `grad(x, *args)`. It is checked against `f`, and replaces finite differences if
    `f` cannot be traced.
{args}
{variable_bounds}
constraints : LinearConstraint, NonlinearConstraint, dict, or a list of them, optional
    As in SciPy. A dict has "type" ("eq" for `fun(x, *args) == 0`, or "ineq" for `>= 0`), "fun",
    and optionally "jac" and "args". Functions receive x in the structure of `x0`, and are traced
    like `f`; `A` multiplies the flattened x. The start need not be feasible.
{starts}
errors : {"model"}, optional
    Computes `covariance`, with `f` as a negative log-likelihood in `minimize`, and as a
    log-likelihood in `maximize`.
method : str or Batch, default="auto"
    "auto" (which is "lbfgs"), "batch", or a `Batch`. With `constraints`, only "auto" (SQP).
{run_options}""",
    "curve": """\
f : callable
    The model `f(xdata, *params)`, in plain Python and NumPy.
xdata : object
    The first argument of `f`: a vector, predictors x points, or any other object.""",
    "curve_loss": """\
loss : "squared" or Huber, default="squared"
    The loss on the residuals. The `delta` of `Huber` is in units of `sigma`.""",
    "absolute_sigma": """\
absolute_sigma : bool, default=False
    Whether `sigma` is exact. Otherwise `covariance` is scaled by the residual variance.""",
    "interrupt": """\
KeyboardInterrupt
    On Ctrl-C. Its `result` is the work so far, or None if there is none.""",
    "run_errors": """\
DivergenceError
    If the objective diverges under the given learning rate.
{interrupt}""",
    "setup_timeout": """\
TimeoutError
    If the first passes over chunks exceed `max_time`, before a model exists.""",
    "report": """\
objective : float
    The objective at the returned point.
status : str
    "converged", "budget", "timeout", "stopped", "stationary", "unbounded", "infeasible" or
    "diverged".
converged : bool
    Whether `status` is "converged".
message : str
    Why the run ended.
method : str
    The method that ran.
history : History
    The objective over the run.
gap : float or None
    The distance of `objective` from the optimum, if the stopping rule measured it.
gap_is_bound : bool
    Whether `gap` is a duality bound rather than an estimate.""",
}


def _expand_sections(text: str, sections: Mapping[str, str]) -> str:
    return re.sub(
        r"(?m)^\{(\w+)\}$", lambda match: _expand_sections(sections[match[1]], sections), text
    )


def fill_docstring[Documented: Callable[..., object]](
    documented: Documented, sections: Mapping[str, str] = _SECTIONS
) -> Documented:
    """Replace each line `{name}` in a docstring by that shared section."""
    if documented.__doc__:  # It is None under -OO.
        documented.__doc__ = _expand_sections(inspect.cleandoc(documented.__doc__), sections)
    return documented
