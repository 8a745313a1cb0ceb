"""Prepares a dataset for a workflow: labels, groups, features and overlap with a model's training set."""
