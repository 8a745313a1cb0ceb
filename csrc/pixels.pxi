# Helpers that all kernels share: loading any pixel type, and partitioning scratch memory.
from libc.stdint cimport uint8_t, uint16_t
from simd cimport (
    LANES,
    load,
    load_doubles,
    load_f64,
    load_u16,
    load_u8,
    load_widened,
    splat,
    store,
    subtract_f64,
    to_float,
    vd,
    vf,
)

ctypedef fused pixel:
    uint8_t
    uint16_t
    float
    double

ctypedef fused real:
    float
    double

cdef enum:
    CACHE_LINE = 16  # floats in a cache line
    STORE_PREFETCH_BYTES = 3072  # ahead of a large output; without prefetching, stores wait for memory


cdef inline vf load_pixels(const pixel* p) noexcept nogil:
    if pixel is uint8_t:
        return to_float(load_u8(p))
    elif pixel is uint16_t:
        return to_float(load_u16(p))
    elif pixel is float:
        return load(p)
    else:
        return load_f64(p)


cdef inline vd load_reals(const real* p) noexcept nogil:
    if real is float:
        return load_widened(p)
    else:
        return load_doubles(p)


cdef inline vf subtract_pixels(const pixel* a, const pixel* b) noexcept nogil:
    # Subtracts before rounding to float, so a small step on a large float64 offset survives.
    if pixel is uint8_t:
        return to_float(load_u8(a) - load_u8(b))
    elif pixel is uint16_t:
        return to_float(load_u16(a) - load_u16(b))
    elif pixel is float:
        return load(a) - load(b)
    else:
        return subtract_f64(a, b)


cdef inline Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t step) noexcept nogil:
    return (n + step - 1) // step * step


cdef inline Py_ssize_t pad_to_odd_lines(Py_ssize_t floats) noexcept nogil:
    # A row stride of an odd number of cache lines spreads a column over all cache sets.
    return round_up(floats, CACHE_LINE) | CACHE_LINE


cdef inline void copy_floats(float* out, const float* source, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i = 0
    if n < LANES:
        for i in range(n):
            out[i] = source[i]
        return
    while i < n - LANES:
        store(out + i, load(source + i))
        i += LANES
    store(out + n - LANES, load(source + n - LANES))


cdef inline vf sum_squares(const float* values, Py_ssize_t n) noexcept nogil:
    """Sum n consecutive vectors' squares, lane by lane."""
    cdef vf sums[4]
    cdef Py_ssize_t i, j
    for j in range(4):
        sums[j] = splat(0)
    for i in range(n // 4):
        for j in range(4):
            sums[j] = sums[j] + load(values + (4 * i + j) * LANES) * load(values + (4 * i + j) * LANES)
    for i in range(n - n % 4, n):
        sums[0] = sums[0] + load(values + i * LANES) * load(values + i * LANES)
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


# One layout function per kernel serves both to size its scratch (from NULL) and to partition it.
cdef struct Arena:
    char* base
    size_t used


cdef inline float* allocate_floats(Arena* arena, Py_ssize_t floats) noexcept nogil:
    cdef float* start = <float*>(<size_t>arena.base + arena.used)
    arena.used += round_up(floats, CACHE_LINE) * sizeof(float)
    return start
