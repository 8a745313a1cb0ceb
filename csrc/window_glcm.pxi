# The features of the symmetric co-occurrence matrix of a square window around each pixel, averaged over directions.
#
# When the window moves one pixel to the right, one column of pairs leaves it and one enters. In a radiograph most of
# them are equal, so for each row and direction:
#   1. Vectors compare the two columns, and list only the pairs that differ.
#   2. Each listed pair updates the matrix and its three marginals. These hold integers, so nothing drifts.
#   3. The features are evaluated only where a count changed, over the window's own range of levels.
# The offset (0, 0) pairs each pixel with itself, so its joint entropy and energy are the first-order ones.
#
# In    see WindowJob. A window's directions without a pair are excluded from its mean.
# Out   the selected maps, at the tile's pixels inside the mask. NaN where no direction has a pair.
# Error Entropies are sums of fixed-point terms, within 1e-12.
from contract cimport (
    CLUSTER_PROMINENCE,
    CLUSTER_SHADE,
    CLUSTER_TENDENCY,
    DIFFERENCE_ENTROPY,
    DIFFERENCE_TERM_COUNT,
    DIFFERENCE_VARIANCE,
    ENTROPY,
    ENTROPY_BITS,
    GLCM_COUNT,
    JOINT_ENERGY,
    JOINT_ENTROPY,
    MAXIMUM_PROBABILITY,
    MCC,
    SUM_ENTROPY,
    UNIFORMITY,
    Tile,
    WindowJob,
)
from libc.math cimport NAN, fabs, sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset
from simd cimport (
    DOUBLE_LANES,
    LANES,
    choose_ints,
    equal_ints,
    lane_indices,
    less_ints,
    load_doubles,
    load_ints,
    shift_up,
    splat_double,
    splat_int,
    store_doubles,
    store_ints,
    store_selected,
    vd,
    vi,
)

# A pair's key is (difference of its levels) << 16 | (lower level), or 0 if a pixel is outside the region.
cdef struct WindowCounts:
    Py_ssize_t stride  # of `joint`
    int32_t* joint  # (difference, lower level): each pair is counted once
    int32_t* by_level  # each pair is counted twice
    int32_t* by_sum
    int32_t* by_difference
    Py_ssize_t pair_count
    Py_ssize_t min_level  # these two enclose the levels that occur
    Py_ssize_t max_level
    int64_t entropy_sum  # over `joint`, of c log2(c), plus c on the diagonal; in fixed point
    int64_t square_sum  # over `joint`, of c squared, doubled on the diagonal

cdef struct WindowScratch:
    WindowCounts counts
    int32_t* keys  # (columns of pairs, padded window height)
    int32_t* leaving  # keys
    int32_t* entering
    int32_t* change_ends  # per step, in those two lists
    double* records  # (1 + tile columns, GLCM_COUNT): the features after each change. The first stays zero
    int32_t* record_indices  # per pixel
    double* totals  # (tile columns, GLCM_COUNT)
    double* direction_counts  # per pixel
    int32_t* present_levels
    double* matrix  # for the MCC
    double* vectors

cdef struct FeatureRange:  # encloses the selected features
    Py_ssize_t start
    Py_ssize_t stop


