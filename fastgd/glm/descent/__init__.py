"""Batch, stochastic and online gradient descent on a linear model."""
