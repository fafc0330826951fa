"""Standard errors and fit statistics of a linear model."""
