"""Minimising a user's function, and fitting a user's curve."""
