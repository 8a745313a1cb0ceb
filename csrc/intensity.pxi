# The range of a floating-point image, and affine maps of values.
from contract cimport FLOAT32, UINT8, Image
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t, uint16_t
from simd cimport LANES, load, prefetch, splat, store, vf, vmax, vmin


cdef bint find_value_range(const Image* image, double* min_value, double* max_value) noexcept nogil:
    """Find the extremes of a float image, rounded to float32. Returns false if any value is not finite."""
    if image.type == FLOAT32:
        return scan_range(<const float*>image.pixels, image.rows * image.columns, min_value, max_value)
    return scan_range(<const double*>image.pixels, image.rows * image.columns, min_value, max_value)


cdef inline bint scan_range(const pixel* values, Py_ssize_t n, double* min_value, double* max_value) noexcept nogil:
    cdef vf low[4]
    cdef vf high[4]
    cdef vf nan_probe[4]  # sums of value * 0: zero, or NaN after any non-finite value
    cdef float lanes[3][LANES]
    cdef vf v, zero = splat(0)
    cdef float tail, total = 0
    cdef Py_ssize_t i = 0, j, lane
    for j in range(4):
        low[j] = splat(INFINITY)
        high[j] = splat(-INFINITY)
        nan_probe[j] = zero
    while i + 4 * LANES <= n:
        for j in range(4):
            v = load_pixels(values + i + j * LANES)
            low[j] = vmin(low[j], v)
            high[j] = vmax(high[j], v)
            nan_probe[j] = nan_probe[j] + v * zero
        i += 4 * LANES
    store(lanes[0], vmin(vmin(low[0], low[1]), vmin(low[2], low[3])))
    store(lanes[1], vmax(vmax(high[0], high[1]), vmax(high[2], high[3])))
    store(lanes[2], nan_probe[0] + nan_probe[1] + nan_probe[2] + nan_probe[3])
    min_value[0] = INFINITY
    max_value[0] = -INFINITY
    for lane in range(LANES):
        min_value[0] = min(min_value[0], lanes[0][lane])
        max_value[0] = max(max_value[0], lanes[1][lane])
        total += lanes[2][lane]
    for j in range(i, n):
        tail = <float>values[j]
        min_value[0] = min(min_value[0], tail)
        max_value[0] = max(max_value[0], tail)
        total += tail * 0
    return total == 0


cdef void shift_and_scale(float* values, Py_ssize_t n, float origin, float span) noexcept nogil:
    """values <- (values - origin) / span. A true division, so origin + span maps to exactly 1."""
    cdef Py_ssize_t i = 0, j
    while i + LANES <= n:
        store(values + i, (load(values + i) - splat(origin)) / splat(span))
        i += LANES
    for j in range(i, n):
        values[j] = (values[j] - origin) / span


cdef void divide_pixels(const Image* image, float white, float* out) noexcept nogil:
    """out = pixels / white, for uint8 or uint16. A true division, as NumPy's."""
    if image.type == UINT8:
        divide_run(<const uint8_t*>image.pixels, image.rows * image.columns, white, out)
    else:
        divide_run(<const uint16_t*>image.pixels, image.rows * image.columns, white, out)


cdef inline void divide_run(const pixel* pixels, Py_ssize_t n, float white, float* out) noexcept nogil:
    cdef Py_ssize_t start = 0, i
    while start + CACHE_LINE <= n:
        prefetch(out + start + STORE_PREFETCH_BYTES // sizeof(float))
        for i in range(CACHE_LINE // LANES):
            store(out + start + i * LANES, load_pixels(pixels + start + i * LANES) / splat(white))
        start += CACHE_LINE
    for i in range(start, n):
        out[i] = <float>pixels[i] / white
