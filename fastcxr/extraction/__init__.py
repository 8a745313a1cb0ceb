"""Extracts features into a store, with worker processes or Dask."""
