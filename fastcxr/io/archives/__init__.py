"""Reads tar and zip archives without extracting them to disk."""
