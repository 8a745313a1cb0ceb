"""Checks that Cython, Numba and plain Python get the same results."""

import numpy as np

import fastcxr
from downstream import with_cython, with_numba

rng = np.random.default_rng(0)
arguments = fastcxr.draw_phantom(), rng.random((50, 64), np.float32), rng.random((3, 20_736), np.float32)
for isa in fastcxr.kernels.available_isas():
    fastcxr.kernels.use_isa(isa)
    for compute_features in (with_cython.compute_features, with_numba.compute_features):
        np.testing.assert_equal(compute_features(*arguments), with_numba.compute_features.py_func(*arguments))
print("Cython, Numba and Python agree.")
