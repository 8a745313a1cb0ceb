# HoG, first half: from a run of pixels in one row to orientation votes.
#
# x grows to the right, y downwards, and the angle is atan2(gy, gx); a plan that needs -gy reverses the bins when it
# assembles blocks. A pixel's vote is a pair of weights for two adjacent slots of bins + 1. With interpolation, slot k
# is bin k - 1 modulo bins, so a vote never wraps; with nearest_bin, slot k is bin k and the second weight is zero.
#
# Error The angle is as accurate as the plan's polynomial. nearest_bin votes near a bin edge are decided in float64.
from contract cimport HogPlan
from libc.float cimport FLT_MIN
from libc.math cimport M_PI, atan2, fmod
from libc.stdint cimport int32_t, uint32_t
from simd cimport (
    LANES,
    add_outer_products,
    choose,
    copy_sign,
    equal,
    four_floats,
    less,
    less_ints,
    load,
    mask_bits,
    prefetch,
    splat,
    splat_int,
    store,
    store_ints,
    to_float,
    truncate_to_int,
    vabs,
    vf,
    vi,
    vmax,
    vmin,
    vsqrt,
)

cdef extern from *:
    enum:
        VOTE_STEP "(LANES < 4 ? 4 : LANES)"  # pixels
        STAGE_LAG "(4 * LANES)"  # pixels between the stages of `compute_votes`

# The weights overwrite their intermediate values, so that a batch stays in L1.
cdef struct Votes:
    float* gx
    float* gy
    float* lower  # first the magnitude
    float* upper  # first a tangent, and with nearest_bin then the angle
    int32_t* slot_offsets  # in bytes, among a column's sums

cdef struct Angles:  # in bins
    vf terms[8]
    vf quarter_turn
    vi bins


cdef inline Votes offset_votes(const Votes* votes, Py_ssize_t offset) noexcept nogil:
    return Votes(votes.gx + offset, votes.gy + offset, votes.lower + offset, votes.upper + offset,
                 votes.slot_offsets + offset)


cdef inline void subtract_runs(const pixel* a, const pixel* b, Py_ssize_t n, float* out) noexcept nogil:
    cdef Py_ssize_t i = 0
    if n < LANES:
        for i in range(n):
            out[i] = <float>(a[i] - b[i])
        return
    while i < n - LANES:
        store(out + i, subtract_pixels(a + i, b + i))
        i += LANES
    store(out + n - LANES, subtract_pixels(a + n - LANES, b + n - LANES))


cdef inline Py_ssize_t get_neighbour_index(Py_ssize_t i, Py_ssize_t size, bint one_sided) noexcept nogil:
    # Past the border, repeating the edge gives a one-sided difference, and mirroring gives zero.
    if i < 0:
        return 0 if one_sided else min(1, size - 1)
    if i >= size:
        return size - 1 if one_sided else max(0, size - 2)
    return i


cdef inline double compute_gradient(const pixel* line, Py_ssize_t stride, Py_ssize_t i, Py_ssize_t size,
                                    bint one_sided) noexcept nogil:
    return line[get_neighbour_index(i + 1, size, one_sided) * stride] - line[get_neighbour_index(i - 1, size,
                                                                                                 one_sided) * stride]


