from contract cimport Kernels, Stencil


def apply_stencil(const float[:, ::1] padded, Py_ssize_t top, Py_ssize_t left, const Py_ssize_t[::1] offsets,
                  const float[::1] weights, int parity, float[:, ::1] out):
    """Filter the part of `padded` that starts at (top, left) and has the shape of `out`, 16 columns or more."""
    cdef const Kernels* kernels = active
    cdef Stencil stencil = Stencil(weights.shape[0], &offsets[0], &weights[0], parity)
    cdef Py_ssize_t y
    with nogil:
        for y in range(out.shape[0]):
            kernels.apply_stencil(&stencil, &padded[top + y, left], out.shape[1], &out[y, 0])
