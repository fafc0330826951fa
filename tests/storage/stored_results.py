"""The objects, other than saved models, whose files and pickles tests/storage/released holds.

Only public names and classes of the standard library appear in them, so any release can build them.
"""

import calendar
import datetime
import difflib
import warnings
from functools import partial

import numpy as np
import pandas as pd

import fastgd
from fastgd import SGD, Batch, MiniBatch
from fastgd.sklearn import GDClassifier, GDRegressor

random = np.random.RandomState(1)  # Only this generator has a frozen stream.
X = random.normal(0, 1, (48, 3))
Y = X @ [1.0, -2.0, 0.5] + 0.3 + random.normal(0, 0.3, 48)
LABELS = np.array(["low", "mid", "high"], object)[np.argsort(np.argsort(Y + 2 * X[:, 2])) // 16]
TABLE = pd.DataFrame({"area": X[:, 0], "town": random.choice(["Ayr", "Éze", "Fife"], 48)})
TIMES = np.linspace(0, 4, 12)
CURVES = np.outer([2.0, 3.0, 4.0, 5.0], np.exp(-0.7 * TIMES)) + random.normal(0, 0.05, (4, 12))
CURVES_WITH_NAN = np.where(np.arange(4)[:, None] == 2, np.nan, CURVES)

RULES = {
    "plain": fastgd.Plain(),
    "momentum": fastgd.Momentum(beta=0.8),
    "nesterov": fastgd.Nesterov(beta=0.7),
    "adagrad": fastgd.Adagrad(eps=1e-6),
    "rmsprop": fastgd.RMSprop(beta=0.95, eps=1e-7),
    "adam": fastgd.Adam(beta1=0.8, beta2=0.99, eps=1e-6),
}
SCHEDULES = {
    "inverse_power": fastgd.InversePower(0.02, 0.6),
    "exponential_decay": fastgd.ExponentialDecay(0.02, 0.9),
    "step_decay": fastgd.StepDecay(0.02, 3, 0.4),
    "cosine_decay": fastgd.CosineDecay(0.02, 8, 0.001),
}


def compute_double_well(x):
    return (x[0] ** 2 - 1) ** 2 + 0.3 * x[0] + (x[1] - 0.5) ** 2


def compute_normal_loss(params):
    variance = np.exp(2 * params["log_std"])
    residuals = Y - X @ params["slopes"] - params["mean"]
    return np.sum(residuals**2) / (2 * variance) + Y.size * params["log_std"]


def compute_nested_loss(params):
    match, (vector, number) = params["match"], params[2]
    total = (match.a - 1) ** 2 + np.sum((match.b - 2) ** 2) + (match.size + 1) ** 2
    return total + np.sum((vector - 3) ** 2) + number**2 + params["w", 0][0][0] ** 2


def compute_decay(times, amplitude, rate):
    return amplitude * np.exp(-rate * times)


def compute_batch_loss(params, rows, targets):
    return np.mean((rows @ params["w"] + params["b"] - targets) ** 2)


def compute_layered_loss(params, rows, targets):
    (weights, bias), output = params
    predictions = output.size * np.tanh(rows @ weights + bias) @ output.a + output.b
    return np.mean((predictions - targets) ** 2)


def compute_quartic_loss(z, y):
    return (z - y) ** 4


def catch_divergence():
    try:
        fastgd.minimize(compute_double_well, [2.0, 0.0], method=Batch(5.0))
    except fastgd.DivergenceError as error:
        return error
    raise AssertionError("learning_rate=5.0 did not diverge")


NORMAL_START = {"mean": 0.0, "slopes": np.zeros(3), "log_std": 0.0}
NESTED_START = {
    "match": difflib.Match(0.0, np.zeros((2, 2)), 0.0),
    2: (np.zeros(2), 1.0),
    ("w", 0): [np.ones(1)],
}
minimize_well = partial(fastgd.minimize, compute_double_well)
fit_decay = partial(fastgd.curve_fit, compute_decay, TIMES, CURVES[0], [1.0, 1.0])
fit_decays = partial(fastgd.curve_fit_many, compute_decay, TIMES)
fit_path = partial(fastgd.fit_path, strengths=4)

# name: a function that returns the object
RESULTS = {
    "minimize": partial(minimize_well, [2.0, 0.0]),
    "minimize_scalar": partial(fastgd.minimize, lambda x: (x - 3) ** 2, 0.0),
    "minimize_starts": partial(minimize_well, [2.0, 0.0], starts=5, bounds=(-3, 3)),
    "minimize_run": lambda: minimize_well([2.0, 0.0], starts=5).runs[3],
    "minimize_budget": partial(minimize_well, [2.0, 0.0], tol=None, max_steps=2),
    "minimize_step_rule": partial(minimize_well, [2.0, 0.0], method=Batch(0.02), stop="step"),
    "minimize_thinned": partial(
        minimize_well, [2.0, 0.0], method=Batch(0.03), tol=None, max_steps=10_003
    ),
    "minimize_in_python": partial(fastgd.minimize, lambda x: float(repr(float(x[0]))) ** 2, [1.0]),
    "minimize_unbounded": partial(fastgd.minimize, lambda x: x[0] + x[1] ** 2, [1.0, 1.0]),
    "minimize_diverged_run": partial(
        minimize_well, starts=[[1.1, 0.0], [30.0, 0.0]], method=Batch(0.05, "momentum")
    ),
    "minimize_nested": partial(fastgd.minimize, compute_nested_loss, NESTED_START),
    "minimize_matrix": partial(fastgd.minimize, lambda w: (w[1, 2] - 1) ** 2, np.zeros((2, 3))),
    "minimize_errors": partial(
        fastgd.minimize, compute_normal_loss, NORMAL_START, errors="model", starts=3
    ),
    "maximize_errors": partial(
        fastgd.maximize,
        lambda params: -compute_normal_loss(params),
        NORMAL_START,
        errors="model",
        bounds={"mean": (0.0, 0.0)},
    ),
    "curve": fit_decay,
    "curve_starts": partial(fit_decay, starts=3, sigma=0.05, absolute_sigma=True),
    "curve_bounds": partial(fit_decay, bounds={"rate": (0.8, 2)}, loss=fastgd.Huber(0.1)),
    "curve_descent": partial(fit_decay, method=Batch(0.1, "adam"), tol=None, max_steps=9),
    "curves": partial(fit_decays, CURVES_WITH_NAN, [1.0, 1.0]),
    "curves_budget": partial(fit_decays, CURVES, [1.0, 1.0], tol=None, max_steps=1),
    "curves_row": lambda: fit_decays(CURVES, [1.0, 1.0])[3],
    "path": partial(fit_path, X, Y),
    "path_cv": partial(fit_path, X, Y, cv=3, l1_ratio=0.5, bounds=(-1, 1)),
    "path_table": partial(fit_path, TABLE, LABELS, loss="logistic", cv=3, strengths=[0.01, 0.1]),
    "path_user_loss": partial(fit_path, X, Y, loss=compute_quartic_loss, l1_ratio=0.0),
}

LINEAR_START = {"w": np.zeros(3), "b": 0.0}
LAYERED_START = [
    (random.normal(0, 0.5, (3, 2)), np.zeros(2)),
    difflib.Match(random.normal(0, 0.5, 2), 0.0, np.float32(1)),
]
FLOAT32_START = {"w": np.zeros(3, np.float32), "b": np.float32(0)}

# name: train's arguments
TRAINING = {
    f"train_{prefix}_{name}": {"method": descent(learning_rate=0.02, rule=rule)}
    for prefix, descent in {"minibatch": partial(MiniBatch, 16), "batch": Batch}.items()
    for name, rule in RULES.items()
}
TRAINING |= {
    f"train_{name}": {"method": SGD(schedule, average=True)} for name, schedule in SCHEDULES.items()
}
TRAINING |= {
    "train_auto": {},
    "train_auto_checkpoints": {"max_epochs": 1200},
    "train_auto_batch": {"method": "batch"},
    "train_auto_minibatch": {"method": "minibatch"},
    "train_sum": {"method": MiniBatch(16, 0.001, reduction="sum", shuffle=False)},
    "train_validation": {"method": MiniBatch(16, 0.3, "adam"), "validation": 0.25},
    "train_batch_validation": {"method": Batch(0.1), "validation": (X[:9], Y[:9])},
    "train_bounds": {"method": MiniBatch(16, 0.1, "adam"), "bounds": (-0.5, 0.5)},
    "train_chunks": {"method": MiniBatch(16, 0.1), "data": [(X[:20], Y[:20]), (X[20:], Y[20:])]},
    "train_float32": {"method": MiniBatch(16, 0.1, "adam"), "params": FLOAT32_START},
    "train_nested": {
        "method": MiniBatch(16, 0.1, "adam"),
        "loss": compute_layered_loss,
        "params": LAYERED_START,
    },
}


def run_training(name, previous=None):
    """Train the case `name`, or resume it from the result `previous`."""
    arguments = {"loss": compute_batch_loss, "params": LINEAR_START, "data": (X, Y)}
    arguments |= {"tol": None, "max_epochs": 5, "seed": 3} | TRAINING[name]
    return fastgd.train(**arguments | ({} if previous is None else {"params": previous}))


RESULTS |= {name: partial(run_training, name) for name in TRAINING}

DAYS = np.array([calendar.MONDAY, calendar.FRIDAY], object)[(Y > 0).astype(int)]
fit_classifier = partial(fastgd.fit, X, loss="logistic", l2=0.1)

# These have no `save`, or hold an instance of a class that `save` rejects.
PICKLE_ONLY = {
    "runs": lambda: minimize_well([2.0, 0.0], starts=3).runs,
    "minimize_object_keys": partial(
        fastgd.minimize,
        lambda x: (x[calendar.MAY] - 1) ** 2 + x[datetime.date(2020, 1, 2)] ** 2,
        {calendar.MAY: 0.0, datetime.date(2020, 1, 2): 1.0},
    ),
    "path_object_labels": partial(fit_path, X, DAYS, loss="logistic"),
    "model": partial(fastgd.fit, TABLE, Y, errors="robust"),
    "model_object_labels": partial(fit_classifier, DAYS),
    "regressor": lambda: GDRegressor(fastgd.Huber(2.0), l2=0.1).fit(TABLE, Y),
    "regressor_offset": lambda: GDRegressor(method=SGD(0.01, "adam"), tol=None, max_epochs=3).fit(
        X, Y, offset=Y / 2
    ),
    "regressor_stream": lambda: GDRegressor(l2=0.01).partial_fit(X, Y),
    "regressor_unfitted": partial(GDRegressor, learning_rate=SCHEDULES["step_decay"]),
    "classifier": lambda: GDClassifier(l2=0.1).fit(TABLE, LABELS),
    "summary": lambda: fastgd.fit(X, Y, errors="model").summary(),
    "history": lambda: minimize_well([2.0, 0.0]).history,
    "divergence": catch_divergence,
    "losses": lambda: [
        *(fastgd.Huber(0.4), fastgd.Quantile(0.3), fastgd.Tweedie(1.3)),
        *(fit_classifier(Y > 0, loss=loss).loss for loss in ("logistic", "hinge", "squared_hinge")),
        *(
            fastgd.fit(X, np.exp(Y), loss=loss).loss
            for loss in ("squared", "poisson", "gamma", compute_quartic_loss)
        ),
    ],
    "settings": lambda: [
        *RULES.values(),
        *SCHEDULES.values(),
        Batch(0.1, "momentum", "sum"),
        MiniBatch(8, SCHEDULES["step_decay"], RULES["adam"], shuffle=False),
        SGD(average=True),
    ],
}


def build_object(name):
    """Return a fresh instance of the case `name`. Some cases warn on purpose."""
    with warnings.catch_warnings(action="ignore"):
        return (RESULTS | PICKLE_ONLY)[name]()


def describe_parameters(value):
    """Return the containers, keys, dtypes and numbers of `value`, in JSON's types."""
    if isinstance(value, dict):
        return {repr(key): describe_parameters(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(describe_parameters, value)]
    if value is None:
        return None
    return [type(value).__name__, str(np.asarray(value).dtype), np.asarray(value).tolist()]


def describe_history(history):
    return describe_parameters([history.step, history.loss, history.validation, history.x])


def describe_summary(summary):
    columns = summary.estimate, summary.stderr, summary.p_value, summary.low, summary.high
    figures = summary.log_likelihood, summary.aic, summary.deviance, summary.dispersion
    return {
        "names": summary.names.tolist(),
        "notes": summary.notes,
        "columns": describe_parameters(columns),
        "figures": [*figures, summary.degrees_of_freedom],
        "last_name_is_printed": summary.names[-1] in repr(summary),
    }


def describe_report(report):
    return {
        "objective": report.objective,
        "status": report.status,
        "converged": report.converged,
        "message": report.message,
        "method": report.method,
        "gap": report.gap,
        "gap_is_bound": report.gap_is_bound,
        "history": describe_history(report.history),
        "summary": None if report.covariance is None else describe_summary(report.summary()),
        "covariance": describe_parameters(report.covariance),
        "text": str(report),
    }


def describe_runs(runs):
    """Describe up to about six of `runs`, evenly spaced."""
    return [len(runs), *(describe_object(runs[i]) for i in range(0, len(runs), 1 + len(runs) // 6))]


def describe_model(model):
    rows = X if model.feature_names is None else TABLE
    return (
        describe_report(model)
        | {
            "weights": describe_parameters([model.coef, model.intercept, model.l1, model.l2]),
            "classes": None if model.classes is None else list(map(repr, model.classes.tolist())),
            "feature_names": model.feature_names,
            "epochs": model.epochs,
            "text": str(model).splitlines()[1:],  # The first line names the loss's internal class.
            "scores": model.decision_function(
                rows[:4], 0 if model.coef.ndim == 1 else None
            ).tolist(),
        }
    )


def describe_path(path):
    arrays = [path.strengths, path.coef, path.intercept, path.objective, path.converged]
    has_cv = path.cv_loss is not None
    return {
        "arrays": describe_parameters([*arrays, path.cv_loss, path.cv_error]),
        "choices": [describe_model(path.best), describe_model(path.simplest)] if has_cv else None,
        "models": describe_runs(path),
        "text": str(path),
    }


def describe_estimator(estimator):
    parameters = estimator.get_params()
    description = {name: repr(parameters[name]) for name in ("loss", "l2", "method", "rule")}
    if hasattr(estimator, "n_features_in_"):
        description["model"] = describe_model(estimator.model_)
        description["coef"] = estimator.coef_.tolist()
        rows = TABLE if hasattr(estimator, "feature_names_in_") else X
        try:
            description["predictions"] = estimator.predict(rows[:4]).tolist()
        except ValueError as error:
            description["requires_offset"] = "offset" in str(error)
    return description


def describe_setting(setting):
    """Return its repr. A loss of an internal class is identified by the objective of a fit."""
    if type(setting).__name__ in fastgd.__all__:
        return repr(setting)
    if compute_quartic_loss.__name__ in repr(setting):
        return "user loss"
    targets = Y > 0 if setting.classifies else np.exp(Y)
    return round(fastgd.fit(X, targets, loss=setting, l2=0.1).objective, 3)


def describe_object(value):
    """Return everything that a user can read from `value`, in JSON's types."""
    match value:
        case fastgd.Result():
            return describe_report(value) | {
                "type": type(value).__name__,
                "x": describe_parameters(value.x),
                "steps": value.steps,
                "compiled": value.compiled,
                "runs": describe_runs(value.runs),
            }
        case fastgd.CurveFits():
            arrays = [value.x, value.objective, value.covariance, value.steps, value.converged]
            return {
                "arrays": describe_parameters(arrays),
                "status": value.status.tolist(),
                "compiled": value.compiled,
                "rows": describe_runs(value),
                "text": str(value),
            }
        case fastgd.PenaltyPath():
            return describe_path(value)
        case fastgd.Model():
            return describe_model(value)
        case GDRegressor() | GDClassifier():
            return describe_estimator(value)
        case fastgd.Summary():
            return describe_summary(value)
        case fastgd.History():
            return describe_history(value)
        case fastgd.DivergenceError():
            return [str(value), value.rate, describe_object(value.result)]
        case list():
            return list(map(describe_setting, value))
    return describe_runs(value)


def describe_resumed(name, previous):
    """Describe what training continues to from `previous`, or return None if it cannot resume."""
    if name == "regressor_stream":
        return previous.partial_fit(X, Y).coef_.tolist()
    if name not in TRAINING:
        return None
    resumed = run_training(name, previous)
    return [describe_parameters(resumed.x), resumed.steps, resumed.history.loss[-5:].tolist()]
