"""The programs that the solvers call: a graph around a trace, and its calling convention."""
