# The largest absolute eigenvalue of a small symmetric matrix, for which a call to LAPACK costs more than the work.
#
# Householder reflections make the matrix tridiagonal. From above the spectrum, Laguerre's iteration on the
# characteristic polynomial then descends to the largest eigenvalue, cubically unless that is repeated.
#
# In    the lower triangle of a (size, size) matrix, which is overwritten; an upper bound of the result; size >= 2.
# Error About 1e-9 of a spectrum within [-1, 1].
from libc.math cimport copysign, sqrt

cdef enum:
    MAX_LAGUERRE_STEPS = 200

cdef struct Tridiagonal:
    Py_ssize_t size
    double* diagonal
    double* squares  # of the entry left of the diagonal; the first is 0


cdef double compute_spectral_radius(double* matrix, Py_ssize_t size, double upper_bound,
                                    double* scratch) noexcept nogil:
    """`scratch` holds 3 * size values."""
    cdef Tridiagonal reduced = Tridiagonal(size, scratch, scratch + size)
    reduce_to_tridiagonal(matrix, &reduced, scratch + 2 * size)
    cdef double radius = find_largest_eigenvalue(&reduced, 1, upper_bound)
    if compute_laguerre_step(&reduced, -1, radius) == 0:  # a negative eigenvalue is at least as large
        radius = find_largest_eigenvalue(&reduced, -1, upper_bound)
    return max(radius, 0.0)


cdef inline void reduce_to_tridiagonal(double* matrix, const Tridiagonal* reduced, double* product) noexcept nogil:
    cdef Py_ssize_t size = reduced.size, last, i, j
    cdef double* normal
    cdef double* row
    cdef double square, subdiagonal, scale, total, projection
    for last in range(size - 1, -1, -1):
        normal, square = matrix + last * size, 0
        for j in range(last):
            square += normal[j] * normal[j]
        reduced.diagonal[last], reduced.squares[last] = normal[last], square
        if last < 2 or square < 1e-60:
            continue
        # Apply I - scale * normal normal^T to both sides of the leading (last, last) block.
        subdiagonal = -copysign(sqrt(square), normal[last - 1])
        scale = 1 / (square - normal[last - 1] * subdiagonal)
        normal[last - 1] -= subdiagonal
        for i in range(last):
            row = matrix + i * size
            total = row[i] * normal[i]
            for j in range(i):
                total += row[j] * normal[j]
                product[j] += row[j] * normal[i]
            product[i] = total
        projection = 0
        for i in range(last):
            projection += product[i] * normal[i]
        for i in range(last):
            product[i] = scale * (product[i] - 0.5 * scale * projection * normal[i])
        for i in range(last):
            row = matrix + i * size
            for j in range(i + 1):
                row[j] -= product[i] * normal[j] + normal[i] * product[j]


cdef inline double find_largest_eigenvalue(const Tridiagonal* matrix, double sign, double x) noexcept nogil:
    """Return the largest eigenvalue of sign * matrix, given an upper bound `x`."""
    cdef double step
    cdef int _
    for _ in range(MAX_LAGUERRE_STEPS):
        step = compute_laguerre_step(matrix, sign, x)
        x -= step
        if step < 1e-10:
            break
    return x


cdef inline double compute_laguerre_step(const Tridiagonal* matrix, double sign, double x) noexcept nogil:
    """Return the step down from `x`, or 0 unless `x` exceeds every eigenvalue of sign * matrix.

    The polynomial is the product of the pivots of x I - sign * matrix, which are all positive above the spectrum.
    """
    cdef double pivot, ratio, inverse = 0, slope = 0, curvature = 0  # a pivot's derivatives, divided by the pivot
    cdef double first = 0, second = 0, degree = matrix.size  # the sums of 1 / (x - eigenvalue), and of its square
    cdef Py_ssize_t i
    for i in range(matrix.size):
        ratio = matrix.squares[i] * inverse
        pivot = x - sign * matrix.diagonal[i] - ratio
        if not pivot > 1e-15:
            return 0
        inverse = 1 / pivot
        curvature = ratio * (curvature - 2 * slope * slope) * inverse
        slope = (1 + ratio * slope) * inverse
        first += slope
        second += slope * slope - curvature
    return degree / (first + sqrt(max((degree - 1) * (degree * second - first * first), 0.0)))
