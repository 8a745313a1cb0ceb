"""Saving and loading of model files, and migrations from earlier formats."""
