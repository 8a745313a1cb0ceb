# The per-descriptor steps of k-means, other than a search of all words.
#
# A descriptor's label nearly always changes to one of its few next-nearest words. So when its bounds overlap, the
# distances to those neighbours are computed first, and all words are searched only if the bounds still overlap.
from contract cimport NEIGHBOUR_COUNT, WordBounds, Words
from libc.float cimport FLT_EPSILON
from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy
from simd cimport LANES, load, prefetch, rounded_product, splat, sum_lanes, vf

cdef enum:
    PREFETCH_ROW_COUNT = 8


cdef Py_ssize_t tighten_bounds(const Words* words, const float* x, const int32_t* rows, Py_ssize_t n, int32_t* labels,
                               WordBounds* bounds, int32_t* unresolved) noexcept nogil:
    """Relabel `rows` among their neighbours. List those whose bounds still overlap, and return their count."""
    cdef Py_ssize_t d = words.descriptor_length, n_unresolved = 0, i, t, row
    cdef const float* upcoming
    for i in range(n):
        row = unresolved[n_unresolved] = rows[i]
        if labels[row] < 0:
            n_unresolved += 1
            continue
        upcoming = x + rows[min(i + PREFETCH_ROW_COUNT, n - 1)] * d
        for t in range(d // CACHE_LINE):
            prefetch(upcoming + t * CACHE_LINE)
        prefetch(upcoming + d - 1)
        n_unresolved += not tighten_row_bounds(words, x + row * d, labels + row, bounds + row)
    return n_unresolved


cdef inline bint tighten_row_bounds(const Words* words, const float* descriptor, int32_t* label,
                                    WordBounds* bounds) noexcept nogil:
    """Return whether the new `label` is the nearest word by more than the rounding error of `assign`."""
    cdef int32_t indices[1 + NEIGHBOUR_COUNT]
    cdef float squares[1 + NEIGHBOUR_COUNT]
    cdef Py_ssize_t j, nearest = 0
    indices[0] = label[0]
    for j in range(NEIGHBOUR_COUNT):
        indices[1 + j] = bounds.neighbours[j]
    compute_neighbour_squares(words, descriptor, indices, squares)
    cdef float min_square = squares[0], lower_bound = bounds.other_distance, unit = 1 / words.gain
    for j in range(1, 1 + NEIGHBOUR_COUNT):
        if indices[j] == indices[0]:
            squares[j] = INFINITY
        nearest += (j - nearest) * (squares[j] < min_square)
        min_square = min(min_square, squares[j])
    # (|x - mean| + radius)^2 is at most 2 min_square + 8 radius^2.
    cdef float error = (words.length + 4) * FLT_EPSILON * (4 * min_square + 16 * words.radius * words.radius)
    label[0] = indices[nearest]
    indices[nearest], squares[nearest] = indices[0], squares[0]
    bounds.distance = sqrtf(min_square + error) * unit
    for j in range(NEIGHBOUR_COUNT):
        bounds.neighbours[j] = indices[1 + j]
        bounds.neighbour_distances[j] = sqrtf(max(squares[1 + j] - error, <float>0)) * unit
        lower_bound = min(lower_bound, bounds.neighbour_distances[j])
    return lower_bound > bounds.distance


cdef inline void compute_neighbour_squares(const Words* words, const float* descriptor, const int32_t* indices,
                                           float* squares) noexcept nogil:
    """Write the squared distances to the words `indices`, in the scale of `words.values`."""
    cdef Py_ssize_t d = words.descriptor_length, t = 0, j
    cdef const float* rows[1 + NEIGHBOUR_COUNT]
    cdef vf sums[1 + NEIGHBOUR_COUNT]
    cdef vf centred, differences
    cdef float difference
    for j in range(1 + NEIGHBOUR_COUNT):
        rows[j] = words.values + indices[j] * words.length
        sums[j] = splat(0)
    while t + LANES <= d:
        centred = rounded_product(load(descriptor + t) - load(words.mean + t), splat(words.gain))
        for j in range(1 + NEIGHBOUR_COUNT):
            differences = centred - load(rows[j] + t)
            sums[j] = sums[j] + differences * differences
        t += LANES
    for j in range(1 + NEIGHBOUR_COUNT):
        squares[j] = sum_lanes(sums[j])
    for t in range(t, d):
        for j in range(1 + NEIGHBOUR_COUNT):
            difference = (descriptor[t] - words.mean[t]) * words.gain - rows[j][t]
            squares[j] += difference * difference


cdef float compute_squared_distance(const float* a, const float* b, Py_ssize_t n) noexcept nogil:
    cdef vf step, sums = splat(0)
    cdef Py_ssize_t i
    for i in range(n // LANES):
        step = load(a + i * LANES) - load(b + i * LANES)
        sums = sums + step * step
    cdef float total = sum_lanes(sums)
    for i in range(n - n % LANES, n):
        total += (a[i] - b[i]) * (a[i] - b[i])
    return total


cdef void add_fixed_point(int64_t* sums, const float* values, Py_ssize_t n, const double* gains) noexcept nogil:
    """Add round(values * gains), each at most 2^50 in magnitude.

    Integer sums are exact: they do not depend on the order of threads, and negative gains undo an addition.
    """
    # Adding 1.5 * 2^52 leaves the integer in the low bits. Only AVX-512 has a vector conversion to int64.
    cdef double shifted, offset = 1.5 * 2.0 ** 52
    cdef int64_t bits, offset_bits
    cdef Py_ssize_t i
    memcpy(&offset_bits, &offset, 8)
    for i in range(n):
        shifted = values[i] * gains[i] + offset
        memcpy(&bits, &shifted, 8)
        sums[i] += bits - offset_bits
