# The filters behind pyradiomics' image types and its resampling. fastcxr/kernels/_image_filters.py and
# _interpolation.py derive their coefficients.
from contract cimport Image, Kernels, Recursion
from libc.math cimport ceil, floor, sqrt


def sum_shifted(source, const Py_ssize_t[::1] offsets, weights, out):
    """Write sum_t weights[t] * source[y].flat[x + offsets[t]] to `out`, which has at least 16 columns."""
    cdef const Kernels* kernels = active
    cdef Stack inputs = Stack(source), outputs = Stack(out), taps = Stack(weights[None])
    cdef Image row
    cdef Py_ssize_t y
    with nogil:
        for y in range(outputs.first.rows):
            row = inputs.get_rows(0, y, y + 1)
            row.columns = outputs.first.columns
            kernels.sum_shifted(&row, &offsets[0], taps.first.pixels, offsets.shape[0],
                                <void*>outputs.get_rows(0, y, y + 1).pixels)


def apply_recursions(image, int axis, const double[:, :, ::1] coefficients, float[:, ::1] out):
    """`coefficients`, of shape (2, 3, 4), has the layout of a causal and an anticausal Recursion."""
    cdef const Kernels* kernels = active
    cdef Stack stack = Stack(image)
    cdef Scratch scratch = get_thread_scratch(kernels.get_recursion_scratch_size(out.shape[axis]))
    with nogil:
        kernels.apply_recursions(<const Recursion*>&coefficients[0, 0, 0], &stack.first, axis, &out[0, 0],
                                 scratch.aligned)


def write_gradient_magnitude(const double[:, ::1] padded, double y_weight, double x_weight, float[:, ::1] out):
    """Write the norm of the weighted central differences. `padded` has a margin of one pixel."""
    cdef Py_ssize_t y, x, column_count = out.shape[1]
    cdef double dy, dx
    with nogil:
        for y in range(out.shape[0]):
            for x in range(column_count):
                dy = y_weight * padded[y + 2, x + 1] - y_weight * padded[y, x + 1]
                dx = x_weight * padded[y + 1, x + 2] - x_weight * padded[y + 1, x]
                out[y, x] = <float>sqrt(dx * dx + dy * dy)


def set_lbp_bit(const double[:, ::1] padded, Py_ssize_t margin, double dy, double dx, const double[::1] y_fractions,
                const double[::1] x_fractions, double bit, double[:, ::1] codes):
    """Add `bit` to the code of each pixel that does not exceed the bilinear interpolation at offset (dy, dx).

    The codes are float64, so that the compiler can vectorise the loops with SSE2.
    """
    cdef Py_ssize_t top = margin + <Py_ssize_t>floor(dy), bottom = margin + <Py_ssize_t>ceil(dy)
    cdef Py_ssize_t left = margin + <Py_ssize_t>floor(dx), y, x, column_count = codes.shape[1]
    cdef const double* fractions = &x_fractions[0]
    cdef const double* centres
    cdef const double* upper
    cdef const double* lower
    cdef double* out
    cdef double y_fraction, value
    cdef bint is_on_pixel = dy == floor(dy) and dx == floor(dx)
    with nogil:
        for y in range(codes.shape[0]):
            centres, upper, lower = &padded[y + margin, margin], &padded[y + top, left], &padded[y + bottom, left]
            out, y_fraction = &codes[y, 0], y_fractions[y]
            if is_on_pixel:
                for x in range(column_count):
                    out[x] += bit if upper[x] >= centres[x] else 0
                continue
            for x in range(column_count):
                value = ((1 - y_fraction) * ((1 - fractions[x]) * upper[x] + fractions[x] * upper[x + 1]) +
                         y_fraction * ((1 - fractions[x]) * lower[x] + fractions[x] * lower[x + 1]))
                out[x] += bit if value >= centres[x] else 0


def run_spline_recursions(double[:, ::1] values, double pole):
    """Filter the columns in place, forwards and then backwards. The first row already holds its causal value."""
    cdef Py_ssize_t y, x, last = values.shape[0] - 1, column_count = values.shape[1]
    with nogil:
        for y in range(1, last + 1):
            for x in range(column_count):
                values[y, x] += pole * values[y - 1, x]
        for x in range(column_count):
            values[last, x] = (pole / (pole * pole - 1)) * (pole * values[last - 1, x] + values[last, x])
        for y in range(last - 1, -1, -1):
            for x in range(column_count):
                values[y, x] = pole * (values[y + 1, x] - values[y, x])


def add_spline_terms(const double[:, ::1] coefficients, const Py_ssize_t[:, ::1] rows, const double[:, ::1] y_weights,
                     const Py_ssize_t[:, ::1] columns, const double[:, ::1] x_weights, double z_weight,
                     double[:, ::1] out):
    """Add the 4 × 4 weighted coefficients around each output. Indices and weights have shape (4, outputs)."""
    cdef Py_ssize_t y, x, i, j, column_count = out.shape[1]
    cdef const double* row
    cdef double y_weight, total
    with nogil:
        for y in range(out.shape[0]):
            for i in range(4):
                row, y_weight = &coefficients[rows[i, y], 0], y_weights[i, y]
                for x in range(column_count):
                    total = out[y, x]
                    for j in range(4):
                        total += x_weights[j, x] * y_weight * z_weight * row[columns[j, x]]
                    out[y, x] = total
