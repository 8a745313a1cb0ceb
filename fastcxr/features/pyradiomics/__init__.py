"""A replacement for the feature extractor of pyradiomics, for 2-D images and single slices."""
