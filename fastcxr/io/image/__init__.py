"""Decoders for raster image formats, and the types that all decoders share."""
