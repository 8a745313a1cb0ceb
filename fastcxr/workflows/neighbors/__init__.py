"""Finds the nearest images in a feature store. Stored queries need neither scikit-learn nor pandas."""
