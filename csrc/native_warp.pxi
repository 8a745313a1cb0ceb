from contract cimport FLOAT32, Affine, Image, Kernels
from libc.math cimport ceil
from libc.stdint cimport uint8_t
from libc.string cimport memset


cdef Affine to_index_affine(const double* affine, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """Convert an affine map of the unit square to pixels into one of output indices to input indices."""
    cdef double a = affine[0] / columns, b = affine[1] / rows, d = affine[3] / columns, e = affine[4] / rows
    # The kernel divides by a. Outputs this close together read the same pixels anyway.
    return Affine(a if abs(a) > 1e-9 else 1e-9, b, affine[2] + (a + b - 1) / 2, d, e, affine[5] + (d + e - 1) / 2)


cdef size_t get_warp_scratch_size(const Kernels* kernels, const Image* image, Py_ssize_t rows,
                                  Py_ssize_t columns) noexcept nogil:
    return pad_size(rows * columns * sizeof(float)) + kernels.get_resize_scratch_size(image)


cdef bint warp_image(const Kernels* kernels, const Image* image, const double* affine, float full_scale,
                     Py_ssize_t rows, Py_ssize_t columns, float* out, void* scratch) noexcept nogil:
    """Resample `image` under `affine`, a map of the unit square to pixels. Returns whether the values are valid."""
    cdef double[6] swapped = [affine[1], affine[0], affine[2], affine[4], affine[3], affine[5]]
    cdef float* transposed
    cdef Affine index_affine
    cdef Py_ssize_t y, x
    # The kernel requires output rows to be closer to horizontal than output columns, so transpose otherwise.
    if abs(affine[1]) * columns > abs(affine[0]) * rows:
        transposed = <float*>allocate_from(&scratch, rows * columns * sizeof(float))
        index_affine = to_index_affine(swapped, columns, rows)
        kernels.warp(image, &index_affine, full_scale, columns, rows, transposed, scratch)
        for y in range(rows):
            for x in range(columns):
                out[y * columns + x] = transposed[x * rows + y]
    else:
        index_affine = to_index_affine(affine, rows, columns)
        kernels.warp(image, &index_affine, full_scale, rows, columns, out, scratch)
    return image.type < FLOAT32 or has_valid_pixels(kernels, Image(out, FLOAT32, rows, columns))


def warp(pixels, const double[:, ::1] affine, float full_scale, bint stretch, float[:, ::1] out):
    """Resample `pixels` into `out`. Returns whether the values were valid."""
    cdef const Kernels* kernels = active
    cdef Stack stack = Stack(pixels)
    cdef Py_ssize_t rows = out.shape[0], columns = out.shape[1]
    cdef Scratch scratch = get_thread_scratch(get_warp_scratch_size(kernels, &stack.first, rows, columns))
    cdef bint is_valid
    with nogil:
        is_valid = warp_image(kernels, &stack.first, &affine[0, 0], full_scale, rows, columns, &out[0, 0],
                              scratch.aligned)
        if is_valid and stretch:
            stretch_image(kernels, &out[0, 0], rows, columns)
    return is_valid


def fill_polygon(const double[:, ::1] corners, uint8_t value, uint8_t[:, ::1] out):
    """Set the pixels whose centres lie inside, by the even-odd rule."""
    cdef Py_ssize_t n = corners.shape[0], row, i, j, index, n_crossings
    cdef Scratch scratch = Scratch(n * sizeof(Py_ssize_t))
    cdef Py_ssize_t* crossings = <Py_ssize_t*>scratch.aligned
    cdef double x, y, fraction
    with nogil:
        for row in range(out.shape[0]):
            y, n_crossings = row + 0.5, 0
            for i in range(n):
                j = i - 1 if i else n - 1
                if (corners[i, 1] <= y) == (corners[j, 1] <= y):
                    continue
                fraction = (y - corners[i, 1]) / (corners[j, 1] - corners[i, 1])
                x = corners[i, 0] + fraction * (corners[j, 0] - corners[i, 0])
                x = min(ceil(x - 0.5), <double>out.shape[1]) if x > 0 else 0
                index = n_crossings
                while index and crossings[index - 1] > x:
                    crossings[index] = crossings[index - 1]
                    index -= 1
                crossings[index] = <Py_ssize_t>x
                n_crossings += 1
            for i in range(0, n_crossings, 2):
                memset(&out[row, 0] + crossings[i], value, crossings[i + 1] - crossings[i])