cdef size_t init_window_scratch(WindowScratch* work, const WindowJob* job, Py_ssize_t columns,
                                void* scratch) noexcept nogil:
    cdef Arena arena = Arena(<char*>scratch, 0)
    cdef Py_ssize_t side = 2 * job.radius + 1, step_count = columns + 2 * side, level_count = job.max_level + 1
    cdef Py_ssize_t max_present = min(level_count, side * side)
    work.counts.stride = level_count
    work.counts.joint = <int32_t*>allocate_floats(&arena, level_count * level_count)
    work.counts.by_level = <int32_t*>allocate_floats(&arena, level_count)
    work.counts.by_sum = <int32_t*>allocate_floats(&arena, 2 * level_count)
    work.counts.by_difference = <int32_t*>allocate_floats(&arena, level_count)
    work.keys = <int32_t*>allocate_floats(&arena, (step_count + side) * round_up(side, LANES))
    work.leaving = <int32_t*>allocate_floats(&arena, step_count * side + LANES)
    work.entering = <int32_t*>allocate_floats(&arena, step_count * side + LANES)
    work.change_ends = <int32_t*>allocate_floats(&arena, step_count)
    work.records = <double*>allocate_floats(&arena, 2 * (1 + columns) * GLCM_COUNT)
    work.record_indices = <int32_t*>allocate_floats(&arena, columns)
    work.totals = <double*>allocate_floats(&arena, 2 * columns * GLCM_COUNT)
    work.direction_counts = <double*>allocate_floats(&arena, 2 * columns)
    work.present_levels = <int32_t*>allocate_floats(&arena, level_count)
    work.matrix = <double*>allocate_floats(&arena, 2 * max_present * max_present)
    work.vectors = <double*>allocate_floats(&arena, 2 * 3 * max_present)
    return arena.used


cdef size_t get_glcm_maps_scratch_size(const WindowJob* job, const Tile* tile) noexcept nogil:
    cdef WindowScratch work
    return init_window_scratch(&work, job, tile.right - tile.left, NULL)


cdef void write_glcm_maps(const WindowJob* job, const Tile* tile, void* scratch) noexcept nogil:
    cdef WindowScratch work
    cdef FeatureRange selected = FeatureRange(GLCM_COUNT, 0)
    cdef Py_ssize_t feature, y, left, right
    cdef const uint8_t* mask
    memset(scratch, 0, init_window_scratch(&work, job, tile.right - tile.left, scratch))
    for feature in range(GLCM_COUNT):
        if job.glcm_maps[feature] != NULL:
            selected = FeatureRange(min(selected.start, feature), feature + 1)
    for y in range(tile.top, tile.bottom):
        mask, left, right = job.mask + y * job.columns, tile.left, tile.right
        while left < right and not mask[left]:
            left += 1
        while left < right and not mask[right - 1]:
            right -= 1
        if left < right and selected.stop:
            write_glcm_row(job, y, left, right - left, selected, &work)
        if left < right and (job.first_order_maps[ENTROPY] != NULL or job.first_order_maps[UNIFORMITY] != NULL):
            write_histogram_row(job, y, left, right - left, &work)


cdef void write_glcm_row(const WindowJob* job, Py_ssize_t y, Py_ssize_t left, Py_ssize_t length, FeatureRange selected,
                         const WindowScratch* work) noexcept nogil:
    cdef Py_ssize_t start = y * job.columns + left, direction, feature, width, x
    cdef const uint8_t* mask = job.mask + start
    cdef double* totals = work.totals
    cdef double* direction_counts = work.direction_counts
    cdef double* out
    cdef const double* record
    cdef vd total
    memset(direction_counts, 0, length * sizeof(double))
    for direction in range(job.direction_count):
        width = list_changed_pairs(job, y, left, length, job.offsets[2 * direction], job.offsets[2 * direction + 1],
                                   work)
        if JOINT_ENERGY <= selected.start and selected.stop <= JOINT_ENTROPY + 1:
            slide_joint_counts(job, mask, length, width, work)
        else:
            slide_all_counts(job, mask, length, width, work)
        for x in range(length):
            direction_counts[x] += work.record_indices[x] != 0
        feature = selected.start - selected.start % DOUBLE_LANES
        while feature < selected.stop:
            for x in range(length):
                record = work.records + work.record_indices[x] * GLCM_COUNT
                total = load_doubles(totals + x * GLCM_COUNT + feature) if direction else splat_double(0)
                store_doubles(totals + x * GLCM_COUNT + feature, total + load_doubles(record + feature))
            feature += DOUBLE_LANES
    for x in range(length):
        direction_counts[x] = 1 / direction_counts[x] if direction_counts[x] else NAN
    for feature in range(selected.start, selected.stop):
        if job.glcm_maps[feature] != NULL:
            out = job.glcm_maps[feature] + start
            for x in range(length):
                if mask[x]:
                    out[x] = totals[x * GLCM_COUNT + feature] * direction_counts[x]


