# The native features that wrap one kernel. fastcxr/kernels/_native_features.py builds them.
cimport cython
from contract cimport FLOAT32, Image, Kernels
from libc.math cimport rint
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset


@cython.final
cdef class HogFeature(NativeFeature):
    cdef Hog hog

    def __init__(self, Hog hog, tuple shape, Py_ssize_t length):
        self.hog, self.shape, self.length = hog, shape, length

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return kernels.get_hog_scratch_size(&self.hog.plan, view.columns)

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        compute_whole_hog(kernels, &self.hog.plan, view, out, scratch)


@cython.final
cdef class MaskedFeature(NativeFeature):
    """The values at `indices` of another feature, on a view in which a box is set to zero."""
    cdef NativeFeature feature
    cdef Py_ssize_t box[4]  # left, top, right, bottom
    cdef const int32_t[::1] indices

    def __init__(self, NativeFeature feature, box, indices):
        """If `box` is None, each image's lung box is used."""
        self.feature, self.indices = feature, indices
        self.shape, self.length, self.needs_lungs = feature.shape, len(indices), box is None or feature.needs_lungs
        self.box[0], self.box[1], self.box[2], self.box[3] = box or [-1] * 4

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return (get_float_image_size(view) + pad_size(self.feature.length * sizeof(float)) +
                self.feature.get_scratch_size(kernels, view))

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        cdef float* pixels = <float*>allocate_from(&scratch, get_float_image_size(view))
        cdef float* values = <float*>allocate_from(&scratch, self.feature.length * sizeof(float))
        cdef Image masked = Image(pixels, FLOAT32, view.rows, view.columns)
        cdef Py_ssize_t box[4]
        cdef double lung_box[4]
        cdef Py_ssize_t i
        memcpy(box, self.box, sizeof(box))
        if box[0] < 0:
            compute_lung_box(lungs, lung_box)
            for i in range(4):
                box[i] = <Py_ssize_t>rint(lung_box[i] * (view.rows / lungs.rows if i % 2 else
                                                         view.columns / lungs.columns))
        memcpy(pixels, view.pixels, view.rows * view.columns * sizeof(float))
        for i in range(box[1], box[3]):
            memset(pixels + i * view.columns + box[0], 0, max(0, box[2] - box[0]) * sizeof(float))
        self.feature.write_values(kernels, &masked, lungs, values, scratch)
        for i in range(self.length):
            out[i] = values[self.indices[i]]


@cython.final
cdef class ThumbnailFeature(NativeFeature):
    cdef AxisFilter down, across

    def __init__(self, AxisFilter down, AxisFilter across, tuple shape):
        self.down, self.across, self.shape, self.length = down, across, shape, down.filter.size * across.filter.size

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return kernels.get_resize_scratch_size(view)

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        kernels.resize(view, &self.down.filter, &self.across.filter, 1, 0, self.down.filter.size, out, scratch)


@cython.final
cdef class LbpFeature(NativeFeature):
    """The histogram of the codes in each cell of a grid, divided by its sum."""
    cdef Lbp lbp
    cdef Py_ssize_t grid_rows, grid_columns, code_count
    cdef int code_bytes

    def __init__(self, Lbp lbp, tuple grid, Py_ssize_t code_count):
        self.lbp, self.code_count = lbp, code_count
        self.grid_rows, self.grid_columns = grid
        self.code_bytes = 1 if code_count <= 1 << 8 else 2 if code_count <= 1 << 16 else 4
        self.length = self.grid_rows * self.grid_columns * code_count

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return (pad_size(view.rows * view.columns * self.code_bytes) + pad_size(self.length * sizeof(int32_t)) +
                self.lbp.get_scratch_size(view))

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        cdef void* codes = allocate_from(&scratch, view.rows * view.columns * self.code_bytes)
        cdef int32_t* counts = <int32_t*>allocate_from(&scratch, self.length * sizeof(int32_t))
        cdef Histograms histograms = Histograms(counts, self.grid_rows, self.grid_columns, self.code_count)
        cdef Py_ssize_t cell, code
        cdef double total
        self.lbp.encode_rows(kernels, view, 0, view.rows, codes, self.code_bytes, scratch)
        memset(counts, 0, self.length * sizeof(int32_t))
        if self.code_bytes == 1:
            count_codes(<const uint8_t*>codes, view.rows, view.columns, &histograms, <uint8_t*>scratch)
        elif self.code_bytes == 2:
            count_codes(<const uint16_t*>codes, view.rows, view.columns, &histograms, <uint8_t*>scratch)
        else:
            count_codes(<const uint32_t*>codes, view.rows, view.columns, &histograms, <uint8_t*>scratch)
        for cell in range(self.grid_rows * self.grid_columns):
            total = 0
            for code in range(self.code_count):
                total += counts[cell * self.code_count + code]
            for code in range(self.code_count):
                out[cell * self.code_count + code] = counts[cell * self.code_count + code] / total
