# The perceptual hash. fastcxr/features/perceptual_hash.py gives its constants.
#
# For x = the view resized to 64 x 64, and then for x = the view warped to the aligned frame and stretched:
#   residual = x - blur . x . blur^T
#   y = window * tanh(residual / (1e-6 + mean |residual|))
#   half of the hash = the selected values of basis . y . basis^T, divided by (1e-6 + their norm)
# tanh limits the weight of borders and text markers, which unrelated images share, relative to the anatomy.
cimport cython
from contract cimport Image, Kernels
from libc.math cimport fabsf, sqrt
from libc.stdint cimport int32_t

cdef enum:
    HASH_SIDE = 64
    HASH_PIXELS = HASH_SIDE * HASH_SIDE
    HASH_FREQUENCIES = 32  # the bases are padded with zeros to this many rows


@cython.final
cdef class HashFeature(NativeFeature):
    cdef AxisFilter down, across
    cdef const float[:, ::1] blur, transposed_blur
    cdef const float[:, :, ::1] bases, transposed_bases, windows  # of the unaligned and the aligned half
    cdef const int32_t[::1] coefficient_indices

    def __init__(self, tuple shape, AxisFilter down, AxisFilter across, blur, bases, windows, coefficient_indices):
        self.down, self.across, self.windows, self.coefficient_indices = down, across, windows, coefficient_indices
        self.blur, self.transposed_blur = blur, blur.T.copy()
        self.bases, self.transposed_bases = bases, bases.swapaxes(1, 2).copy()
        self.shape, self.length, self.needs_lungs = shape, 2 * len(coefficient_indices), True

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return 3 * HASH_PIXELS * sizeof(float) + get_warp_scratch_size(kernels, view, HASH_SIDE, HASH_SIDE)

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        cdef float* pixels = <float*>allocate_from(&scratch, HASH_PIXELS * sizeof(float))
        cdef double affine[6]
        cdef Py_ssize_t i
        kernels.resize(view, &self.down.filter, &self.across.filter, 1, 0, HASH_SIDE, pixels, scratch)
        self.write_half(kernels, 0, pixels, out, <float*>scratch)
        for i in range(6):
            affine[i] = lungs.affine[i] * (view.columns / lungs.columns if i < 3 else view.rows / lungs.rows)
        warp_image(kernels, view, affine, 1, HASH_SIDE, HASH_SIDE, pixels, scratch)
        stretch_image(kernels, pixels, HASH_SIDE, HASH_SIDE)
        self.write_half(kernels, 1, pixels, out + self.length // 2, <float*>scratch)

    cdef void write_half(self, const Kernels* kernels, Py_ssize_t half_index, float* pixels, float* out,
                         float* scratch) noexcept nogil:
        cdef float* product = scratch
        cdef float* result = scratch + HASH_PIXELS
        cdef const float* window = &self.windows[half_index, 0, 0]
        cdef float column_sums[HASH_SIDE]  # one sum would not vectorise
        cdef double total = 0
        cdef Py_ssize_t y, x, i
        kernels.multiply_matrices(&self.blur[0, 0], pixels, HASH_SIDE, HASH_SIDE, HASH_SIDE, product)
        kernels.multiply_matrices(product, &self.transposed_blur[0, 0], HASH_SIDE, HASH_SIDE, HASH_SIDE, result)
        for x in range(HASH_SIDE):
            column_sums[x] = 0
        for y in range(HASH_SIDE):
            for x in range(HASH_SIDE):
                pixels[y * HASH_SIDE + x] -= result[y * HASH_SIDE + x]
                column_sums[x] += fabsf(pixels[y * HASH_SIDE + x])
        for x in range(HASH_SIDE):
            total += column_sums[x]
        kernels.apply_tanh(pixels, HASH_PIXELS, 1 / (total / <double>HASH_PIXELS + 1e-6))
        for i in range(HASH_PIXELS):
            pixels[i] *= window[i]

        kernels.multiply_matrices(&self.bases[half_index, 0, 0], pixels, HASH_FREQUENCIES, HASH_SIDE, HASH_SIDE,
                                  product)
        kernels.multiply_matrices(product, &self.transposed_bases[half_index, 0, 0], HASH_FREQUENCIES, HASH_SIDE,
                                  HASH_FREQUENCIES, result)
        total = 0
        for i in range(self.length // 2):
            out[i] = result[self.coefficient_indices[i]]
            total += out[i] * out[i]
        kernels.shift_and_scale(out, self.length // 2, 0, sqrt(total) + 1e-6)
