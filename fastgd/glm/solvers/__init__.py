"""Second-order, dual and path solvers for the optimum of a linear model."""
