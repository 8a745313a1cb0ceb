# Integral image.
#
#   out[y, x] = sum of image[:y, :x]
#
# Each row is the row above plus a running sum, taken within a vector by shuffles. For integers, running sums along a
# run fit in 32-bit lanes; only their total with the row above needs 64 bits.
#
# In    UINT16 pixels are read as int16 if `is_signed`.
# Out   (rows + 1, columns + 1): exact int64 for integers, else float64. Returns whether every value is finite.
from contract cimport FLOAT32, UINT8, UINT16, Image
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t
from libc.string cimport memset
from simd cimport (
    DOUBLE_LANES,
    LANES,
    last_double,
    last_lane,
    load_doubles,
    load_u16,
    load_u8,
    prefetch,
    running_sum,
    running_sum_doubles,
    splat_double,
    splat_int,
    store_doubles,
    store_ints,
    store_wide_sums,
    vd,
    vi,
)

ctypedef fused integer_pixel:
    uint8_t
    uint16_t

cdef enum:
    INTEGRAL_RUN = 16384  # pixels whose sum fits in 32 bits
    INTEGRAL_PREFETCH_DISTANCE = STORE_PREFETCH_BYTES // 8  # entries


cdef bint integrate(const Image* image, bint is_signed, void* out) noexcept nogil:
    cdef Py_ssize_t y, n = image.columns
    cdef int64_t* integer_sums = <int64_t*>out
    cdef double* real = <double*>out
    memset(out, 0, (n + 1) * 8)
    for y in range(image.rows):
        integer_sums += n + 1
        real += n + 1
        memset(integer_sums, 0, 8)
        if image.type == UINT8:
            integrate_integer_row(<const uint8_t*>image.pixels + y * n, 0, n, integer_sums - n, integer_sums + 1)
        elif image.type == UINT16 and is_signed:
            integrate_integer_row(<const uint16_t*>image.pixels + y * n, 0x8000, n, integer_sums - n, integer_sums + 1)
        elif image.type == UINT16:
            integrate_integer_row(<const uint16_t*>image.pixels + y * n, 0, n, integer_sums - n, integer_sums + 1)
        elif image.type == FLOAT32:
            integrate_float_row(<const float*>image.pixels + y * n, n, real - n, real + 1)
        else:
            integrate_float_row(<const double*>image.pixels + y * n, n, real - n, real + 1)
    return image.type < FLOAT32 or fabs(real[n]) < 1e100


cdef inline void integrate_integer_row(const integer_pixel* pixels, int32_t sign, Py_ssize_t n, const int64_t* above,
                                       int64_t* out) noexcept nogil:
    cdef int32_t lanes[LANES]
    cdef int64_t row_sum = 0
    cdef Py_ssize_t start = 0, count, i, offset
    cdef vi run, carry
    while n - start >= LANES:
        count = min(<Py_ssize_t>INTEGRAL_RUN, (n - start) // LANES * LANES)
        carry = splat_int(0)
        for i in range(count // LANES):
            offset = start + i * LANES
            if integer_pixel is uint8_t:
                run = load_u8(pixels + offset)
            else:
                run = (load_u16(pixels + offset) ^ splat_int(sign)) - splat_int(sign)
            prefetch(out + offset + INTEGRAL_PREFETCH_DISTANCE)
            if LANES > 8:
                prefetch(out + offset + INTEGRAL_PREFETCH_DISTANCE + 8)
            run = running_sum(run)
            store_wide_sums(out + offset, above + offset, row_sum, run + carry)
            carry = carry + last_lane(run)
        store_ints(lanes, carry)
        row_sum += lanes[0]
        start += count
    for i in range(start, n):
        row_sum += (pixels[i] ^ sign) - sign
        out[i] = above[i] + row_sum


cdef inline void integrate_float_row(const real* pixels, Py_ssize_t n, const double* above, double* out) noexcept nogil:
    cdef double lanes[DOUBLE_LANES]
    cdef vd run, carry = splat_double(0)
    cdef Py_ssize_t i = 0
    while i + DOUBLE_LANES <= n:
        prefetch(out + i + INTEGRAL_PREFETCH_DISTANCE)
        run = running_sum_doubles(load_reals(pixels + i))
        store_doubles(out + i, load_doubles(above + i) + (carry + run))
        carry = carry + last_double(run)
        i += DOUBLE_LANES
    store_doubles(lanes, carry)
    for i in range(i, n):
        lanes[0] += pixels[i]
        out[i] = above[i] + lanes[0]
