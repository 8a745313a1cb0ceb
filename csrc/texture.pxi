# The counts behind all five texture matrices (co-occurrence, run length, size zone, dependence, grey-tone difference),
# in one pass over a region.
#
# In a radiograph most neighbours share a level, and per-pixel increments would serialise on a few counters. So vectors
# compare whole rows, and only the positions where the level changes are listed and counted. The rest is derived:
# a run of n pixels holds n - 1 equal pairs. Zones are runs along x, joined where they touch in the row above.
#
# In    float32 or float64 pixels; a mask of the same shape or NULL; ascending edges, (levels), that span the region's
#       values. A value's level is the number of edges at or below it.
# Out   see TextureCounts. Returns the number of zones.
from contract cimport FLOAT32, Image, TextureCounts
from libc.math cimport INFINITY, nextafterf
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset
from simd cimport (
    LANES,
    choose_ints,
    equal_ints,
    gather,
    lane_indices,
    last_lane,
    less,
    less_ints,
    load,
    load_ints,
    load_u8,
    mask_bits,
    running_sum,
    splat,
    splat_int,
    store_ints,
    store_selected,
    subtract_f64,
    truncate_to_int,
    vf,
    vi,
    vmax,
    vmin,
)

cdef enum:
    MAX_LEVELS = 8208  # the wrapper allows 8,192, and a bin width adds up to three

cdef struct TextureRow:  # valid from -CACHE_LINE to columns + 2 * CACHE_LINE
    int32_t* levels
    int32_t* run_indices  # of the runs along x
    int32_t* runs[3]  # per downward direction: each run's index in counts.runs if it ends in this row

cdef struct TextureScratch:
    TextureRow rows[3]  # a ring
    int32_t* lists[4]
    float* edges


cdef size_t init_texture_scratch(TextureScratch* work, Py_ssize_t columns, void* scratch) noexcept nogil:
    cdef Arena arena = Arena(<char*>scratch, 0)
    cdef Py_ssize_t i, j, size = pad_to_odd_lines(columns + 3 * CACHE_LINE)
    for i in range(3):
        work.rows[i].levels = <int32_t*>allocate_floats(&arena, size) + CACHE_LINE
        work.rows[i].run_indices = <int32_t*>allocate_floats(&arena, size) + CACHE_LINE
        for j in range(3):
            work.rows[i].runs[j] = <int32_t*>allocate_floats(&arena, size) + CACHE_LINE
    for i in range(4):
        work.lists[i] = <int32_t*>allocate_floats(&arena, 3 * size)
    work.edges = allocate_floats(&arena, MAX_LEVELS)
    return arena.used


cdef size_t get_texture_scratch_size(Py_ssize_t columns) noexcept nogil:
    cdef TextureScratch work
    return init_texture_scratch(&work, columns, NULL)


cdef Py_ssize_t count_texture(const Image* image, const uint8_t* mask, const double* edges,
                              const TextureCounts* counts, void* scratch) noexcept nogil:
    cdef TextureScratch work
    cdef Py_ssize_t y, n = image.columns, bins = counts.levels - 1, n_runs = 0
    cdef double scale = (bins - 1) / (edges[bins - 1] - edges[0]) if bins > 1 else 0
    cdef TextureRow* row
    cdef TextureRow* above
    memset(scratch, 0, init_texture_scratch(&work, n, scratch))
    for y in range(bins):  # a float32 is >= an edge if and only if it is >= the edge rounded up
        work.edges[y] = <float>edges[y]
        work.edges[y] = nextafterf(work.edges[y], INFINITY) if work.edges[y] < edges[y] else work.edges[y]
    for y in range(image.rows + 1):  # an empty row after the last ends every run
        row, above = &work.rows[y % 3], &work.rows[(y + 2) % 3]
        if y == image.rows:
            memset(row.levels, 0, n * sizeof(int32_t))
        else:
            find_levels(image, mask, y, edges, work.edges, bins, scale, row.levels)
            if counts.level_image != NULL:
                memcpy(counts.level_image + y * n, row.levels, n * sizeof(int32_t))
        n_runs = count_along_row(row, n, n_runs, counts, &work)
        count_between_rows(row, above, n, counts, &work)
        count_neighbourhoods(work.rows[(y + 1) % 3].levels, above.levels, row.levels, n, counts, &work)
    return collect_zones(counts, n_runs)


