from contract cimport Kernels, Scanlines
from libc.stdint cimport uint8_t


def unfilter(const uint8_t[::1] data, Py_ssize_t rows, Py_ssize_t columns, int channels, int sample_bytes, bint grey,
             uint8_t[::1] out):
    """Write the pixels of a PNG's inflated data. Returns whether every filter type is valid."""
    cdef const Kernels* kernels = active
    cdef Scanlines lines = Scanlines(&data[0], rows, columns, channels, sample_bytes)
    cdef Scratch scratch = Scratch(kernels.get_unfilter_scratch_size(&lines))
    cdef bint valid
    with nogil:
        valid = kernels.unfilter(&lines, grey, &out[0], scratch.aligned)
    return valid


def to_grey(const uint8_t[:, :] samples, int channels, int sample_bytes, bint blue_first, uint8_t[:, ::1] out):
    """Write the grey of interleaved samples. Both arrays are given as rows of bytes, each contiguous."""
    cdef Py_ssize_t row, columns = out.shape[1] // sample_bytes
    with nogil:
        for row in range(out.shape[0]):
            active.to_grey(&samples[row, 0], columns, channels, sample_bytes, blue_first, &out[row, 0])


def divide_pixels(image, float white, float[:, ::1] out):
    cdef Stack stack = Stack(image)
    with nogil:
        active.divide_pixels(&stack.first, white, &out[0, 0])
