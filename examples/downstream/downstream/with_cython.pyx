# cython: boundscheck=False
from fastcxr.kernels cimport capi
from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np


def compute_features(const uint8_t[:, ::1] image, const float[:, ::1] words, const float[:, ::1] directions):
    """Return an image's mean, its HoG projected on some directions, and the word of each SURF descriptor."""
    cdef Py_ssize_t rows = image.shape[0], columns = image.shape[1]
    cdef int32_t width = 32
    cdef capi.Plan hog_plan = capi.hog_plan(rows, columns, capi.UINT8, 16, 2, 9, capi.DALAL_TRIGGS)
    cdef capi.Plan surf_plan = capi.surf_plan(rows, columns, capi.UINT8, 8, &width, 1)
    cdef Py_ssize_t length = capi.output_length(hog_plan), count = capi.output_length(surf_plan) // 64
    if not (length and count and directions.shape[1] == length and words.shape[1] == 64):
        raise ValueError("the image is too small, or the words or directions have the wrong length")

    cdef float[::1] features = np.empty(length, np.float32), descriptors = np.empty(64 * count, np.float32)
    cdef float[::1] projected = np.empty(len(directions), np.float32)
    cdef int32_t[::1] labels = np.empty(count, np.int32)
    cdef int64_t[:, ::1] sums = np.empty((rows + 1, columns + 1), np.int64)
    cdef int status
    with nogil:
        status = (
            capi.integral_image(&image[0, 0], capi.UINT8, rows, columns, &sums[0, 0])
            or capi.hog(hog_plan, &image[0, 0], &features[0])
            or capi.project(&features[0], 1, &directions[0, 0], directions.shape[0], length, &projected[0])
            or capi.grid_surf(surf_plan, &image[0, 0], &descriptors[0])
            or capi.assign_words(&descriptors[0], count, &words[0, 0], words.shape[0], 64, &labels[0])
        )
    if status != capi.OK:
        raise ValueError(f"a kernel failed with status {status}")
    return sums[rows, columns] / <double>(rows * columns), np.asarray(projected), np.asarray(labels)
