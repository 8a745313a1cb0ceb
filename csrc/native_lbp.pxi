cimport cython
from contract cimport FLOAT32, FLOAT64, UINT8, UINT16, Image, Kernels, LbpMethod, LbpPlan
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

cdef enum:
    MAX_VECTORISED_CODES = 32
    LBP_RIGHT_PADDING = 16  # as in lbp.pxi
    LBP_BAND_PIXELS = 1 << 16

cdef struct Histograms:  # of the cells of a grid that partitions an image evenly
    int32_t* counts  # (rows, columns, code_count)
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t code_count

ctypedef fused code_type:
    uint8_t
    uint16_t
    uint32_t


@cython.final
cdef class Lbp:
    cdef LbpPlan plan
    cdef object arrays  # keeps the pointers alive

    def __cinit__(self, int method, Py_ssize_t margin, const int32_t[::1] tap_starts, const int32_t[:, ::1] taps,
                  const float[::1] weights):
        self.arrays = (tap_starts, taps, weights)
        self.plan = LbpPlan(tap_starts.shape[0] - 1, <LbpMethod>method, margin, &tap_starts[0], &taps[0, 0],
                            &weights[0])

    def run(self, images, out, Py_ssize_t first, Py_ssize_t last, Py_ssize_t start, Py_ssize_t stop):
        """Write rows start..stop of images first..last. Returns the index of the first invalid image, or -1."""
        cdef const Kernels* kernels = active
        cdef Stack stack = Stack(images), codes = Stack(out)
        cdef Scratch scratch = get_thread_scratch(self.get_scratch_size(&stack.first))
        cdef Py_ssize_t top = max(0, start - self.plan.margin), bottom = min(stack.first.rows, stop + self.plan.margin)
        cdef Py_ssize_t index, invalid_index = -1
        cdef Image image
        with nogil:
            for index in range(first, last):
                if not has_valid_pixels(kernels, stack.get_rows(index, top, bottom)):
                    invalid_index = index
                    break
                image = stack.image(index)
                self.encode_rows(kernels, &image, start, stop, <void*>codes.image(index).pixels, codes.view.itemsize,
                                 scratch.aligned)
        return invalid_index

    cdef Image get_padded_band(self, const Image* image, void* pixels) noexcept nogil:
        """Return the buffer for one band of rows with its margins. A band stays in the cache."""
        cdef Py_ssize_t margin = self.plan.margin
        cdef Py_ssize_t band_rows = min(image.rows, max(8 * margin, LBP_BAND_PIXELS // image.columns))
        return Image(pixels, FLOAT64 if image.type == FLOAT64 else FLOAT32, band_rows + 2 * margin,
                     image.columns + 2 * margin + LBP_RIGHT_PADDING)

    cdef size_t get_scratch_size(self, const Image* image) noexcept nogil:
        cdef Image band = self.get_padded_band(image, NULL)
        return get_float_image_size(&band) * (2 if band.type == FLOAT64 else 1)

    cdef void encode_rows(self, const Kernels* kernels, const Image* image, Py_ssize_t start, Py_ssize_t stop,
                          void* out, int code_bytes, void* scratch) noexcept nogil:
        cdef Image band = self.get_padded_band(image, scratch)
        cdef Py_ssize_t margin = self.plan.margin, value_bytes = 8 if band.type == FLOAT64 else 4, row_count, row, y
        cdef char* band_row
        while start < stop:
            row_count = min(band.rows - 2 * margin, stop - start)
            for row in range(row_count + 2 * margin):
                y, band_row = start - margin + row, <char*>scratch + row * band.columns * value_bytes
                memset(band_row, 0, band.columns * value_bytes)
                if 0 <= y < image.rows:
                    copy_row_as_real(image, y, band_row + margin * value_bytes)
            kernels.lbp(&self.plan, &band, 0, row_count, <char*>out + start * image.columns * code_bytes, code_bytes)
            start += row_count


cdef void copy_row_as_real(const Image* image, Py_ssize_t y, void* out) noexcept nogil:
    """Copy row y, converting integers to float32."""
    cdef Py_ssize_t columns = image.columns, x
    cdef const void* pixels = image.pixels
    if image.type == UINT8:
        for x in range(columns):
            (<float*>out)[x] = (<const uint8_t*>pixels)[y * columns + x]
    elif image.type == UINT16:
        for x in range(columns):
            (<float*>out)[x] = (<const uint16_t*>pixels)[y * columns + x]
    elif image.type == FLOAT32:
        memcpy(out, <const float*>pixels + y * columns, columns * sizeof(float))
    else:
        memcpy(out, <const double*>pixels + y * columns, columns * sizeof(double))


cdef void count_codes(const code_type* codes, Py_ssize_t rows, Py_ssize_t columns, const Histograms* histograms,
                      uint8_t* scratch) noexcept nogil:
    """Add each code to the histogram of its cell. `scratch` has a byte for each column."""
    cdef Py_ssize_t grid_columns = histograms.columns, code_count = histograms.code_count, i, j, y, x, stop
    cdef int32_t* counts
    for i in range(histograms.rows):
        y, stop = get_cell_start(i, rows, histograms.rows), get_cell_start(i + 1, rows, histograms.rows)
        counts = histograms.counts + i * grid_columns * code_count
        if code_type is uint8_t:
            while code_count <= MAX_VECTORISED_CODES and y < stop:
                count_codes_vectorised(codes + y * columns, min(255, stop - y), columns, grid_columns, code_count,
                                       counts, scratch)
                y += 255
        for y in range(y, stop):
            for j in range(grid_columns):
                for x in range(get_cell_start(j, columns, grid_columns), get_cell_start(j + 1, columns, grid_columns)):
                    counts[j * code_count + codes[y * columns + x]] += 1


cdef inline Py_ssize_t get_cell_start(Py_ssize_t cell, Py_ssize_t length, Py_ssize_t cells) noexcept nogil:
    return (cell * length + cells - 1) // cells


cdef void count_codes_vectorised(const uint8_t* codes, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t grid_columns,
                                 Py_ssize_t n_codes, int32_t* out, uint8_t* column_counts) noexcept nogil:
    """Comparing whole rows with each code vectorises; per-pixel increments would serialise on a few counters."""
    cdef Py_ssize_t min_width = columns // grid_columns, extra_columns = columns % grid_columns
    cdef Py_ssize_t y, x, j, start, width, remainder
    cdef const uint8_t* row
    cdef uint8_t code
    cdef int32_t total
    for code in range(n_codes):
        memset(column_counts, 0, columns)
        for y in range(rows // 4):
            row = codes + 4 * y * columns
            for x in range(columns):
                column_counts[x] += ((row[x] == code) + (row[columns + x] == code) + (row[2 * columns + x] == code) +
                                     (row[3 * columns + x] == code))
        for y in range(rows - rows % 4, rows):
            for x in range(columns):
                column_counts[x] += codes[y * columns + x] == code
        start, remainder = 0, 0
        for j in range(grid_columns):
            # The widths of `get_cell_start`, whose division would take longer than summing a small cell.
            width = min_width + (remainder < extra_columns)
            remainder += (grid_columns if remainder < extra_columns else 0) - extra_columns
            total = 0
            for x in range(start, start + width):
                total += column_counts[x]
            out[j * n_codes + code] += total
            start += width
