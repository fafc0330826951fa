"""Linear models: the design matrix, the objective and its convergence test."""
