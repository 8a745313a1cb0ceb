"""Reads table files and DataFrames as text."""
