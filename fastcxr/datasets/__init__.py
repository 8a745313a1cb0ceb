"""Datasets: image paths with their labels, patients and metadata."""
