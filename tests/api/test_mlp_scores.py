"""With defaults, the MLP estimators score at least as well as scikit-learn's on raw real data."""

import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from fastgd.sklearn import MLPClassifier, MLPRegressor
from tests.fixtures import datasets, mlp_tables
from tests.support import requires_datasets

# Of scikit-learn's MLPClassifier(random_state=0) on the same split, which takes too long to fit.
SKLEARN_SMS_ACCURACY = 0.9828
SMS_MARGIN = 0.0035  # The standard error of that accuracy.

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Stochastic Optimizer", "ignore::fastgd.DataWarning"),
]


@pytest.mark.parametrize("name", ["digits", "attrition", "concrete", "boston", "diabetes"])
def test_mean_score_is_at_least_sklearns(name):
    estimator_class = MLPClassifier if name in mlp_tables.CLASSIFICATION_TABLES else MLPRegressor
    differences = []
    for seed in range(3):
        X, X_test, y, y_test = mlp_tables.split_table(name, seed)
        estimators = (
            estimator_class(random_state=seed),
            mlp_tables.make_sklearn_pipeline(name, seed),
        )
        score, expected = (e.fit(X, y).score(X_test, y_test) for e in estimators)
        differences.append(score - expected)
    assert np.mean(differences) >= 0


@requires_datasets
def test_sparse_text_accuracy_is_near_sklearns():
    X, X_test, y, y_test = train_test_split(*datasets.load_dataset("sms"), random_state=0)
    accuracy = MLPClassifier(random_state=0).fit(X, y).score(X_test, y_test)
    assert accuracy >= SKLEARN_SMS_ACCURACY - SMS_MARGIN
