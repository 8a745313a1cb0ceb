# Texture counts for arbitrary offsets. texture.pxi is faster, but compares only the eight nearest neighbours.
#
# `levels` is an image of grey levels from 1, with 0 outside the region. Offsets are shorter than its sides.
from libc.stdint cimport int32_t
from libc.stdlib cimport abs as abs_int


def count_level_pairs(const int32_t[:, ::1] levels, Py_ssize_t dy, Py_ssize_t dx, double[:, ::1] counts):
    """Increment counts[level at (y, x), level at (y + dy, x + dx)] for every pixel. `dy` is not negative."""
    cdef Py_ssize_t y, x
    with nogil:
        for y in range(levels.shape[0] - dy):
            for x in range(max(0, -dx), levels.shape[1] - max(0, dx)):
                if levels[y, x]:
                    counts[levels[y, x], levels[y + dy, x + dx]] += 1


def count_neighbour_levels(const int32_t[:, ::1] levels, const Py_ssize_t[:, ::1] offsets, int32_t tolerance,
                           double[:, ::1] dependence, double[::1] tone_sums):
    """Accumulate the dependence matrix, by (size, level), and the grey-tone differences, by level.

    A pixel's size is 1 plus the number of its neighbours whose level differs by at most `tolerance`.
    """
    cdef Py_ssize_t row_count = levels.shape[0], column_count = levels.shape[1], y, x, i, dx
    cdef Scratch scratch = Scratch(3 * column_count * sizeof(int32_t))
    cdef int32_t* totals = <int32_t*>scratch.aligned
    cdef int32_t* neighbour_counts = totals + column_count
    cdef int32_t* dependent_counts = neighbour_counts + column_count
    cdef const int32_t* row
    cdef const int32_t* other_row
    cdef int32_t neighbour
    with nogil:
        for y in range(row_count):
            memset(totals, 0, 3 * column_count * sizeof(int32_t))
            row = &levels[y, 0]
            for i in range(offsets.shape[0]):
                if not 0 <= y + offsets[i, 0] < row_count:
                    continue
                other_row, dx = &levels[y + offsets[i, 0], 0], offsets[i, 1]
                for x in range(max(0, -dx), column_count - max(0, dx)):
                    neighbour = other_row[x + dx]
                    totals[x] += neighbour
                    neighbour_counts[x] += neighbour > 0
                    dependent_counts[x] += (neighbour > 0) & (abs_int(neighbour - row[x]) <= tolerance)
            for x in range(column_count):
                if row[x]:
                    dependence[dependent_counts[x] + 1, row[x]] += 1
                    if neighbour_counts[x]:
                        tone_sums[row[x]] += fabs(row[x] - <double>totals[x] / neighbour_counts[x])
