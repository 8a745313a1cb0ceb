# Local binary patterns.
#
#   bit p = (sum over the point's bilinear taps of weight * (pixel - centre)) >= 0
#
# Differences to the centre make a flat region an exact tie. Products are rounded before they are added, so every ISA
# and processor gives the same codes. All codings are computed in vector lanes, with no table.
#
# In    float32 or float64 pixels with plan.margin zeros on every side, and LANES more on the right.
# Out   rows start..stop of the unpadded codes, of 1, 2 or 4 bytes each.
from contract cimport FLOAT32, MIN_ROTATION, PLAIN_CODES, UNIFORM, UNIFORM_WITH_ROTATION, Image, LbpPlan
from libc.stdint cimport INT32_MIN, int32_t, uint8_t, uint16_t, uint32_t
from simd cimport (
    LANES,
    choose_ints,
    equal_ints,
    less,
    less_ints,
    rounded_product,
    shift_down,
    shift_up,
    splat,
    splat_int,
    store_ints,
    vf,
    vi,
    wrapping_add,
)

cdef enum:
    LBP_PADDING = 16  # the widest vector
    LBP_RUN = 512  # pixels
    LBP_VECTORS = 4


cdef void lbp(const LbpPlan* plan, const Image* image, Py_ssize_t start, Py_ssize_t stop, void* out,
              int code_bytes) noexcept nogil:
    cdef int32_t codes[LBP_RUN]
    cdef Py_ssize_t stride = image.columns, columns = stride - 2 * plan.margin - LBP_PADDING, y, x, n, i, offset
    for y in range(start, stop):
        x = 0
        while x < columns:
            n = min(<Py_ssize_t>LBP_RUN, columns - x)
            offset = (y + plan.margin) * stride + plan.margin + x
            if image.type == FLOAT32:
                encode_run(plan, <const float*>image.pixels + offset, stride, n, codes)
            else:
                encode_run(plan, <const double*>image.pixels + offset, stride, n, codes)
            offset = y * columns + x
            if code_bytes == 1:
                for i in range(n):
                    (<uint8_t*>out)[offset + i] = codes[i]
            elif code_bytes == 2:
                for i in range(n):
                    (<uint16_t*>out)[offset + i] = codes[i]
            else:
                for i in range(n):
                    (<uint32_t*>out)[offset + i] = codes[i]
            x += n


cdef inline void encode_run(const LbpPlan* plan, const pixel* centre, Py_ssize_t stride, Py_ssize_t n,
                            int32_t* codes) noexcept nogil:
    if plan.method == UNIFORM:
        encode_run_with_method(plan, UNIFORM, centre, stride, n, codes)
    elif plan.method == UNIFORM_WITH_ROTATION:
        encode_run_with_method(plan, UNIFORM_WITH_ROTATION, centre, stride, n, codes)
    else:
        encode_run_with_method(plan, PLAIN_CODES, centre, stride, n, codes)


cdef inline void encode_run_with_method(const LbpPlan* plan, int method, const pixel* centre, Py_ssize_t stride,
                                        Py_ssize_t n, int32_t* codes) noexcept nogil:
    cdef Py_ssize_t x = 0
    while x + LBP_VECTORS * LANES <= n:
        encode_vectors(plan, method, centre + x, stride, LBP_VECTORS, codes + x)
        x += LBP_VECTORS * LANES
    while x < n:
        encode_vectors(plan, method, centre + x, stride, 1, codes + x)
        x += LANES


cdef inline void encode_vectors(const LbpPlan* plan, int method, const pixel* centre, Py_ssize_t stride, int n,
                                int32_t* codes) noexcept nogil:
    """Iterate over the circle for n vectors of pixels, whose counters stay in registers."""
    cdef vf differences[LBP_VECTORS]
    cdef vi counts[LBP_VECTORS]
    cdef vi last[LBP_VECTORS]  # whether the point before was below the centre
    cdef vi below, change
    cdef int p, j
    compute_differences(plan, 0, centre, stride, n, differences)
    for j in range(n):
        counts[j] = last[j] = less(differences[j], splat(0))
    for p in range(1, plan.points):
        compute_differences(plan, p, centre, stride, n, differences)
        for j in range(n):
            below = less(differences[j], splat(0))
            if method == PLAIN_CODES:
                counts[j] = wrapping_add(counts[j], shift_up(below, p))
                continue
            # Three counters share a lane, negated: zeros, changes, and the sum of the positions of 0-to-1 transitions.
            change = below ^ last[j]
            counts[j] = counts[j] + below + shift_up(change, 8)
            if method == UNIFORM_WITH_ROTATION:
                counts[j] = counts[j] - (change & last[j] & splat_int(p << 16))
            last[j] = below
    for j in range(n):
        if method != PLAIN_CODES:
            store_ints(codes + j * LANES, compute_uniform_code(plan.points, method, splat_int(0) - counts[j]))
            continue
        counts[j] = wrapping_add(shift_down(splat_int(-1), 32 - plan.points), counts[j])
        if plan.method == MIN_ROTATION:
            counts[j] = find_min_rotation(counts[j], plan.points)
        store_ints(codes + j * LANES, counts[j])


cdef inline void compute_differences(const LbpPlan* plan, int point, const pixel* centre, Py_ssize_t stride, int n,
                                     vf* differences) noexcept nogil:
    cdef Py_ssize_t tap = plan.tap_starts[point], j
    cdef const pixel* neighbour = centre + plan.taps[2 * tap] * stride + plan.taps[2 * tap + 1]
    for j in range(n):
        differences[j] = subtract_pixels(neighbour + j * LANES, centre + j * LANES)
    if plan.weights[tap] != 1:
        for j in range(n):
            differences[j] = rounded_product(splat(plan.weights[tap]), differences[j])
    for tap in range(tap + 1, plan.tap_starts[point + 1]):
        neighbour = centre + plan.taps[2 * tap] * stride + plan.taps[2 * tap + 1]
        for j in range(n):
            differences[j] += rounded_product(splat(plan.weights[tap]),
                                              subtract_pixels(neighbour + j * LANES, centre + j * LANES))


cdef inline vi compute_uniform_code(int n_points, int method, vi counters) noexcept nogil:
    # Transitions on a circle come in pairs, so the one between the last point and the first need not be counted.
    cdef vi points = splat_int(n_points), one = splat_int(1), zero = splat_int(0)
    cdef vi ones = points - (counters & splat_int(255)), start = shift_down(counters, 16)
    cdef vi is_nonuniform = less_ints(splat_int(0x2ff), counters & splat_int(0xffff))
    cdef vi all_ones_code = points * (points - one) + one
    if method == UNIFORM:
        return choose_ints(is_nonuniform, points + one, ones)
    cdef vi code = one + (ones - one) * points + ((points - start) & ~equal_ints(start, zero))
    code = choose_ints(equal_ints(ones, points), all_ones_code, code) & ~equal_ints(ones, zero)
    return choose_ints(is_nonuniform, all_ones_code + one, code)


cdef inline vi find_min_rotation(vi code, int points) noexcept nogil:
    cdef vi min_code = code, sign = splat_int(INT32_MIN)
    cdef int _
    for _ in range(points - 1):
        code = shift_down(code, 1) | shift_up(code & splat_int(1), points - 1)
        min_code = choose_ints(less_ints(code ^ sign, min_code ^ sign), code, min_code)
    return min_code
