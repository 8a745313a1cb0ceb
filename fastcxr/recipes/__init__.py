"""Builds pipelines from recipe names and parameters."""
