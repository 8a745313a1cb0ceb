"""Gram and scatter matrices, and solvers."""
