"""Classifiers and regressors, their calibration and thresholds, and the training record of a model."""
