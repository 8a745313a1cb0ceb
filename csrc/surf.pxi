# Upright SURF-64 on a grid, for one scale and one tile of keypoints.
#
#   u(y, x) = right half - left half, v(y, x) = lower half - upper half, of the box [y - h, y + h) x [x - h, x + h)
#   region (r, c) = sum over its 5 x 5 samples (i, j) of w_i * w_j * (u, v, |u|, |v|)(y + offset_i, x + offset_j)
#
# Neighbouring keypoints share nearly all their responses, and the weights are separable. So each row of responses
# that is sampled is made once, into a ring, and keeps only its sampled columns; each row of keypoints pools 20 of those
# rows into 16 channels (4 region rows x 4 sums); and a keypoint is then 20 multiply-adds of whole channel vectors.
#
# The integral image is kept in 32-bit integers that wrap around. A response fits, so it is exact however large the
# image, where float32 would lose it. Edges are replicated; further out than h, responses no longer change.
#
# Out   keypoint (i along y, j along x) at out + j * x_stride + i * 64, of unit length, or zeros for a flat patch.
from contract cimport FLOAT32, UINT8, UINT16, FixedPoint, Image, Span, SurfScale
from libc.float cimport FLT_EPSILON
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset
from simd cimport (
    LANES,
    in_register,
    last_lane,
    load,
    load_ints,
    permute_lanes,
    prefetch,
    running_sum,
    splat,
    splat_int,
    store,
    store_fours,
    store_ints,
    store_transposed_fours,
    sum_lanes,
    to_float,
    vabs,
    vf,
    vi,
    vsqrt,
    wrapping_add,
    wrapping_subtract,
)

cdef enum:
    KEYPOINT_BATCH = 16

cdef struct SurfScratch:
    Py_ssize_t stride
    uint32_t integral_rows  # 32 bits divide faster
    uint32_t response_rows
    int32_t* pixels  # one row
    int32_t* integral  # (integral_rows as a ring, stride)
    int32_t* lanes  # (stride): for each vector of columns, its sampled lanes, then zeros
    int32_t* lane_counts  # (stride / LANES)
    float* responses  # (response_rows as a ring, u and v, stride), of the sampled columns
    float* channels  # (stride, 16), likewise

# The sampled columns, measured from the first. They repeat with the step of the keypoints.
cdef struct SampledColumns:
    Py_ssize_t step
    Py_ssize_t phase_count
    Py_ssize_t phases[20]  # the distinct columns modulo `step`, ascending
    Py_ssize_t indices[20]  # of the first keypoint's samples among the sampled columns


