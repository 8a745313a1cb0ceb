"""Encoders of clinical covariates, and site harmonisation."""