cdef void write_histogram_row(const WindowJob* job, Py_ssize_t y, Py_ssize_t left, Py_ssize_t length,
                              const WindowScratch* work) noexcept nogil:
    cdef Py_ssize_t start = y * job.columns + left, x
    cdef const double* record
    slide_joint_counts(job, job.mask + start, length, list_changed_pairs(job, y, left, length, 0, 0, work), work)
    for x in range(length):
        record = work.records + work.record_indices[x] * GLCM_COUNT
        if job.mask[start + x] and job.first_order_maps[ENTROPY] != NULL:
            job.first_order_maps[ENTROPY][start + x] = record[JOINT_ENTROPY]
        if job.mask[start + x] and job.first_order_maps[UNIFORMITY] != NULL:
            job.first_order_maps[UNIFORMITY][start + x] = record[JOINT_ENERGY]


cdef Py_ssize_t list_changed_pairs(const WindowJob* job, Py_ssize_t y, Py_ssize_t left, Py_ssize_t length,
                                   Py_ssize_t dy, Py_ssize_t dx, const WindowScratch* work) noexcept nogil:
    """List the changes of a window that starts empty and covers `length` pixels. Return its columns of pairs."""
    cdef Py_ssize_t width = 2 * job.radius + 1 - dx, height = 2 * job.radius + 1 - max(dy, -dy)
    cdef Py_ssize_t key_stride = round_up(height, LANES), level_stride = job.level_stride, count = 0, step, row
    cdef const int32_t* first_levels = job.levels + left * level_stride + y + max(0, -dy)
    cdef const int32_t* second_levels = first_levels + dx * level_stride + dy
    cdef int32_t* keys = work.keys
    cdef int32_t* leaving = work.leaving
    cdef int32_t* entering = work.entering
    cdef vi first, second, lower, old_keys, new_keys, is_changed
    memset(keys, 0, width * key_stride * sizeof(int32_t))
    for step in range(length + width - 1):
        row = 0
        while row < height:
            first, second = load_ints(first_levels + row), load_ints(second_levels + row)
            lower = choose_ints(less_ints(first, second), first, second)
            new_keys = shift_up(first + second - lower - lower, 16) | lower
            new_keys = new_keys & less_ints(splat_int(0), lower) & less_ints(lane_indices(), splat_int(height - row))
            old_keys = load_ints(keys + row)
            store_ints(keys + width * key_stride + row, new_keys)
            is_changed = ~equal_ints(old_keys, new_keys)
            store_selected(leaving + count, old_keys, is_changed)
            count += store_selected(entering + count, new_keys, is_changed)
            row += LANES
        work.change_ends[step] = count
        keys += key_stride
        first_levels += level_stride
        second_levels += level_stride
    # One more step lists the last window's pairs, whose removal leaves the counts at zero for the next row.
    for step in range(width):
        memcpy(leaving + count, keys + step * key_stride, height * sizeof(int32_t))
        count += height
    work.change_ends[length + width - 1] = count
    return width


cdef void slide_joint_counts(const WindowJob* job, const uint8_t* mask, Py_ssize_t length, Py_ssize_t width,
                             const WindowScratch* work) noexcept nogil:
    slide_counts(job, mask, length, width, work, False)


cdef void slide_all_counts(const WindowJob* job, const uint8_t* mask, Py_ssize_t length, Py_ssize_t width,
                           const WindowScratch* work) noexcept nogil:
    slide_counts(job, mask, length, width, work, True)


