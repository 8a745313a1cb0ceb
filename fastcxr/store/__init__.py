"""Feature stores: Zarr groups of features with a row table."""