cdef size_t init_surf_scratch(SurfScratch* work, const SurfScale* scale, const Span* xs, void* scratch) noexcept nogil:
    cdef Arena arena = Arena(<char*>scratch, 0)
    cdef Py_ssize_t extent = scale.offsets[19] - scale.offsets[0] + 1
    # In a ring of whole steps, the rows that are not sampled never enter the cache.
    work.response_rows = round_up(extent, min(xs.step, extent))
    work.integral_rows = 2 * scale.half + 1
    work.stride = pad_to_odd_lines((xs.count - 1) * xs.step + extent + 2 * scale.half + CACHE_LINE)
    work.pixels = <int32_t*>allocate_floats(&arena, work.stride)
    work.integral = <int32_t*>allocate_floats(&arena, work.integral_rows * work.stride)
    work.lanes = <int32_t*>allocate_floats(&arena, work.stride)
    work.lane_counts = <int32_t*>allocate_floats(&arena, work.stride // LANES)
    work.responses = allocate_floats(&arena, work.response_rows * 2 * work.stride)
    work.channels = allocate_floats(&arena, work.stride * 16)
    return arena.used


cdef size_t get_surf_scratch_size(const SurfScale* scale, const Span* xs) noexcept nogil:
    cdef SurfScratch work
    return init_surf_scratch(&work, scale, xs, NULL)


cdef inline Py_ssize_t clamp(Py_ssize_t value, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    return max(low, min(value, high))


cdef inline uint64_t get_phase_bit(uint32_t row, uint32_t step) noexcept nogil:
    return <uint64_t>1 << (row % step % 64)


cdef void init_sampled_columns(SampledColumns* columns, const SurfScale* scale, Py_ssize_t step) noexcept nogil:
    cdef Py_ssize_t phases[20]
    cdef Py_ssize_t i, phase = 0, next_phase
    for i in range(20):
        phases[i] = (scale.offsets[i] - scale.offsets[0]) % step
    columns.step, columns.phase_count = step, 0
    while phase < step:
        columns.phases[columns.phase_count] = phase
        columns.phase_count += 1
        next_phase = step
        for i in range(20):
            if phase < phases[i] < next_phase:
                next_phase = phases[i]
        phase = next_phase
    for i in range(20):
        columns.indices[i] = count_sampled_columns(columns, scale.offsets[i] - scale.offsets[0])


cdef Py_ssize_t count_sampled_columns(const SampledColumns* columns, Py_ssize_t stop) noexcept nogil:
    """Return the number of sampled columns before column `stop`."""
    cdef Py_ssize_t i, phase = stop % columns.step, count = stop // columns.step * columns.phase_count
    for i in range(columns.phase_count):
        count += columns.phases[i] < phase
    return count


cdef inline Py_ssize_t get_sampled_column(const SampledColumns* columns, uint32_t index) noexcept nogil:
    cdef uint32_t phase_count = columns.phase_count
    return index // phase_count * columns.step + columns.phases[index % phase_count]


cdef void list_sampled_lanes(const SurfScratch* work, const SampledColumns* columns, Py_ssize_t first,
                             Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, x, left = get_sampled_column(columns, first)
    for i in range(count):
        x = get_sampled_column(columns, first + i) - left
        work.lanes[x // LANES * LANES + work.lane_counts[x // LANES]] = x % LANES
        work.lane_counts[x // LANES] += 1


cdef void surf(const SurfScale* scale, const Image* image, const FixedPoint* fixed, const Span* ys, const Span* xs,
               float* out, Py_ssize_t x_stride, void* scratch) noexcept nogil:
    cdef SurfScratch work
    cdef SampledColumns columns
    init_sampled_columns(&columns, scale, xs.step)
    cdef Py_ssize_t h = scale.half, i, j, y, row
    cdef Py_ssize_t first_x = xs.first + scale.offsets[0], first_y = ys.first + scale.offsets[0]
    # Only the sampled columns first..last are computed; the others repeat the nearer of those two.
    cdef Py_ssize_t total = (xs.count - 1) * columns.phase_count + columns.indices[19] + 1
    cdef Py_ssize_t first = count_sampled_columns(&columns, max(0, -h - first_x) + 1) - 1
    cdef Py_ssize_t last = min(total - 1, count_sampled_columns(&columns, image.columns + h - first_x))
    cdef Py_ssize_t left = first_x + get_sampled_column(&columns, first), top = max(-h, first_y)
    cdef Py_ssize_t width = first_x + get_sampled_column(&columns, last) - left + 1
    cdef Py_ssize_t n_integral_rows = 0  # integral row r sums the pixel rows top - h .. top - h + r - 1
    cdef const float* samples[20]
    cdef uint64_t sampled = 0
    for j in range(20):
        sampled |= get_phase_bit(scale.offsets[j] - scale.offsets[0], ys.step)
    init_surf_scratch(&work, scale, xs, scratch)
    memset(scratch, 0, <char*>work.responses - <char*>scratch)
    list_sampled_lanes(&work, &columns, first, last - first + 1)
    for i in range(ys.count):
        for j in range(20):
            y = clamp(ys.first + i * ys.step + scale.offsets[j], -h, image.rows + h) - top
            samples[j] = get_response_row(&work, y)
        while n_integral_rows < y + 2 * h:
            read_fixed_point(image, fixed, top - h + n_integral_rows, left - h, width + 2 * h - 1, work.pixels + 1)
            n_integral_rows += 1
            extend_integral(&work, n_integral_rows, width + 2 * h)
            row = n_integral_rows - 2 * h
            if row == 0 or row == y or row > 0 and sampled & get_phase_bit(top + row - first_y, ys.step):
                find_responses(&work, row, h, width)
        for j in range(4):
            pool_rows(scale.weights + 5 * j, samples + 5 * j, work.stride, last - first + 1,
                      work.channels + 16 * first + 4 * j)
        replicate_ends(work.channels, first, last - first + 1, total)
        j = 0
        while j < xs.count:
            compute_descriptor_batch(scale, &columns, work.channels + 16 * j * columns.phase_count,
                                     min(<Py_ssize_t>KEYPOINT_BATCH, xs.count - j), FLT_EPSILON / fixed.unit,
                                     out + j * x_stride + i * 64, x_stride)
            j += KEYPOINT_BATCH


cdef void read_fixed_point(const Image* image, const FixedPoint* fixed, Py_ssize_t y, Py_ssize_t x, Py_ssize_t n,
                           int32_t* out) noexcept nogil:
    cdef Py_ssize_t first = max(x, 0), stop = min(x + n, image.columns), i
    cdef Py_ssize_t offset = clamp(y, 0, image.rows - 1) * image.columns + first
    cdef int32_t* inside = out + first - x
    if image.type == UINT8:
        to_fixed_point(<const uint8_t*>image.pixels + offset, stop - first, fixed, inside)
    elif image.type == UINT16:
        to_fixed_point(<const uint16_t*>image.pixels + offset, stop - first, fixed, inside)
    elif image.type == FLOAT32:
        to_fixed_point(<const float*>image.pixels + offset, stop - first, fixed, inside)
    else:
        to_fixed_point(<const double*>image.pixels + offset, stop - first, fixed, inside)
    for i in range(first - x):
        out[i] = inside[0]
    for i in range(stop - x, n):
        out[i] = inside[stop - first - 1]


cdef inline void to_fixed_point(const pixel* pixels, Py_ssize_t n, const FixedPoint* fixed,
                                int32_t* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef double origin = fixed.origin, gain = fixed.gain
    for i in range(n):
        if pixel is float:
            out[i] = <int32_t>((pixels[i] - <float>origin) * <float>gain + <float>0.5)
        elif pixel is double:
            out[i] = <int32_t>((pixels[i] - origin) * gain + 0.5)
        else:
            out[i] = pixels[i]


cdef inline int32_t* get_integral_row(const SurfScratch* work, uint32_t row) noexcept nogil:
    return work.integral + row % work.integral_rows * work.stride


cdef inline float* get_response_row(const SurfScratch* work, uint32_t row) noexcept nogil:
    return work.responses + row % work.response_rows * work.stride * 2


cdef inline void extend_integral(const SurfScratch* work, Py_ssize_t row, Py_ssize_t n) noexcept nogil:
    cdef const int32_t* pixels = work.pixels
    cdef const int32_t* above = get_integral_row(work, row - 1)
    cdef int32_t* out = get_integral_row(work, row)
    cdef vi sums, carry = splat_int(0)
    cdef Py_ssize_t x = 0
    while x < n:
        sums = running_sum(load_ints(pixels + x))
        store_ints(out + x, wrapping_add(wrapping_add(sums, carry), load_ints(above + x)))
        carry = wrapping_add(carry, last_lane(sums))
        x += LANES


cdef inline vi subtract_sums(const int32_t* a, const int32_t* b) noexcept nogil:
    return wrapping_subtract(load_ints(a), load_ints(b))


cdef void find_responses(const SurfScratch* work, Py_ssize_t row, Py_ssize_t h, Py_ssize_t n) noexcept nogil:
    cdef const int32_t* top = get_integral_row(work, row)
    cdef const int32_t* middle = get_integral_row(work, row + h)
    cdef const int32_t* bottom = get_integral_row(work, row + 2 * h)
    cdef const int32_t* lanes = work.lanes
    cdef const int32_t* lane_count = work.lane_counts
    cdef float* out = get_response_row(work, row)
    cdef vi box, left_half, upper_half, left_edge
    cdef vf u, v
    cdef Py_ssize_t x = 0, stride = work.stride
    while x < n:
        left_edge = subtract_sums(bottom + x, top + x)
        box = wrapping_subtract(subtract_sums(bottom + x + 2 * h, top + x + 2 * h), left_edge)
        left_half = wrapping_subtract(subtract_sums(bottom + x + h, top + x + h), left_edge)
        upper_half = wrapping_subtract(subtract_sums(middle + x + 2 * h, top + x + 2 * h),
                                       subtract_sums(middle + x, top + x))
        u = permute_lanes(to_float(wrapping_subtract(box, wrapping_add(left_half, left_half))), load_ints(lanes + x))
        v = permute_lanes(to_float(wrapping_subtract(box, wrapping_add(upper_half, upper_half))), load_ints(lanes + x))
        store(out, u)
        store(out + stride, v)
        out += lane_count[0]
        lane_count += 1
        x += LANES
    store(out, splat(0))  # `pool_rows` reads whole vectors, and leftover subnormals would be slow
    store(out + stride, splat(0))


cdef void pool_rows(const float* weights, const float** samples, Py_ssize_t stride, Py_ssize_t n,
                    float* channels) noexcept nogil:
    """Write one region row's four channels from its five rows of `samples`."""
    cdef const float* rows[5]
    cdef vf row_weights[5]
    cdef vf sums[4]
    cdef vf u, v
    cdef Py_ssize_t x = 0, i, j
    for i in range(5):
        rows[i], row_weights[i] = samples[i], splat(weights[i])
    while x < n:
        for j in range(4):
            sums[j] = splat(0)
        for i in range(5):
            u = in_register(load(rows[i] + x))
            v = in_register(load(rows[i] + stride + x))
            sums[0] = sums[0] + u * row_weights[i]
            sums[1] = sums[1] + v * row_weights[i]
            sums[2] = sums[2] + vabs(u) * row_weights[i]
            sums[3] = sums[3] + vabs(v) * row_weights[i]
        store_transposed_fours(channels + 16 * x, 16, sums)
        x += LANES


cdef inline void replicate_ends(float* channels, Py_ssize_t first, Py_ssize_t n, Py_ssize_t total) noexcept nogil:
    cdef Py_ssize_t x
    for x in range(first):
        copy_floats(channels + 16 * x, channels + 16 * first, 16)
    for x in range(first + n, total):
        copy_floats(channels + 16 * x, channels + 16 * (first + n - 1), 16)


cdef void compute_descriptor_batch(const SurfScale* scale, const SampledColumns* sampled, const float* channels,
                                   Py_ssize_t n, float epsilon, float* out, Py_ssize_t x_stride) noexcept nogil:
    """The lengths of a batch are found together, so that no keypoint stalls on its own square root and division."""
    cdef float regions[KEYPOINT_BATCH][64]  # (region column, region row, 4)
    cdef float gains[KEYPOINT_BATCH]
    cdef const float* columns[5]
    cdef vf weights[5]
    cdef vf total, gain
    cdef Py_ssize_t region, k, i, j, step = sampled.phase_count
    for region in range(4):
        for i in range(5):
            columns[i] = channels + 16 * sampled.indices[5 * region + i]
            weights[i] = splat(scale.weights[5 * region + i])
        for k in range(n):
            prefetch(out + k * x_stride + region * CACHE_LINE)
            for j in range(16 // LANES):
                total = splat(0)
                for i in range(5):
                    total = total + load(columns[i] + 16 * k * step + j * LANES) * weights[i]
                store(regions[k] + 16 * region + j * LANES, total)
    memset(gains, 0, sizeof(gains))
    for k in range(n):
        gains[k] = sum_lanes(sum_squares(regions[k], 64 // LANES))
    for j in range(KEYPOINT_BATCH // LANES):
        store(gains + j * LANES, splat(1) / (vsqrt(load(gains + j * LANES)) + splat(epsilon)))
    for k in range(n):
        gain = splat(gains[k])
        for region in range(4):
            for j in range(16 // LANES):  # channel c goes to region row c / 4
                store_fours(out + k * x_stride + j * LANES // 4 * 16 + 4 * region + j * LANES % 4, 16,
                            load(regions[k] + 16 * region + j * LANES) * gain)
