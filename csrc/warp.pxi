# Anti-aliased affine resampling, straight from the stored pixel type.
#
# Output (u, v) lies at x = a u + b v + c, y = d u + e v + f, in pixel indices. An output row is thus a slanted line,
#
#   y = (d / a) x + (e - b d / a) v + (f - c d / a),
#
# so a vertical filter can take every column to that line, and a horizontal one then runs along it (Catmull and
# Smith's two passes). Both are triangles, as wide as the outputs are apart and at least a pixel. As in `resize`, the
# second pass works on transposed rows. One routine serves both: each lane has its own centre and makes its own weights,
# so there is no gather. Centres beyond the image move to its edge, and only taps inside it count.
#
# In    |a| >= |b| and a != 0: the caller swaps u and v otherwise.
# Error that of moving a sample by 4 * FLT_EPSILON * the image's side, and the rounding of `resize`.
from contract cimport FLOAT32, UINT8, UINT16, Affine, Image
from libc.math cimport fabs
from libc.stdint cimport int32_t, uint8_t, uint16_t
from libc.string cimport memset
from simd cimport (
    LANES,
    lane_indices,
    load,
    splat,
    splat_int,
    store,
    to_float,
    transpose,
    vabs,
    vf,
    vmax,
    vmin,
)

cdef enum:
    RUNS = 4  # vectors filtered together, so that their sums are independent dependency chains


# A triangle filter over `length` rows, for `runs * LANES` adjacent columns whose centres are `slope` rows apart.
cdef struct Triangle:
    int32_t length
    int32_t taps
    double radius
    double span  # from the first centre to the last
    float slope
    float steepness

# The rows that up to LANES applications of a Triangle read. Separate arrays let the compiler vectorise their setup.
cdef struct Windows:
    int32_t first[LANES]
    int32_t middle[LANES]
    float offset[LANES]  # of the first centre from the first row, as are the two limits
    float min_offset[LANES]
    float max_offset[LANES]
    float slope[LANES]  # as a loop invariant, its product would be hoisted and not fused, which changes the rounding


cdef inline double clamp_coordinate(double value, double last) noexcept nogil:
    return min(max(value, 0.0), last)


cdef inline Triangle make_triangle(Py_ssize_t length, double slope, float radius, int runs) noexcept nogil:
    cdef int32_t taps = <int32_t>min(2 * radius + (runs * LANES - 1) * fabs(slope) + 1, <double>length)
    return Triangle(length, taps, radius, (runs * LANES - 1) * slope, slope, 1 / radius)


cdef inline void place_window(const Triangle* triangle, double centre, Windows* windows, int index) noexcept nogil:
    cdef double near = clamp_coordinate(centre, triangle.length - 1)
    cdef double far = clamp_coordinate(centre + triangle.span, triangle.length - 1)
    cdef int32_t first = min(<int32_t>(min(near, far) - triangle.radius + 1), triangle.length - triangle.taps)
    first = max(first, 0)
    windows.first[index], windows.middle[index] = first, <int32_t>(0.5 * (near + far + 1))
    windows.offset[index], windows.slope[index] = centre - first, triangle.slope
    windows.min_offset[index], windows.max_offset[index] = -first, triangle.length - 1 - first


cdef inline void filter_lanes(const pixel* pixels, Py_ssize_t stride, const Triangle* triangle, const Windows* windows,
                              int index, int runs, float* out) noexcept nogil:
    """out[i] = column i, filtered around the centre of window `index` plus i * slope, for i < runs * LANES."""
    cdef const pixel* row = pixels + windows.first[index] * stride
    cdef const pixel* middle = pixels + windows.middle[index] * stride
    cdef vf distance[RUNS]
    cdef vf sums[RUNS]
    cdef vf totals[RUNS]
    cdef vf weight
    cdef Py_ssize_t j, _
    for j in range(runs):
        distance[j] = (splat(windows.offset[index]) +
                       to_float(lane_indices() + splat_int(j * LANES)) * splat(windows.slope[index]))
        distance[j] = vmin(vmax(distance[j], splat(windows.min_offset[index])), splat(windows.max_offset[index]))
        sums[j] = splat(0)
        totals[j] = splat(0)
    for _ in range(triangle.taps):
        for j in range(runs):
            weight = vmax(splat(1) - splat(triangle.steepness) * vabs(distance[j]), splat(0))
            sums[j] = sums[j] + weight * subtract_pixels(row + j * LANES, middle + j * LANES)
            totals[j] = totals[j] + weight
            distance[j] = distance[j] - splat(1)
        row += stride
    for j in range(runs):
        store(out + j * LANES, load_pixels(middle + j * LANES) + sums[j] / totals[j])


