"""Metrics, confidence intervals and statistical tests."""
