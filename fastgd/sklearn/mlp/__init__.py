"""`MLPClassifier` and `MLPRegressor`: scikit-learn estimators over `fastgd.train`."""
