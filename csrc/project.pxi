# Projection on a few directions.
#
#   out[i, j] = x[i] . directions[j]
#
# BLAS packs x before it multiplies, which for so few directions costs more than the product. Here x is read once, in
# place, four rows against up to three directions at a time.
#
# In    x (n, d), directions (k, d): row-major. NaN and infinity in x reach the output.
# Error (RUN / lanes + 6) * epsilon * sum |x_i * direction_j|: runs of RUN values are added up in float64.
from simd cimport (
    DOUBLE_LANES,
    LANES,
    doubles_in_register,
    in_register,
    load,
    load_doubles,
    prefetch,
    splat,
    splat_double,
    sum_doubles,
    sum_lanes,
    vd,
    vf,
)

cdef enum:
    RUN = 4096
    PREFETCH_BYTES = 1536  # bytes


cdef void project32(const float* x, Py_ssize_t n, Py_ssize_t d, const float* directions, Py_ssize_t k,
                    float* out) noexcept nogil:
    project(x, n, d, directions, k, out)


cdef void project64(const double* x, Py_ssize_t n, Py_ssize_t d, const double* directions, Py_ssize_t k,
                    double* out) noexcept nogil:
    project(x, n, d, directions, k, out)


cdef inline void project(const real* x, Py_ssize_t n, Py_ssize_t d, const real* directions, Py_ssize_t k,
                         real* out) noexcept nogil:
    cdef const real* rows[4]
    cdef const real* columns[3]
    cdef double totals[12]
    cdef Py_ssize_t top, left, i, j
    for top in range(0, n, 4):
        # Past the last row or direction the last one is repeated, so every product takes the same path.
        for i in range(4):
            rows[i] = x + min(top + i, n - 1) * d
        for left in range(0, k, 3):
            for j in range(3):
                columns[j] = directions + min(left + j, k - 1) * d
            if k == 1:
                multiply_tile(rows, columns, 1, d, totals)
            else:
                multiply_tile(rows, columns, 3, d, totals)
            for i in range(min(4, n - top)):
                for j in range(min(3, k - left)):
                    out[(top + i) * k + left + j] = <real>totals[3 * i + j]


cdef inline void multiply_tile(const real** rows, const real** columns, int width, Py_ssize_t d,
                               double* totals) noexcept nogil:
    cdef Py_ssize_t lanes = LANES if real is float else DOUBLE_LANES
    cdef Py_ssize_t vectorised_length = d - d % lanes, offset = 0, stop, i, j
    cdef vf floats[12]
    cdef vd doubles[12]
    cdef vf row
    cdef vd wide_row
    for i in range(12):
        totals[i] = 0
    while offset < vectorised_length:
        stop = min(offset + RUN, vectorised_length)
        for i in range(12):
            floats[i] = splat(0)
            doubles[i] = splat_double(0)
        while offset < stop:
            for i in range(4):
                if LANES >= 8:
                    prefetch(<const char*>(rows[i] + offset) + PREFETCH_BYTES)
                if real is float:
                    row = in_register(load(rows[i] + offset))
                    for j in range(width):
                        floats[3 * i + j] += row * load(columns[j] + offset)
                else:
                    wide_row = doubles_in_register(load_doubles(rows[i] + offset))
                    for j in range(width):
                        doubles[3 * i + j] += wide_row * load_doubles(columns[j] + offset)
            offset += lanes
        for i in range(4):
            for j in range(width):
                totals[3 * i + j] += sum_lanes(floats[3 * i + j]) if real is float else sum_doubles(doubles[3 * i + j])
    for offset in range(vectorised_length, d):
        for i in range(4):
            for j in range(width):
                totals[3 * i + j] += <double>rows[i][offset] * columns[j][offset]
