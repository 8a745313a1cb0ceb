cimport cython
from contract cimport FLOAT32, Filter, Image, Kernels
from libc.stdint cimport int32_t


@cython.final
cdef class AxisFilter:
    cdef Filter filter
    cdef object arrays  # keeps the pointers alive

    def __cinit__(self, const int32_t[::1] first, const int32_t[::1] centre, const float[:, ::1] weights):
        self.arrays = (first, centre, weights)
        self.filter = Filter(weights.shape[0], weights.shape[1], &first[0], &centre[0], &weights[0, 0])


def resize(images, AxisFilter down, AxisFilter across, float full_scale, bint stretch, float[:, :, ::1] out,
           Py_ssize_t first, Py_ssize_t last, Py_ssize_t start, Py_ssize_t stop):
    """Write rows start..stop of images first..last. Returns the index of the first invalid image, or -1."""
    cdef const Kernels* kernels = active
    cdef Stack stack = Stack(images)
    cdef Scratch scratch = Scratch(kernels.get_resize_scratch_size(&stack.first))
    cdef Py_ssize_t index, invalid_index = -1
    cdef Image image
    with nogil:
        for index in range(first, last):
            image = stack.image(index)
            if not resize_rows(kernels, &image, &down.filter, &across.filter, full_scale, start, stop,
                               &out[index, 0, 0], scratch.aligned):
                invalid_index = index
                break
            if stretch:
                stretch_image(kernels, &out[index, 0, 0], out.shape[1], out.shape[2])
    return invalid_index


cdef bint resize_rows(const Kernels* kernels, const Image* image, const Filter* down, const Filter* across,
                      float full_scale, Py_ssize_t start, Py_ssize_t stop, float* out, void* scratch) noexcept nogil:
    """Write rows start..stop of `out`. Returns whether the pixels that they read are valid."""
    kernels.resize(image, down, across, full_scale, start, stop, out, scratch)
    # Every pixel has a weight in some output, so the output, usually smaller, shows any NaN or infinity.
    cdef Image written = Image(out + start * across.size, FLOAT32, stop - start, across.size)
    return image.type < FLOAT32 or has_valid_pixels(kernels, written)


cdef bint stretch_image(const Kernels* kernels, float* pixels, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """Map the minimum to 0 and the maximum to 1. Returns false for a constant image, which becomes zeros."""
    cdef Image image = Image(pixels, FLOAT32, rows, columns)
    cdef double min_value, max_value
    kernels.find_value_range(&image, &min_value, &max_value)
    kernels.shift_and_scale(pixels, rows * columns, min_value, max_value - min_value if max_value > min_value else 1)
    return max_value > min_value
