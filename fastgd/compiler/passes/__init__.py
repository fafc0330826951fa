"""Transformations from one IR graph to another."""
