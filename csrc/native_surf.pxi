cimport cython
from contract cimport FixedPoint, Image, Kernels, Span, SurfScale


@cython.final
cdef class Surf:
    cdef SurfScale scale

    def __cinit__(self, Py_ssize_t half, offsets, weights):
        self.scale.half = half
        self.scale.offsets = offsets
        self.scale.weights = weights

    @property
    def address(self):
        return <size_t>&self.scale

    def run(self, images, Py_ssize_t index, double white, bounds, ys, xs, float[:, :, :] out):
        """Write one image's descriptors at the keypoints ys x xs. `out` is (x, y, 64), contiguous in its last two."""
        cdef const Kernels* kernels = active
        cdef Stack stack = Stack(images)
        cdef Image image = stack.image(index)
        cdef Span rows = Span(ys.start, ys.step, len(ys)), columns = Span(xs.start, xs.step, len(xs))
        cdef Scratch scratch = Scratch(kernels.get_surf_scratch_size(&self.scale, &columns))
        cdef FixedPoint fixed = choose_fixed_point(&image, self.scale.half, white, bounds[0], bounds[1])
        with nogil:
            kernels.surf(&self.scale, &image, &fixed, &rows, &columns, &out[0, 0, 0], out.strides[0] // sizeof(float),
                         scratch.aligned)


def find_value_range(images, Py_ssize_t index):
    """Return bounds on one image's values: (0, 0) for integers, and None if its values are invalid."""
    cdef Stack stack = Stack(images)
    cdef Image image = stack.image(index)
    cdef double min_value, max_value
    cdef bint is_valid
    with nogil:
        is_valid = find_bounds(active, &image, &min_value, &max_value)
    return (min_value, max_value) if is_valid else None


def integrate(images, bint is_signed, out, Py_ssize_t first, Py_ssize_t last, *_):
    """Write the integral images of first..last. Returns the index of the first invalid image, or -1."""
    cdef Stack stack = Stack(images), tables = Stack(out)
    cdef Py_ssize_t index, invalid_index = -1
    cdef Image image
    with nogil:
        for index in range(first, last):
            image = stack.image(index)
            if not active.integrate(&image, is_signed, <void*>tables.image(index).pixels):
                invalid_index = index
                break
    return invalid_index
