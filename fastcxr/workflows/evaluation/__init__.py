"""Splits, baselines, subgroups and results, which several workflows share."""
