"""scikit-learn estimators. This needs scikit-learn: pip install 'fastgd[sklearn]'."""

from fastgd.sklearn.conventions import ConvergenceWarning
from fastgd.sklearn.linear import GDClassifier, GDRegressor
from fastgd.sklearn.mlp.estimators import MLPClassifier, MLPRegressor

__all__ = ["ConvergenceWarning", "GDClassifier", "GDRegressor", "MLPClassifier", "MLPRegressor"]

# Pickles then hold the public names, which outlast any move inside the package.
for _name in __all__:
    globals()[_name].__module__ = __name__
