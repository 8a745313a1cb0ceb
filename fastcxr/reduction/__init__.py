"""Dimensionality reduction and feature selection."""
