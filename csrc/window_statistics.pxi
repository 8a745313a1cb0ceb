# The first-order statistics of a square window around each pixel, other than those of its grey-level histogram.
#
# Each lane keeps one window, which slides down the tile. For quantiles it is kept sorted: one branch-free pass replaces
# a leaving value by an entering one. Pixels outside the region are infinite, so they sort last. Moments are summed
# afresh about each window's mean, because running sums of powers would cancel where the image is flat.
#
# In    see WindowJob.
# Out   the selected maps, at the tile's pixels inside the mask.
from contract cimport (
    ENERGY,
    ENTROPY,
    INTERQUARTILE_RANGE,
    KURTOSIS,
    MAXIMUM,
    MEAN,
    MEAN_DEVIATION,
    MEDIAN,
    MINIMUM,
    PERCENTILE_10,
    PERCENTILE_90,
    RANGE,
    ROBUST_MEAN_DEVIATION,
    ROOT_MEAN_SQUARED,
    SKEWNESS,
    TOTAL_ENERGY,
    VARIANCE,
    Tile,
    WindowJob,
)
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t
from libc.string cimport memchr, memcpy
from simd cimport (
    DOUBLE_LANES,
    choose_if_less,
    load_doubles,
    splat_double,
    store_doubles,
    vabs_doubles,
    vd,
    vmax_doubles,
    vmin_doubles,
    vsqrt_doubles,
)

cdef struct WindowRow:  # the features of one row of a tile
    double* values  # (ENTROPY, stride)
    Py_ssize_t stride


cdef size_t get_statistic_maps_scratch_size(const WindowJob* job, const Tile* tile) noexcept nogil:
    cdef Py_ssize_t side = 2 * job.radius + 1
    return (side * side + 1 + ENTROPY) * round_up(tile.right - tile.left, DOUBLE_LANES) * sizeof(double)


cdef void write_statistic_maps(const WindowJob* job, const Tile* tile, void* scratch) noexcept nogil:
    cdef Py_ssize_t side = 2 * job.radius + 1, area = side * side, length = tile.right - tile.left, y, x, i
    cdef WindowRow row = WindowRow(<double*>scratch, round_up(length, DOUBLE_LANES))
    cdef double* windows = row.values + ENTROPY * row.stride  # (vectors, area + 1, DOUBLE_LANES)
    cdef double* window
    cdef const double* entering
    cdef const uint8_t* mask
    cdef vd leaving
    cdef bint is_sorted = False, has_moments = False
    for i in range(ENTROPY):
        if job.first_order_maps[i] != NULL:
            is_sorted |= i <= RANGE or i == ROBUST_MEAN_DEVIATION
            has_moments |= i > RANGE and i != ROBUST_MEAN_DEVIATION
    for i in range((area + 1) * row.stride):
        windows[i] = INFINITY

    for y in range(tile.top - side + 1, tile.bottom):  # the first rows only fill the windows
        mask = job.mask + max(y, 0) * job.columns + tile.left
        x = 0
        while x < length:
            window = windows + x * (area + 1)
            entering = job.values + (y + side - 1) * job.value_stride + tile.left + x
            for i in range(side):
                if is_sorted:
                    leaving = splat_double(INFINITY)
                    if y > tile.top:
                        leaving = load_doubles(entering + i - side * job.value_stride)
                    replace_sorted(window, area, leaving, load_doubles(entering + i))
                else:
                    store_doubles(window + ((y + side) % side * side + i) * DOUBLE_LANES, load_doubles(entering + i))
            if y >= tile.top and has_masked_pixel(mask + x, min(<Py_ssize_t>DOUBLE_LANES, length - x)):
                write_statistics(job, window, area, load_doubles(entering - job.radius * (job.value_stride - 1)),
                                 is_sorted, has_moments, WindowRow(row.values + x, row.stride))
            x += DOUBLE_LANES
        if y >= tile.top:
            copy_statistics(job, row, y * job.columns + tile.left, length)


