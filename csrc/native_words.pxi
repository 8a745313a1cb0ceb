cimport cython
from contract cimport NEIGHBOUR_COUNT, Kernels, WordBounds, Words
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef enum:
    BATCH_ROW_COUNT = 4096
    TOP_SHIFT_COUNT = 4  # as in cpu/kmeans.py

WORD_BOUNDS_BYTES = sizeof(WordBounds)


@cython.final
cdef class Vocabulary:
    """Finite words, packed for the assignment kernel."""
    cdef Words words
    cdef Scratch memory

    def __cinit__(self, const float[:, ::1] source):
        self.memory = Scratch(get_packed_words_size(source.shape[0], source.shape[1]))
        with nogil:
            self.words = pack_words(&source[0, 0], source.shape[0], source.shape[1], self.memory.aligned)

    def assign(self, const float[:, ::1] x, int32_t[::1] labels):
        """Label every row. Returns the index of a non-finite row, or -1."""
        cdef const Kernels* kernels = active
        cdef Scratch scratch = Scratch(kernels.get_assign_scratch_size(&self.words))
        cdef Py_ssize_t invalid_index
        with nogil:
            invalid_index = kernels.assign(&self.words, &x[0, 0], NULL, x.shape[0], &labels[0], NULL, scratch.aligned)
        return invalid_index

    def reassign(self, const float[:, ::1] x, int32_t[::1] labels, uint8_t[:, ::1] row_bounds, const float[::1] shifts,
                 const float[::1] largest_shifts, const float[:, ::1] word_distances, int64_t[:, ::1] sums,
                 int64_t[::1] counts, const double[::1] gains, const double[::1] negated_gains):
        """Run one k-means iteration. Returns the number of changed labels, and a non-finite row's index or -1.

        A row keeps its label while its bounds do not overlap. Relabelled rows are subtracted from their old word's
        sum and count, unless their label was -1, and added to the new one's.
        """
        cdef const Kernels* kernels = active
        cdef Scratch scratch = Scratch(kernels.get_assign_scratch_size(&self.words))
        cdef int32_t stale[BATCH_ROW_COUNT]
        cdef int32_t unresolved[BATCH_ROW_COUNT]
        cdef int32_t previous_labels[BATCH_ROW_COUNT]
        cdef Py_ssize_t d = x.shape[1], row = 0, n, n_unresolved, i, moved = 0, invalid_index = -1
        cdef WordBounds* bounds = <WordBounds*>&row_bounds[0, 0]
        cdef int32_t label
        with nogil:
            while row < x.shape[0] and invalid_index < 0:
                n = 0
                while row < x.shape[0] and n < BATCH_ROW_COUNT:
                    stale[n] = row
                    previous_labels[n] = labels[row]
                    label = max(labels[row], 0)
                    n += widen_bounds(bounds + row, label, &shifts[0], &largest_shifts[0], &word_distances[label, 0])
                    row += 1
                n_unresolved = kernels.tighten_bounds(&self.words, &x[0, 0], stale, n, &labels[0], bounds, unresolved)
                invalid_index = kernels.assign(&self.words, &x[0, 0], unresolved, n_unresolved, &labels[0], bounds,
                                               scratch.aligned)
                for i in range(n):
                    label = labels[stale[i]]
                    if label != previous_labels[i]:
                        moved += 1
                        kernels.add_fixed_point(&sums[label, 0], &x[stale[i], 0], d, &gains[0])
                        counts[label] += 1
                        if previous_labels[i] >= 0:
                            kernels.add_fixed_point(&sums[previous_labels[i], 0], &x[stale[i], 0], d, &negated_gains[0])
                            counts[previous_labels[i]] -= 1
        return moved, invalid_index


cdef inline bint widen_bounds(WordBounds* bounds, int32_t label, const float* shifts, const float* largest_shifts,
                              const float* word_distances) noexcept nogil:
    """Widen a row's bounds by the words' shifts, and return whether they overlap.

    The words with the largest shifts are also bounded by `word_distances`, measured from the row's word.
    """
    cdef float upper_margin = 1.000001, lower_margin = 0.999999  # these cover rounding error
    cdef float distance = (bounds.distance + shifts[label]) * upper_margin
    cdef float neighbour_distance, lower_bound = bounds.other_distance - largest_shifts[TOP_SHIFT_COUNT]
    cdef Py_ssize_t j
    for j in range(TOP_SHIFT_COUNT):
        lower_bound = min(lower_bound, max(bounds.other_distance - largest_shifts[j], word_distances[j] - distance))
    lower_bound *= lower_margin
    bounds.distance, bounds.other_distance = distance, lower_bound
    for j in range(NEIGHBOUR_COUNT):
        neighbour_distance = (bounds.neighbour_distances[j] - shifts[bounds.neighbours[j]]) * lower_margin
        bounds.neighbour_distances[j] = neighbour_distance
        lower_bound = min(lower_bound, neighbour_distance)
    return lower_bound <= distance


def compute_squared_distances(const float[:, ::1] x, const float[:, ::1] words, const int32_t[:] labels,
                              float[::1] out):
    """Write each row's squared distance to words[label]."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(x.shape[0]):
            out[i] = active.compute_squared_distance(&x[i, 0], &words[labels[i], 0], x.shape[1])


def add_by_label(const float[:, ::1] x, const int32_t[::1] labels, int64_t[:, ::1] sums, const double[::1] gains):
    """Add each row, times `gains`, to sums[label]."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(x.shape[0]):
            active.add_fixed_point(&sums[labels[i], 0], &x[i, 0], x.shape[1], &gains[0])


def update_column_max_abs(const int32_t[:, ::1] x, int32_t[::1] max_bits):
    """Update each column's maximum absolute value. Floats are compared as int32, where NaN is largest."""
    cdef Py_ssize_t i, j, d = x.shape[1]
    cdef const int32_t* row
    cdef int32_t* column_max = &max_bits[0]
    with nogil:
        for i in range(x.shape[0]):
            row = &x[i, 0]
            for j in range(d):
                column_max[j] = max(column_max[j], <int32_t>(row[j] & 0x7fffffff))
