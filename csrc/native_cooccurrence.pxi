# Co-occurrence matrices in scikit-image's layout, (levels, levels, offsets), and the sums behind their properties.
#
# The offsets are innermost, so a pixel increments several matrices within a few cache lines, and the increments do not
# wait on each other. The sums add whole rows, which the compiler vectorises for any number of offsets.
from libc.math cimport log
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

ctypedef fused grey_level:
    uint8_t
    uint16_t

ctypedef fused matrix_value:
    uint32_t
    double

cdef enum:
    OFFSET_GROUP = 4  # counted in one pass over a row
    FOLD_COLUMNS = 8  # partial sums of a matrix row
    GROUP_BYTES = 64  # tested for zero at once


def count_cooccurrences(const grey_level[:, ::1] image, const uint8_t[:, ::1] mask, const Py_ssize_t[:, ::1] offsets,
                        uint32_t[:, :, ::1] counts):
    """Add to `counts` the pairs at each (row, column) offset. `mask` holds 0 or 1, or is None."""
    cdef Py_ssize_t rows = image.shape[0], columns = image.shape[1], offset_count = offsets.shape[0]
    cdef Py_ssize_t row_stride = counts.shape[1] * offset_count, first = 0, group_size, left, right, y, i
    cdef Py_ssize_t[OFFSET_GROUP] shifts, starts, stops
    cdef const uint8_t* mask_row = NULL
    cdef uint32_t* group_counts
    with nogil:
        while first < offset_count:
            group_size, group_counts = min(<Py_ssize_t>OFFSET_GROUP, offset_count - first), &counts[0, 0, first]
            for y in range(rows):
                # Columns left..right have a neighbour at every offset of the group.
                left, right = 0, columns if group_size == OFFSET_GROUP else 0
                for i in range(group_size):
                    shifts[i] = offsets[first + i, 0] * columns + offsets[first + i, 1]
                    starts[i] = max(0, -offsets[first + i, 1])
                    stops[i] = columns - max(0, offsets[first + i, 1]) if 0 <= y + offsets[first + i, 0] < rows else 0
                    left, right = max(left, starts[i]), min(right, stops[i])
                if left >= right:
                    left = right = 0
                if mask is not None:
                    mask_row = &mask[y, 0]
                count_offset_group(&image[y, 0], mask_row, left, right, shifts, group_counts, row_stride, offset_count)
                for i in range(group_size):
                    count_offset(&image[y, 0], mask_row, starts[i], left, shifts[i], group_counts + i, row_stride,
                                 offset_count)
                    count_offset(&image[y, 0], mask_row, max(starts[i], right), stops[i], shifts[i], group_counts + i,
                                 row_stride, offset_count)
            first += OFFSET_GROUP


cdef inline void count_offset(const grey_level* row, const uint8_t* mask, Py_ssize_t start, Py_ssize_t stop,
                              Py_ssize_t shift, uint32_t* counts, Py_ssize_t row_stride,
                              Py_ssize_t column_stride) noexcept nogil:
    cdef Py_ssize_t x
    for x in range(start, stop):
        counts[row[x] * row_stride + row[x + shift] * column_stride] += 1 if mask == NULL else mask[x] & mask[x + shift]


cdef void count_offset_group(const grey_level* row, const uint8_t* mask, Py_ssize_t start, Py_ssize_t stop,
                             const Py_ssize_t* shifts, uint32_t* counts, Py_ssize_t row_stride,
                             Py_ssize_t column_stride) noexcept nogil:
    cdef Py_ssize_t[OFFSET_GROUP] local_shifts  # which the counts cannot alias
    cdef uint32_t* matrix_row
    cdef Py_ssize_t x, i
    memcpy(local_shifts, shifts, sizeof(local_shifts))
    if mask == NULL:
        for x in range(start, stop):
            matrix_row = counts + row[x] * row_stride
            for i in range(OFFSET_GROUP):
                matrix_row[row[x + local_shifts[i]] * column_stride + i] += 1
        return
    for x in range(start, stop):
        if mask[x]:
            matrix_row = counts + row[x] * row_stride
            for i in range(OFFSET_GROUP):
                matrix_row[row[x + local_shifts[i]] * column_stride + i] += mask[x + local_shifts[i]]