cdef inline void find_levels(const Image* image, const uint8_t* mask, Py_ssize_t y, const double* edges,
                             const float* float_edges, Py_ssize_t bins, double scale, int32_t* out) noexcept nogil:
    """Edges are evenly spaced up to rounding, so compute the nearest edge and compare with it."""
    cdef Py_ssize_t n = image.columns, x = 0, nearest
    cdef const float* floats = <const float*>image.pixels + y * n
    cdef vf values, position, offset = splat(<float>((float_edges[0] - edges[0]) * scale + 0.5))
    cdef vi inside = splat_int(-1), nearest_edge
    cdef double value
    if image.type != FLOAT32 and n >= LANES and scale < 1e30:
        find_double_levels(<const double*>image.pixels + y * n, mask, y * n, n, edges, bins, scale, out)
        return
    while x < n and image.type == FLOAT32 and n >= LANES and scale < 1e30:
        x = min(x, n - LANES)
        if mask != NULL:
            inside = less_ints(splat_int(0), load_u8(mask + y * n + x))
        if mask_bits(inside):
            values = load(floats + x)
            position = (values - splat(float_edges[0])) * splat(<float>scale) + offset
            nearest_edge = truncate_to_int(vmin(vmax(position, splat(0)), splat(bins - 1)))
            store_ints(out + x,
                       inside & (nearest_edge + splat_int(1) + less(values, gather(float_edges, nearest_edge))))
        else:
            store_ints(out + x, inside)
        x += LANES
    for x in range(x, n):
        out[x] = 0
        if mask == NULL or mask[y * n + x]:
            value = floats[x] if image.type == FLOAT32 else (<const double*>image.pixels)[y * n + x]
            nearest = <Py_ssize_t>min((value - edges[0]) * min(scale, 1e308) + 0.5, bins - 1.0)
            out[x] = nearest + (value >= edges[nearest])


cdef inline void find_double_levels(const double* values, const uint8_t* mask, Py_ssize_t mask_offset, Py_ssize_t n,
                                    const double* edges, Py_ssize_t bins, double scale, int32_t* out) noexcept nogil:
    """float32 suffices to find the nearest edge, but not to compare with it."""
    cdef double first_edge[LANES]
    cdef int32_t nearest[LANES]
    cdef Py_ssize_t x = 0, lane
    cdef vf position
    cdef vi inside = splat_int(-1)
    for lane in range(LANES):
        first_edge[lane] = edges[0]
    while x < n:
        x = min(x, n - LANES)
        if mask != NULL:
            inside = less_ints(splat_int(0), load_u8(mask + mask_offset + x))
        if mask_bits(inside):
            position = subtract_f64(values + x, first_edge) * splat(<float>scale) + splat(0.5)
            store_ints(nearest, truncate_to_int(vmin(vmax(position, splat(0)), splat(bins - 1))))
            for lane in range(LANES):
                out[x + lane] = nearest[lane] + (values[x + lane] >= edges[nearest[lane]])
        else:
            store_ints(out + x, inside)
        x += LANES
    if mask != NULL:
        for x in range(n):
            out[x] &= -<int32_t>(mask[mask_offset + x] != 0)


cdef inline Py_ssize_t count_along_row(const TextureRow* row, Py_ssize_t n, Py_ssize_t n_runs,
                                       const TextureCounts* counts, const TextureScratch* work) noexcept nogil:
    """Count the runs along x, and index them as initial zones. Returns the total run count."""
    cdef int32_t* starts = work.lists[0]
    cdef int32_t* pair_list = work.lists[1]
    cdef int32_t* run_list = work.lists[2]
    cdef int32_t* run_levels = counts.zone_levels + n_runs
    cdef const int32_t* levels = row.levels
    cdef int32_t* run_indices = row.run_indices
    cdef vi level, length, change, sums, run_index = splat_int(n_runs - 1), n_levels = splat_int(counts.levels)
    cdef Py_ssize_t x = 0, count = 0
    while x <= n:
        level = load_ints(levels + x)
        change = ~equal_ints(level, load_ints(levels + x - 1))
        store_selected(run_levels + count, level, change)
        count += store_selected(starts + count, lane_indices() + splat_int(x), change)
        sums = running_sum(change)
        store_ints(run_indices + x, run_index - sums)
        run_index = run_index - last_lane(sums)
        x += LANES
    x, count = 0, max(0, count - 1)  # the last change leads out of the region
    while x < count:
        level, length = load_ints(run_levels + x), load_ints(starts + x + 1) - load_ints(starts + x)
        store_ints(counts.zone_sizes + n_runs + x, length)
        store_ints(counts.parents + n_runs + x, lane_indices() + splat_int(n_runs + x))
        store_ints(pair_list + x, level * n_levels + load_ints(run_levels + x + 1))
        store_ints(run_list + x, length * n_levels + level)
        x += LANES
    increment_counts(pair_list, run_list, count, counts.pairs, counts.runs)
    return n_runs + count


cdef inline void increment_counts(const int32_t* pair_list, const int32_t* run_list, Py_ssize_t n, int32_t* pairs,
                                  int32_t* runs) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        pairs[pair_list[i]] += 1
        runs[run_list[i]] += 1