cdef inline bint has_masked_pixel(const uint8_t* mask, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        if mask[i]:
            return True
    return False


cdef inline void replace_sorted(double* window, Py_ssize_t area, vd leaving, vd entering) noexcept nogil:
    """Remove `leaving` from the ascending `window`, and insert `entering`. The value after the window is infinite."""
    cdef vd current = load_doubles(window), previous = splat_double(-INFINITY), following, remaining
    cdef Py_ssize_t i
    for i in range(area):
        following = load_doubles(window + (i + 1) * DOUBLE_LANES)
        remaining = choose_if_less(current, leaving, current, following)
        store_doubles(window + i * DOUBLE_LANES, vmax_doubles(previous, vmin_doubles(remaining, entering)))
        previous, current = remaining, following


cdef inline void store_feature(WindowRow row, Py_ssize_t feature, vd values) noexcept nogil:
    store_doubles(row.values + feature * row.stride, values)


cdef inline vd load_feature(WindowRow row, Py_ssize_t feature) noexcept nogil:
    return load_doubles(row.values + feature * row.stride)


cdef inline void write_statistics(const WindowJob* job, const double* window, Py_ssize_t area, vd centre,
                                  bint is_sorted, bint has_moments, WindowRow out) noexcept nogil:
    # Summing differences from the centre pixel gives a constant window its exact mean.
    cdef vd zero = splat_double(0), infinity = splat_double(INFINITY), count = zero, total = zero, value
    cdef Py_ssize_t i
    for i in range(area):
        value = load_doubles(window + i * DOUBLE_LANES)
        count = count + choose_if_less(value, infinity, splat_double(1), zero)
        total = total + choose_if_less(value, infinity, value - centre, zero)
    if has_moments:
        write_moments(window, area, count, centre + total / count, out)
    if is_sorted:
        write_quantiles(window, count, out)
    if job.first_order_maps[ROBUST_MEAN_DEVIATION] != NULL:
        write_robust_deviation(window, area, out)


cdef inline void write_moments(const double* window, Py_ssize_t area, vd count, vd mean, WindowRow out) noexcept nogil:
    cdef vd zero = splat_double(0), one = splat_double(1), value, deviation, square
    cdef vd absolute = zero, second = zero, third = zero, fourth = zero, weight = one / count
    cdef Py_ssize_t i
    for i in range(area):
        value = load_doubles(window + i * DOUBLE_LANES)
        deviation = choose_if_less(value, splat_double(INFINITY), value - mean, zero)
        square = deviation * deviation
        absolute = absolute + vabs_doubles(deviation)
        second = second + square
        third = third + square * deviation
        fourth = fourth + square * square
    cdef vd variance = second * weight, energy = second + count * mean * mean
    cdef vd scale = choose_if_less(splat_double(1e-150), variance, one / variance, zero)
    store_feature(out, MEAN, mean)
    store_feature(out, MEAN_DEVIATION, absolute * weight)
    store_feature(out, VARIANCE, variance)
    store_feature(out, SKEWNESS, third * weight * scale * vsqrt_doubles(scale))
    store_feature(out, KURTOSIS, fourth * weight * scale * scale)
    store_feature(out, ROOT_MEAN_SQUARED, vsqrt_doubles(energy * weight))
    store_feature(out, ENERGY, energy)
    store_feature(out, TOTAL_ENERGY, energy)


cdef inline vd interpolate_quantile(const double* window, Py_ssize_t count, double fraction) noexcept nogil:
    cdef double position = fraction * (count - 1)
    cdef Py_ssize_t index = <Py_ssize_t>position
    cdef vd below = load_doubles(window + index * DOUBLE_LANES)
    if position == index:
        return below
    return below + (load_doubles(window + (index + 1) * DOUBLE_LANES) - below) * splat_double(position - index)


cdef inline void write_quantiles(const double* window, vd counts, WindowRow out) noexcept nogil:
    """Windows at a border differ in their counts, so each distinct count writes the lanes that have it."""
    cdef double[DOUBLE_LANES] lane_counts
    cdef vd[RANGE + 1] values
    cdef vd mismatch
    cdef Py_ssize_t lane, count, feature, previous_count = 0
    store_doubles(lane_counts, counts)
    for lane in range(DOUBLE_LANES):
        count = <Py_ssize_t>lane_counts[lane]
        if count == 0 or count == previous_count:
            continue
        values[PERCENTILE_10] = interpolate_quantile(window, count, 0.1)
        values[PERCENTILE_90] = interpolate_quantile(window, count, 0.9)
        values[INTERQUARTILE_RANGE] = (interpolate_quantile(window, count, 0.75) -
                                       interpolate_quantile(window, count, 0.25))
        values[MEDIAN] = interpolate_quantile(window, count, 0.5)
        values[MINIMUM] = load_doubles(window)
        values[MAXIMUM] = load_doubles(window + (count - 1) * DOUBLE_LANES)
        values[RANGE] = values[MAXIMUM] - values[MINIMUM]
        mismatch = vabs_doubles(counts - splat_double(count))
        for feature in range(RANGE + 1):
            if previous_count:
                values[feature] = choose_if_less(splat_double(0), mismatch, load_feature(out, feature), values[feature])
            store_feature(out, feature, values[feature])
        previous_count = count


cdef inline void write_robust_deviation(const double* window, Py_ssize_t area, WindowRow out) noexcept nogil:
    """Write the mean absolute deviation of the values from the 10th to the 90th percentile; NaN if there are none."""
    cdef vd low = load_feature(out, PERCENTILE_10), high = load_feature(out, PERCENTILE_90), zero = splat_double(0)
    cdef vd count = zero, total = zero, absolute = zero, value, excess, mean
    cdef Py_ssize_t i
    for i in range(area):
        value = load_doubles(window + i * DOUBLE_LANES)
        excess = vmax_doubles(low - value, value - high)
        count = count + choose_if_less(zero, excess, zero, splat_double(1))
        total = total + choose_if_less(zero, excess, zero, value - low)
    mean = low + total / count
    for i in range(area):
        value = load_doubles(window + i * DOUBLE_LANES)
        excess = vmax_doubles(low - value, value - high)
        absolute = absolute + choose_if_less(zero, excess, zero, vabs_doubles(value - mean))
    store_feature(out, ROBUST_MEAN_DEVIATION, absolute / count)


cdef inline void copy_statistics(const WindowJob* job, WindowRow row, Py_ssize_t start,
                                 Py_ssize_t length) noexcept nogil:
    """Copy each run of pixels inside the mask to the selected maps, whose row begins at the index `start`."""
    cdef const uint8_t* mask = job.mask + start
    cdef const uint8_t* run_end
    cdef Py_ssize_t x = 0, run_length, feature
    while x < length:
        if not mask[x]:
            x += 1
            continue
        run_end = <const uint8_t*>memchr(mask + x, 0, length - x)
        run_length = length - x if run_end == NULL else run_end - mask - x
        for feature in range(ENTROPY):
            if job.first_order_maps[feature] != NULL:
                memcpy(job.first_order_maps[feature] + start + x, row.values + feature * row.stride + x,
                       run_length * sizeof(double))
        x += run_length
