"""Lung and heart segmentation, and the view check. Imports only the kernels, the decoders and NumPy."""
