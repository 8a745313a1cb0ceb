# Small dense operations for the perceptual hash, for which a BLAS call would need the GIL or its own threads.
from simd cimport LANES, load, splat, store, vf, vmax, vmin

cdef enum:
    PRODUCT_TILE_ROWS = 4
    PRODUCT_TILE_VECTORS = 2


cdef void multiply_matrices(const float* left, const float* right, Py_ssize_t rows, Py_ssize_t inner,
                            Py_ssize_t columns, float* out) noexcept nogil:
    """out (rows, columns) = left (rows, inner) . right (inner, columns). 4 divides rows, and 32 divides columns."""
    cdef vf sums[PRODUCT_TILE_ROWS][PRODUCT_TILE_VECTORS]
    cdef Py_ssize_t row_tile, column_tile, row, column, i, j, k
    for row_tile in range(rows // PRODUCT_TILE_ROWS):
        for column_tile in range(columns // (PRODUCT_TILE_VECTORS * LANES)):
            row, column = row_tile * PRODUCT_TILE_ROWS, column_tile * PRODUCT_TILE_VECTORS * LANES
            for i in range(PRODUCT_TILE_ROWS):
                for j in range(PRODUCT_TILE_VECTORS):
                    sums[i][j] = splat(0)
            for k in range(inner):
                for i in range(PRODUCT_TILE_ROWS):
                    for j in range(PRODUCT_TILE_VECTORS):
                        sums[i][j] = sums[i][j] + (splat(left[(row + i) * inner + k]) *
                                                   load(right + k * columns + column + j * LANES))
            for i in range(PRODUCT_TILE_ROWS):
                for j in range(PRODUCT_TILE_VECTORS):
                    store(out + (row + i) * columns + column + j * LANES, sums[i][j])


cdef void apply_tanh(float* values, Py_ssize_t n, float gain) noexcept nogil:
    """values <- tanh(gain * values), within 4 * FLT_EPSILON. n is a multiple of 16.

    Lambert's continued fraction gives tanh(x / 8), and tanh(2 x) = 2 tanh(x) / (1 + tanh(x)^2) is applied three times.
    The numerator and denominator stay separate, so there is one division. Beyond 9, tanh rounds to 1.
    """
    cdef vf x, square, numerator, denominator, doubled
    cdef Py_ssize_t i, _
    for i in range(n // LANES):
        x = vmin(vmax(load(values + i * LANES) * splat(gain / 8), splat(-1.125)), splat(1.125))
        square = x * x
        numerator = x * (splat(1) + square * (splat(1 / 9.0) + square * splat(1 / 945.0)))
        denominator = splat(1) + square * (splat(4 / 9.0) + square * splat(1 / 63.0))
        for _ in range(3):
            doubled = splat(2) * numerator * denominator
            denominator = numerator * numerator + denominator * denominator
            numerator = doubled
        store(values + i * LANES, numerator / denominator)