cdef inline void filter_line(const pixel* pixels, const Image* image, Py_ssize_t left, Py_ssize_t right, double start,
                             double slope, float radius, float* out) noexcept nogil:
    """out[x - left] = column x, filtered around row start + x * slope, for left <= x < right."""
    cdef Py_ssize_t x = left, row
    cdef double centre
    cdef float total, weighted, weight, base
    cdef Triangle long_run = make_triangle(image.rows, slope, radius, RUNS)
    cdef Triangle short_run = make_triangle(image.rows, slope, radius, 1)
    cdef Windows window
    if right - left < LANES:
        for x in range(left, right):
            centre, total, weighted = clamp_coordinate(start + x * slope, image.rows - 1), 0, 0
            base = <float>pixels[<Py_ssize_t>(centre + 0.5) * image.columns + x]
            for row in range(<Py_ssize_t>max(centre - radius, 0.0), min(<Py_ssize_t>(centre + radius) + 1, image.rows)):
                weight = max(radius - fabs(row - centre), 0.0)
                weighted += weight * (<float>pixels[row * image.columns + x] - base)
                total += weight
            out[x - left] = base + weighted / total
        return
    # Steep lines would cross many rows within a long run.
    while x + RUNS * LANES <= right and fabs(slope) * RUNS * LANES < 2 * radius:
        place_window(&long_run, start + x * slope, &window, 0)
        filter_lanes(pixels + x, image.columns, &long_run, &window, 0, RUNS, out + x - left)
        x += RUNS * LANES
    while x < right:
        x = min(x, right - LANES)
        place_window(&short_run, start + x * slope, &window, 0)
        filter_lanes(pixels + x, image.columns, &short_run, &window, 0, 1, out + x - left)
        x += LANES


cdef void warp(const Image* image, const Affine* affine, float full_scale, Py_ssize_t rows, Py_ssize_t columns,
               float* out, void* scratch) noexcept nogil:
    """Needs the scratch of `resize`."""
    cdef ResizeScratch work
    cdef double slope = affine.d / affine.a, spacing = affine.e - affine.b * slope, start
    cdef float down = min(max(fabs(spacing), 1.0), 1e6), across = min(max(fabs(affine.a), 1.0), 1e6)
    cdef double min_value = affine.c + min(affine.a * (columns - 1), 0.0) + min(affine.b * (rows - 1), 0.0)
    cdef double max_value = affine.c + max(affine.a * (columns - 1), 0.0) + max(affine.b * (rows - 1), 0.0)
    cdef Py_ssize_t left = <Py_ssize_t>max(clamp_coordinate(min_value, image.columns - 1) - across, 0.0)
    cdef Py_ssize_t right = min(<Py_ssize_t>(clamp_coordinate(max_value, image.columns - 1) + across) + 1,
                                image.columns)
    cdef Py_ssize_t v = 0, n_rows, i
    cdef float* line
    init_resize_scratch(&work, image.columns, scratch)
    memset(work.rows, 0, LANES * work.stride * sizeof(float))
    while v < rows:
        n_rows = min(<Py_ssize_t>LANES, rows - v)
        for i in range(n_rows):
            start, line = spacing * (v + i) + affine.f - affine.c * slope, work.rows + i * work.stride
            if image.type == UINT8:
                filter_line(<const uint8_t*>image.pixels, image, left, right, start, slope, down, line)
            elif image.type == UINT16:
                filter_line(<const uint16_t*>image.pixels, image, left, right, start, slope, down, line)
            elif image.type == FLOAT32:
                filter_line(<const float*>image.pixels, image, left, right, start, slope, down, line)
            else:
                filter_line(<const double*>image.pixels, image, left, right, start, slope, down, line)
        for i in range((right - left + LANES - 1) // LANES):
            transpose(work.rows + i * LANES, work.stride, work.columns + i * LANES * LANES, LANES)
        filter_transposed_lines(&work, make_triangle(right - left, affine.b, across, 1), affine.b * v + affine.c - left,
                                affine.a, full_scale, n_rows, columns, out + v * columns)
        v += LANES


cdef inline void filter_transposed_lines(const ResizeScratch* work, Triangle triangle, double start, double step,
                                         float full_scale, Py_ssize_t n_rows, Py_ssize_t columns,
                                         float* out) noexcept nogil:
    """The second pass: output u of the line in each lane is filtered around start + u * step."""
    cdef const float* lines = work.columns
    cdef float* tile = work.tile
    cdef Windows windows
    cdef Py_ssize_t u = 0
    cdef int i
    while u < columns:
        u = max(0, min(u, columns - LANES))
        for i in range(LANES):
            place_window(&triangle, start + step * (<double>u + i), &windows, i)
        for i in range(LANES):
            filter_lanes(lines, LANES, &triangle, &windows, i, 1, tile + i * LANES)
            store(tile + i * LANES, load(tile + i * LANES) / splat(full_scale))
        write_tile(tile, n_rows, columns, out + u)
        u += LANES