cdef inline void find_gradients(const pixel* pixels, Py_ssize_t rows, Py_ssize_t columns, bint one_sided, Py_ssize_t y,
                                Py_ssize_t x, Py_ssize_t n, Py_ssize_t prefetch_rows,
                                const Votes* votes) noexcept nogil:
    cdef const pixel* row = pixels + y * columns
    cdef Py_ssize_t first = max(x, 1), stop = min(x + n, columns - 1), offset
    # A strip's runs are too short for the hardware prefetcher, so prefetch the next row of cells.
    for offset in range(n * <Py_ssize_t>sizeof(pixel) // 64 + 1):
        prefetch(<const char*>(pixels + min(y + prefetch_rows, rows - 1) * columns + x) + 64 * offset)
    for offset in range(n, round_up(n, VOTE_STEP)):  # empty votes fill the last step
        votes.gx[offset] = votes.gy[offset] = 0
    subtract_runs(pixels + get_neighbour_index(y + 1, rows, one_sided) * columns + x,
                  pixels + get_neighbour_index(y - 1, rows, one_sided) * columns + x, n, votes.gy)
    subtract_runs(row + first + 1, row + first - 1, stop - first, votes.gx + first - x)
    if x == 0:
        votes.gx[0] = <float>compute_gradient(row, 1, 0, columns, one_sided)
    if x + n == columns:
        votes.gx[n - 1] = <float>compute_gradient(row, 1, columns - 1, columns, one_sided)


cdef void compute_votes(const HogPlan* plan, const Votes* votes, Py_ssize_t n, bint first, four_floats weights,
                        float* columns, Py_ssize_t column_stride) noexcept nogil:
    """Make a row's votes and add them to the columns. With nearest_bin, only find the magnitudes and angles.

    The three stages use different execution units, so one loop pipelines them, each STAGE_LAG pixels behind the one
    before. Unless the row is the first of its batch, the call for the previous row has filled the pipeline.
    """
    if plan.by_octant:
        compute_votes_inline(plan, votes[0], n, first, weights, columns, column_stride, True, plan.signed_angles,
                             plan.nearest_bin)
    elif plan.nearest_bin or plan.signed_angles:
        compute_votes_inline(plan, votes[0], n, first, weights, columns, column_stride, False, plan.signed_angles,
                             plan.nearest_bin)
    else:
        compute_votes_inline(plan, votes[0], n, first, weights, columns, column_stride, False, False, False)


cdef inline void compute_votes_inline(const HogPlan* plan, Votes v, Py_ssize_t n, bint first, four_floats weights,
                                      float* columns, Py_ssize_t column_stride, bint by_octant, bint signed_angles,
                                      bint nearest_bin) noexcept nogil:
    cdef Angles angles
    cdef Py_ssize_t i, j
    angles.bins = splat_int(plan.bins)
    angles.quarter_turn = splat(0.25 * plan.bins if signed_angles else 0.5 * plan.bins)
    for i in range(8):
        angles.terms[i] = splat(plan.arctangent[i]) * angles.quarter_turn * splat(2 if by_octant else -4)
    if first:
        for i in range(2 * STAGE_LAG // LANES):
            find_tangents(offset_votes(&v, i * LANES), by_octant)
        for i in range(STAGE_LAG // LANES):
            interpolate_votes(offset_votes(&v, i * LANES), &angles, by_octant, signed_angles, nearest_bin)
    i = 0
    while i < n:
        for j in range(VOTE_STEP // LANES):
            find_tangents(offset_votes(&v, i + 2 * STAGE_LAG + j * LANES), by_octant)
            interpolate_votes(offset_votes(&v, i + STAGE_LAG + j * LANES), &angles, by_octant, signed_angles,
                              nearest_bin)
        if not nearest_bin:
            columns = add_vote_step(offset_votes(&v, i), weights, columns, column_stride)
        i += VOTE_STEP


cdef inline void find_tangents(Votes v, bint by_octant) noexcept nogil:
    # For gy >= 0, the angle is 90 degrees - 2 atan(gx / (gy + magnitude)), with no branches.
    cdef vf gx = load(v.gx), gy = load(v.gy), magnitude = vsqrt(gx * gx + gy * gy)
    store(v.lower, magnitude)
    if by_octant:
        store(v.upper, vmin(vabs(gx), vabs(gy)) / vmax(vmax(vabs(gx), splat(FLT_MIN)), vabs(gy)))
    else:  # squares may underflow, and the floor keeps the tangent within 1 then
        store(v.upper, gx / (gy + copy_sign(vmax(magnitude, splat(2e-19)), gy)))


cdef inline void interpolate_votes(Votes v, const Angles* angles, bint by_octant, bint signed_angles,
                                   bint nearest_bin) noexcept nogil:
    cdef const vf* c = &angles.terms[0]
    cdef vf start = splat(0 if nearest_bin else 0.5), quarter_turn = angles.quarter_turn, zero = splat(0)
    cdef vf r = load(v.upper), s = r * r, s2 = s * s, position, upper
    s = (c[0] + c[1] * s) + s2 * ((c[2] + c[3] * s) + s2 * ((c[4] + c[5] * s) + s2 * (c[6] + c[7] * s)))
    if by_octant:
        position = choose(less(vabs(load(v.gx)), vabs(load(v.gy))), quarter_turn - r * s, r * s)
        position = choose(less(load(v.gx), zero), quarter_turn + quarter_turn - position, position)
        position = choose(less(load(v.gy), zero), to_float(angles.bins) - position, position) + start
    else:
        position = r * s + (quarter_turn + start)
        if signed_angles:
            position = position + (quarter_turn - copy_sign(quarter_turn, load(v.gy)))
    if nearest_bin:
        store(v.upper, position)
        return
    cdef vi slot = truncate_to_int(position)
    upper = load(v.lower) * (position - to_float(slot))
    store(v.lower, load(v.lower) - upper)
    store(v.upper, upper)
    store_ints(v.slot_offsets, (slot & less_ints(slot, angles.bins)) << 4)


cdef inline float* add_vote_step(Votes v, four_floats weights, float* column, Py_ssize_t column_stride) noexcept nogil:
    """Add VOTE_STEP votes, and return the next column."""
    cdef float* sums[4]
    cdef Py_ssize_t i, j
    for i in range(VOTE_STEP // 4):
        for j in range(4):
            sums[j] = <float*>(<char*>column + v.slot_offsets[4 * i + j])
            column += column_stride
        add_outer_products(sums, v.lower + 4 * i, v.upper + 4 * i, weights)
    return column


cdef void add_votes(Votes v, Py_ssize_t n, four_floats weights, float* column, Py_ssize_t column_stride) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n // VOTE_STEP):
        column = add_vote_step(offset_votes(&v, i * VOTE_STEP), weights, column, column_stride)


cdef inline void assign_nearest_bins(const HogPlan* plan, const pixel* pixels, Py_ssize_t rows, Py_ssize_t columns,
                                     Py_ssize_t y, Py_ssize_t x, const Votes* votes, Py_ssize_t n) noexcept nogil:
    cdef vf margin = splat(1e-6 * plan.bins), zero = splat(0)
    cdef vi last = splat_int(plan.bins), slot, on_edge
    cdef vf gx, gy, position
    cdef Votes v = votes[0]
    cdef Py_ssize_t i = 0, lane
    cdef uint32_t ambiguous
    cdef int exact_index
    while i < n:
        gx = load(v.gx + i)
        gy = load(v.gy + i)
        position = load(v.upper + i) + margin
        slot = truncate_to_int(position)
        store(v.upper + i, zero)
        store_ints(v.slot_offsets + i, (slot & less_ints(slot, last)) << 4)
        # Multiples of 45 degrees are common, and if near an edge they are on it: the margin has put them in its bin.
        on_edge = equal(gx, zero) | equal(gy, zero)
        if pixel is not double:
            on_edge = on_edge | equal(vabs(gx), vabs(gy))
        ambiguous = mask_bits(less(position - to_float(slot), margin + margin) & ~on_edge)
        if ambiguous:
            for lane in range(LANES):
                if ambiguous >> lane & 1:
                    exact_index = find_exact_bin(plan,
                                                 compute_gradient(pixels + y * columns, 1, x + i + lane, columns,
                                                                  False),
                                                 compute_gradient(pixels + x + i + lane, columns, y, rows, False))
                    v.slot_offsets[i + lane] = 16 * (exact_index % plan.bins)
                    if exact_index == plan.bins:
                        v.lower[i + lane] = 0
        i += LANES


cdef int find_exact_bin(const HogPlan* plan, double gx, double gy) noexcept nogil:
    # As in scikit-image, an angle that rounds up to a whole period is in no bin; that gives `bins`.
    cdef double period = 360 if plan.signed_angles else 180
    cdef double degrees = fmod(atan2(gy, gx) * (180 / M_PI), period)
    cdef int bin_index = 0
    if degrees < 0:
        degrees += period
    while bin_index < plan.bins and degrees >= plan.bin_edges[bin_index + 1]:
        bin_index += 1
    return bin_index