cdef inline void slide_counts(const WindowJob* job, const uint8_t* mask, Py_ssize_t length, Py_ssize_t width,
                              const WindowScratch* work, bint has_marginals) noexcept nogil:
    """Apply the listed changes, and write each pixel's index in `work.records`."""
    cdef WindowCounts counts = work.counts
    cdef const int64_t* entropy_terms = job.entropy_terms
    cdef const int32_t* change_ends = work.change_ends + width - 1
    cdef Py_ssize_t change = 0, evaluated_change = 0, record_count = 0, record_index = 0, x
    cdef double* record
    counts.pair_count = counts.entropy_sum = counts.square_sum = counts.max_level = 0
    counts.min_level = job.max_level
    for x in range(length):
        while change < change_ends[x]:
            update_counts(&counts, entropy_terms, work.leaving[change], -1, has_marginals)
            update_counts(&counts, entropy_terms, work.entering[change], 1, has_marginals)
            change += 1
        if change != evaluated_change and mask[x]:
            evaluated_change, record_index = change, 0
            if counts.pair_count:
                record_count += 1
                record_index, record = record_count, work.records + record_count * GLCM_COUNT
                write_joint_features(&counts, job, record)
                if has_marginals:
                    write_marginal_features(&counts, job, work, record)
        work.record_indices[x] = record_index
    for change in range(change, change_ends[length]):
        update_counts(&counts, entropy_terms, work.leaving[change], -1, has_marginals)


cdef inline void update_counts(WindowCounts* counts, const int64_t* entropy_terms, int32_t key, int increment,
                               bint has_marginals) noexcept nogil:
    if not key:
        return
    cdef Py_ssize_t lower = key & 0xffff, difference = key >> 16
    cdef int64_t is_diagonal = difference == 0
    cdef int32_t* cell = counts.joint + difference * counts.stride + lower
    cdef int64_t smaller = cell[0] - (increment < 0)  # of the count before and after
    cell[0] += increment
    counts.pair_count += increment
    counts.entropy_sum += increment * (entropy_terms[smaller + 1] - entropy_terms[smaller] +
                                       (is_diagonal << ENTROPY_BITS))
    counts.square_sum += increment * ((2 * smaller + 1) << is_diagonal)
    if has_marginals:
        counts.by_level[lower] += increment
        counts.by_level[lower + difference] += increment
        counts.by_sum[2 * lower + difference] += increment
        counts.by_difference[difference] += increment
        if increment > 0:
            counts.min_level = min(counts.min_level, lower)
            counts.max_level = max(counts.max_level, lower + difference)


cdef inline double convert_entropy(const WindowJob* job, int64_t term_sum, Py_ssize_t total) noexcept nogil:
    """Return the entropy of counts c that add up to `total`, from the fixed-point sum of c log2(c)."""
    return (job.entropy_terms[total] - term_sum) * job.reciprocals[total] * (1.0 / (<int64_t>1 << ENTROPY_BITS))


cdef inline void write_joint_features(const WindowCounts* counts, const WindowJob* job, double* out) noexcept nogil:
    # Symmetrising halves each probability off the diagonal, which adds one bit for each pair there.
    cdef int64_t term_sum = counts.entropy_sum - (<int64_t>counts.pair_count << ENTROPY_BITS)
    out[JOINT_ENTROPY] = convert_entropy(job, term_sum, counts.pair_count)
    out[JOINT_ENERGY] = counts.square_sum / (2.0 * counts.pair_count * counts.pair_count)