cdef inline bint is_zero_group(const char* data) noexcept nogil:
    cdef uint64_t word, bits = 0
    cdef Py_ssize_t i
    for i in range(GROUP_BYTES // 8):
        memcpy(&word, data + 8 * i, 8)
        bits |= word
    return bits == 0


cdef inline Py_ssize_t skip_zeros(const matrix_value* row, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Return `start`, advanced over groups of zeros. A radiograph's matrix is zero away from its diagonal."""
    cdef Py_ssize_t group_length = GROUP_BYTES // sizeof(matrix_value)
    while start + group_length <= stop and is_zero_group(<const char*>(row + start)):
        start += group_length
    return start


cdef inline Py_ssize_t trim_zeros(const matrix_value* row, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Return `stop`, moved back over groups of zeros."""
    cdef Py_ssize_t group_length = GROUP_BYTES // sizeof(matrix_value)
    while start + group_length <= stop and is_zero_group(<const char*>(row + stop - group_length)):
        stop -= group_length
    return stop


def scale_cooccurrences(const uint32_t[:, :, ::1] counts, bint symmetric, const double[::1] divisors,
                        matrix_value[:, :, ::1] out):
    """Write `counts`, plus its transpose if `symmetric`, to the zeros of `out`. Floats are divided by `divisors`."""
    cdef Py_ssize_t levels = counts.shape[0], offset_count = counts.shape[2], i, j, k, start, index
    cdef matrix_value value
    with nogil:
        for i in range(levels):
            j = 0
            while j < levels:
                start = j * offset_count
                index = skip_zeros(&counts[i, 0, 0], start, levels * offset_count)
                if index != start:
                    j = index // offset_count
                for j in range(j, min(j + FOLD_COLUMNS, levels)):
                    for k in range(offset_count):
                        value = counts[i, j, k] + (counts[j, i, k] if symmetric else 0)
                        if matrix_value is double:
                            value /= divisors[k]
                        out[i, j, k] = value
                        if symmetric:
                            out[j, i, k] = value
                j += 1


def sum_matrix_rows(const matrix_value[:, :, ::1] matrices, Py_ssize_t shift, double[:, ::1] out):
    """Add matrices[i, j] to out[j + shift * (levels - 1 - i)]: with a `shift` of 0 by column, and of 1 by diagonal."""
    cdef Py_ssize_t levels = matrices.shape[0], length = levels * matrices.shape[2], i, index
    cdef const matrix_value* row
    cdef double* sums
    with nogil:
        for i in range(levels):
            row, sums = &matrices[i, 0, 0], &out[shift * (levels - 1 - i), 0]
            for index in range(length):
                sums[index] += row[index]


def sum_matrix_columns(const matrix_value[:, :, ::1] matrices, double[:, ::1] sums, double[:, ::1] squares):
    """Add matrices[i, j] to sums[i], and its square to squares[i] unless that is None."""
    cdef Py_ssize_t levels = matrices.shape[0], offset_count = matrices.shape[2], i, j, k, start, stop, index
    cdef Py_ssize_t length = levels * offset_count, fold_length = FOLD_COLUMNS * offset_count
    cdef Scratch scratch = Scratch(2 * fold_length * sizeof(double))
    cdef double* folded_sums = <double*>scratch.aligned
    cdef double* folded_squares = folded_sums + fold_length
    cdef const matrix_value* values
    cdef bint has_squares = squares is not None
    with nogil:
        for i in range(levels):
            memset(folded_sums, 0, 2 * fold_length * sizeof(double))
            start = skip_zeros(&matrices[i, 0, 0], 0, length) // offset_count * offset_count
            stop = trim_zeros(&matrices[i, 0, 0], start, length)
            while start < stop:
                values = &matrices[i, 0, 0] + start
                for index in range(min(fold_length, stop - start)):
                    folded_sums[index] += values[index]
                for index in range(min(fold_length, stop - start) if has_squares else 0):
                    folded_squares[index] += <double>values[index] * values[index]
                start += fold_length
            for j in range(FOLD_COLUMNS):
                for k in range(offset_count):
                    sums[i, k] += folded_sums[j * offset_count + k]
                    if has_squares:
                        squares[i, k] += folded_squares[j * offset_count + k]


def sum_entropy_terms(const matrix_value[:, :, ::1] matrices, const double[::1] totals, double[::1] out):
    """Add -p ln(p) to `out`, for each p = matrices[i, j] / totals other than zero."""
    cdef Py_ssize_t offset_count = matrices.shape[2], length = matrices.shape[0] * matrices.shape[1] * offset_count
    cdef Py_ssize_t index = 0, offset
    cdef const matrix_value* values = &matrices[0, 0, 0]
    cdef double p
    with nogil:
        while index < length:
            index = skip_zeros(values, index, length)
            offset = index % offset_count
            for index in range(index, min(index + 32, length)):
                if values[index] != 0:
                    p = values[index] / totals[offset]
                    out[offset] -= p * log(p)
                offset = offset + 1 if offset + 1 < offset_count else 0
            index += 1
