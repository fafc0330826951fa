"""The docstring sections that both estimators share."""

from collections.abc import Callable

from fastgd.api import docstrings

_SECTIONS = {
    "mlp_parameters": """\
hidden_layer_sizes : int or sequence of int, default=(100,)
    The number of units in each hidden layer.
activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
    The activation of the hidden layers.
solver : {"adam", "sgd", "lbfgs"}, default="adam"
    "adam" and "sgd" run `fastgd.train` on mini-batches, in float32. "lbfgs" runs
    `fastgd.minimize` on all the rows, and holds none out.
alpha : float, default=0.0001
    The L2 penalty on the weights of the scaled features. It is divided by `batch_size`, or by
    200 if that is "auto". Sparse features and embeddings get a weight decay of
    `min(alpha, 1)` instead.
dropout : float, default=0.0
    The probability of dropping a hidden unit in a training step.
batch_size : int or "auto", default="auto"
    Rows per update. "auto" chooses from the number of rows.
learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
    The schedule of `solver="sgd"`. "invscaling" divides the rate by `(1 + epoch) ** power_t`.
    "adaptive" divides it by 5 at each stall, until it is below 1e-6.
learning_rate_init : float or "auto", default="auto"
    With the default solver and stopping, "auto" derives the rate from the widths of the layers
    and the row count. Otherwise it is the automatic rate of `fastgd.train`.
    In `partial_fit` and under "invscaling", it is 0.001 for "adam" and 0.01 for "sgd".
power_t : float, default=0.5
    The exponent of "invscaling".
max_iter : int, default=1000
    The limit on epochs, or the `max_steps` of "lbfgs".
shuffle : bool, default=True
    Whether each epoch visits the rows in a new random order.
random_state : int, RandomState or None, default=None
    Seeds the initial weights, the held-out rows, the row order and dropout.
tol : float, default=0.0001
    The smallest change of the loss or score that counts as an improvement.
verbose : bool or int, default=False
    Whether to print each epoch's loss.
warm_start : bool, default=False
    Whether `fit` continues from `coefs_` and `intercepts_`, with the same scaling.
momentum : float, default=0.9
    The momentum of "sgd", in [0, 1).
nesterovs_momentum : bool, default=True
    Whether "sgd" uses Nesterov's momentum.
early_stopping : bool or "auto", default="auto"
    "auto" stops once the held-out loss stalls, and then trains briefly on all the rows at a
    decaying rate. Under 30 rows it acts like False, which stops once the training loss stalls.
    True stops once the held-out score stalls, and keeps the best epoch.
validation_fraction : float, default=0.1
    The fraction of the rows to hold out. On small data, "auto" holds out up to twice as many.
beta_1, beta_2 : float, default=0.9 and 0.999
    The decay factors of Adam's moments.
epsilon : float, default=1e-8
    The term in Adam's denominator.
n_iter_no_change : int, inf or "auto", default="auto"
    Training has stalled after more epochs than this without an improvement. "auto" waits longer
    on fewer rows, and also ignores improvements of a loss by under 1%.
max_fun : int, default=15000
    A second limit on the steps of "lbfgs".""",
    "mlp_attributes": """\
coefs_, intercepts_ : list of ndarray
    Each layer's weights and biases, in the units of X and y. `coefs_[0]` has a row for each
    numeric column and for each label of the other columns, in order; then one for each numeric
    column that had missing values.
loss_curve_ : list of float
    Each epoch's training loss, for the scaled target. "lbfgs" has none.
loss_, best_loss_ : float
    The last and the lowest training loss. The latter is None under `early_stopping=True`.
validation_scores_ : list of float or None
    The accuracy or R^2 of each epoch that held rows out.
best_validation_score_ : float or None
    Its maximum.
n_iter_ : int
    The epochs or steps of the last call.
t_ : int
    The number of rows that all epochs have visited.
n_layers_, n_outputs_, n_features_in_ : int
    The counts of layers (including the input), of output units and of the columns of X.
feature_names_in_ : ndarray of str
    The column names, if X had any.
out_activation_ : str
    "identity", "exp", "logistic" or "softmax".""",
    "mlp_X": """\
X : array-like, sparse matrix or table of shape (n_samples, n_features)
    The features. A table may have text and categorical columns, and is matched by column name.
    A missing value counts as the column's mean, or as a label of its own.""",
    "mlp_examples": """\
{mlp_X}
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The targets. For a classifier: labels, or a matrix of zeros and ones with a column per label.
sample_weight : array-like of shape (n_samples,), optional
    A non-negative weight for each row.""",
}


def fill_docstring[Documented: Callable[..., object]](documented: Documented) -> Documented:
    return docstrings.fill_docstring(documented, _SECTIONS)