cdef inline void write_marginal_features(WindowCounts* counts, const WindowJob* job, const WindowScratch* work,
                                         double* out) noexcept nogil:
    cdef const int64_t* entropy_terms = job.entropy_terms
    cdef Py_ssize_t total = counts.pair_count, present_count = 0, level, k, i
    cdef int64_t count, level_terms = 0, difference_terms = 0, sum_terms = 0, level_sum = 0, square_sum = 0
    cdef double p = job.reciprocals[total], mean, variance
    cdef double[GLCM_COUNT] cluster
    cdef vd terms

    for level in range(counts.min_level, counts.max_level + 1):
        count = counts.by_level[level]
        work.present_levels[present_count] = level
        present_count += count != 0
        level_terms += entropy_terms[count]
        level_sum += count * level
        square_sum += count * level * level
    counts.min_level, counts.max_level = work.present_levels[0], work.present_levels[present_count - 1]
    mean = level_sum / (2.0 * total)
    variance = (2 * total * square_sum - level_sum * level_sum) * (0.25 * p * p)

    cdef vd[DIFFERENCE_TERM_COUNT] weighted_sums
    for i in range(DIFFERENCE_TERM_COUNT // DOUBLE_LANES):
        weighted_sums[i] = splat_double(0)
    cdef int64_t difference_sum = 0, contrast_sum = 0
    for k in range(counts.max_level - counts.min_level + 1):
        count = counts.by_difference[k]
        difference_terms += entropy_terms[count]
        difference_sum += count * k
        contrast_sum += count * k * k
        for i in range(DIFFERENCE_TERM_COUNT // DOUBLE_LANES):
            terms = load_doubles(job.difference_terms + k * DIFFERENCE_TERM_COUNT + i * DOUBLE_LANES)
            weighted_sums[i] = weighted_sums[i] + splat_double(count) * terms
    for i in range(DIFFERENCE_TERM_COUNT // DOUBLE_LANES):
        store_doubles(out + i * DOUBLE_LANES, weighted_sums[i] * splat_double(p))
    out[DIFFERENCE_VARIANCE] = (total * contrast_sum - difference_sum * difference_sum) * p * p
    out[DIFFERENCE_ENTROPY] = convert_entropy(job, difference_terms, total)

    cluster[CLUSTER_TENDENCY] = cluster[CLUSTER_SHADE] = cluster[CLUSTER_PROMINENCE] = 0
    for k in range(2 * counts.min_level, 2 * counts.max_level + 1):
        count = counts.by_sum[k]
        sum_terms += entropy_terms[count]
        add_cluster_terms(cluster, count * p, k - 2 * mean)
    for i in range(CLUSTER_TENDENCY, CLUSTER_PROMINENCE + 1):
        out[i] = cluster[i]
    out[SUM_ENTROPY] = convert_entropy(job, sum_terms, total)

    cdef Marginal marginal = Marginal(mean, variance, convert_entropy(job, level_terms, 2 * total), present_count)
    derive_joint_features(out, marginal, marginal)
    if job.glcm_maps[MAXIMUM_PROBABILITY] != NULL or job.glcm_maps[MCC] != NULL:
        write_matrix_features(counts, job, work, present_count, out)


cdef inline void write_matrix_features(const WindowCounts* counts, const WindowJob* job, const WindowScratch* work,
                                       Py_ssize_t size, double* out) noexcept nogil:
    """The MCC is the second largest absolute eigenvalue of p[i, j] / sqrt(px[i] px[j]), on the `size` present levels.

    The largest is 1, with the eigenvector sqrt(px). Subtracting that term leaves a matrix of rank below `size`, so up
    to three levels its trace and norm determine its eigenvalues.
    """
    cdef const int32_t* levels = work.present_levels
    cdef double* scales = work.vectors
    cdef double half_p = job.reciprocals[2 * counts.pair_count], trace = 0, squared_norm = 0, expected, value
    cdef Py_ssize_t i, j
    cdef int32_t count, max_count = 0
    for i in range(size):
        scales[i] = job.reciprocal_roots[counts.by_level[levels[i]]]
        expected = counts.by_level[levels[i]] * half_p
        for j in range(i):
            count = counts.joint[(levels[i] - levels[j]) * counts.stride + levels[j]]
            max_count = max(max_count, count)
            value = (count - expected * counts.by_level[levels[j]]) * scales[i] * scales[j]
            work.matrix[i * size + j] = value
            squared_norm += 2 * value * value
        count = 2 * counts.joint[levels[i]]
        max_count = max(max_count, count)
        value = count * scales[i] * scales[i] - expected
        work.matrix[i * size + i] = value
        trace += value
        squared_norm += value * value
    out[MAXIMUM_PROBABILITY] = max_count * half_p
    if size == 1:
        out[MCC] = job.is_constant
    elif size == 2:
        out[MCC] = fabs(trace)
    elif size == 3:
        out[MCC] = 0.5 * (fabs(trace) + sqrt(max(2 * squared_norm - trace * trace, 0.0)))
    elif job.glcm_maps[MCC] != NULL:
        out[MCC] = compute_spectral_radius(work.matrix, size, min(sqrt(squared_norm), 1.0), work.vectors)
