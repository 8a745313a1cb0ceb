# The mean, and the means of the deviations' absolute values, squares, cubes and fourth powers, in float64.
#
# Two passes. The first sums differences to one of the values, which keeps a constant exact.
#
# In    float32 or float64 pixels, at least one.
# Out   five values.
from contract cimport FLOAT32, Image
from libc.math cimport fabs
from simd cimport DOUBLE_LANES, splat_double, sum_doubles, vabs_doubles, vd


cdef void compute_central_moments(const Image* image, double* out) noexcept nogil:
    if image.type == FLOAT32:
        compute_moments(<const float*>image.pixels, image.rows * image.columns, out)
    else:
        compute_moments(<const double*>image.pixels, image.rows * image.columns, out)


cdef inline void compute_moments(const real* values, Py_ssize_t n, double* out) noexcept nogil:
    cdef Py_ssize_t i, j, vectors = n // DOUBLE_LANES
    cdef vd d, centre = splat_double(values[0])
    cdef vd sums[5]
    cdef double deviation
    for j in range(5):
        sums[j] = splat_double(0)
        out[j] = 0
    for i in range(vectors):
        sums[0] += load_reals(values + i * DOUBLE_LANES) - centre
    for i in range(vectors * DOUBLE_LANES, n):
        out[0] += <double>values[i] - values[0]
    out[0] = values[0] + (out[0] + sum_doubles(sums[0])) / n
    centre = splat_double(out[0])
    for i in range(vectors):
        d = load_reals(values + i * DOUBLE_LANES) - centre
        sums[1] += vabs_doubles(d)
        sums[2] += d * d
        sums[3] += d * d * d
        sums[4] += d * d * (d * d)
    for i in range(vectors * DOUBLE_LANES, n):
        deviation = values[i] - out[0]
        out[1] += fabs(deviation)
        out[2] += deviation * deviation
        out[3] += deviation * deviation * deviation
        out[4] += deviation * deviation * (deviation * deviation)
    for j in range(1, 5):
        out[j] = (out[j] + sum_doubles(sums[j])) / n
