"""An example of a package that builds on fastcxr's kernels."""
