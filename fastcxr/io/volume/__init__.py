"""Single-slice NRRD, NIfTI and MetaImage files."""