cdef inline void count_between_rows(const TextureRow* current, const TextureRow* previous, Py_ssize_t n,
                                    const TextureCounts* counts, const TextureScratch* work) noexcept nogil:
    """Count the runs that end between two rows, in three directions, and join the zones that touch there."""
    cdef TextureRow row = current[0], above = previous[0]
    cdef int32_t* pair_list = work.lists[0]
    cdef int32_t* run_list = work.lists[1]
    cdef int32_t* lower = work.lists[2]
    cdef int32_t* upper = work.lists[3]
    cdef int32_t levels = counts.levels, matrix = counts.levels * counts.lengths
    cdef vi zero = splat_int(0), level, run, ended, left, touching
    cdef vi above_levels[3]
    cdef vi same[3]
    cdef Py_ssize_t x = -1, count = 0, joins = 0, i
    while x <= n:
        level = load_ints(row.levels + x)
        for i in range(3):
            above_levels[i] = load_ints(above.levels + x + i - 1)
        if not mask_bits(less_ints(zero, level | above_levels[0] | above_levels[1] | above_levels[2])):
            x += LANES
            continue
        for i in range(3):
            same[i], run = equal_ints(above_levels[i], level), load_ints(above.runs[i] + x + i - 1)
            ended = ~same[i] & less_ints(zero, above_levels[i])
            store_selected(run_list + count, run, ended)
            count += store_selected(pair_list + count,
                                    (above_levels[i] + splat_int((i + 1) * levels)) * splat_int(levels) + level, ended)
            run = choose_ints(same[i], run, level + splat_int((i + 1) * matrix))
            store_ints(row.runs[i] + x, run + splat_int(levels))
        # Each pair of runs along x is listed once: where their overlap starts, or where only their corners meet.
        left = equal_ints(level, load_ints(row.levels + x - 1))
        touching = less_ints(zero, level) & choose_ints(same[1], ~(left & same[0]), same[0] & ~left)
        store_selected(lower + joins, load_ints(row.run_indices + x), touching)
        joins += store_selected(upper + joins,
                                choose_ints(same[1], load_ints(above.run_indices + x),
                                            load_ints(above.run_indices + x - 1)), touching)
        touching = less_ints(zero, level) & ~same[1] & same[2] & ~equal_ints(level, load_ints(row.levels + x + 1))
        store_selected(lower + joins, load_ints(row.run_indices + x), touching)
        joins += store_selected(upper + joins, load_ints(above.run_indices + x + 1), touching)
        x += LANES
    increment_counts(pair_list, run_list, count, counts.pairs, counts.runs)
    join_zones(lower, upper, joins, counts.parents)


cdef inline void join_zones(int32_t* lower, int32_t* upper, Py_ssize_t n, int32_t* parents) noexcept nogil:
    """Union-find: a new run inherits the zone it touches. Roots are searched only if it touches two."""
    cdef Py_ssize_t i, count = 0
    cdef int32_t run, a, b
    for i in range(n):
        run = lower[i]
        a, b = parents[run], parents[parents[upper[i]]]
        parents[run] = b
        lower[count], upper[count] = a, b
        count += (a != run) & (a != b)
    for i in range(count):
        a, b = find_root(parents, lower[i]), find_root(parents, upper[i])
        parents[max(a, b)] = min(a, b)


cdef inline void count_neighbourhoods(const int32_t* above, const int32_t* row, const int32_t* below, Py_ssize_t n,
                                      const TextureCounts* counts, const TextureScratch* work) noexcept nogil:
    cdef const int32_t* rows[3]
    cdef int32_t* dependence_list = work.lists[0]
    cdef int32_t* tone_list = work.lists[1]
    cdef int32_t* differences = work.lists[2]
    cdef int32_t* dependence = counts.dependence
    cdef int64_t* tone_sums = counts.tone_sums
    cdef vi zero = splat_int(0), level, neighbour, total, inside, equals, listed, difference
    cdef Py_ssize_t x = 0, count = 0, i, j
    rows[0], rows[1], rows[2] = above, row, below
    while x < n:
        level = load_ints(row + x)
        if not mask_bits(less_ints(zero, level)):
            x += LANES
            continue
        total = inside = equals = zero
        for i in range(3):
            for j in range(3):
                if i != 1 or j != 1:
                    neighbour = load_ints(rows[i] + x + j - 1)
                    total = total + neighbour
                    inside = inside - less_ints(zero, neighbour)
                    equals = equals - equal_ints(level, neighbour)
        listed = less_ints(zero, level) & less_ints(equals, splat_int(8))
        difference = level * inside - total
        store_selected(dependence_list + count, level * splat_int(9) + equals, listed)
        store_selected(tone_list + count, level * splat_int(9) + inside, listed)
        count += store_selected(differences + count,
                                choose_ints(less_ints(difference, zero), zero - difference, difference), listed)
        x += LANES
    for i in range(count):
        dependence[dependence_list[i]] += 1
        tone_sums[tone_list[i]] += differences[i]


cdef inline int32_t find_root(int32_t* parents, int32_t run) noexcept nogil:
    run = parents[parents[run]]  # two steps without a branch reach the root nearly always
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


cdef Py_ssize_t collect_zones(const TextureCounts* counts, Py_ssize_t n_runs) noexcept nogil:
    """A parent always has the lower index, so one pass from the end carries every size to its root."""
    cdef Py_ssize_t run, count = 0
    cdef int32_t* sizes = counts.zone_sizes
    for run in range(n_runs - 1, -1, -1):
        sizes[counts.parents[run]] += sizes[run] * (counts.parents[run] != run)
    for run in range(n_runs):
        sizes[count] = sizes[run]
        counts.zone_levels[count] = counts.zone_levels[run]
        count += (counts.parents[run] == run) & (counts.zone_levels[run] != 0)
    return count
