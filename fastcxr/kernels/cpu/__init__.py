"""The CPU back end: runs the native kernels on NumPy arrays, on the thread pool."""
