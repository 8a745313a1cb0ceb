cimport cython
from contract cimport FLOAT32, HogAxis, HogPlan, Image, Kernels, Norm
from libc.stdint cimport int32_t


cdef inline void compute_whole_hog(const Kernels* kernels, const HogPlan* plan, const Image* image, float* out,
                                   void* scratch) noexcept nogil:
    kernels.hog(plan, image, 0, image.rows // plan.y.cell - plan.y.block + 1, out, scratch)


@cython.final
cdef class Hog:
    cdef HogPlan plan
    cdef object arrays  # keeps the pointers alive

    def __cinit__(self, *, block, const float[:, ::1] y_weights, const float[:, ::1] x_weights,
                  const double[::1] bin_edges, arctangent, bint merge_x_slots, bint by_octant, bint signed_angles,
                  bint nearest_bin, bint one_sided_border, bint column_major, int norm, epsilons,
                  const int32_t[::1] term_starts, const int32_t[:, ::1] terms):
        self.arrays = (y_weights, x_weights, bin_edges, term_starts, terms)
        self.plan.y = HogAxis(y_weights.shape[0], block[0], y_weights.shape[1], &y_weights[0, 0])
        self.plan.x = HogAxis(x_weights.shape[0], block[1], x_weights.shape[1], &x_weights[0, 0])
        self.plan.bins = bin_edges.shape[0] - 1
        self.plan.bin_edges = &bin_edges[0]
        self.plan.arctangent = arctangent
        self.plan.merge_x_slots = merge_x_slots
        self.plan.by_octant = by_octant
        self.plan.signed_angles = signed_angles
        self.plan.nearest_bin = nearest_bin
        self.plan.one_sided_border = one_sided_border
        self.plan.column_major = column_major
        self.plan.norm = <Norm>norm
        self.plan.first_epsilon, self.plan.second_epsilon, self.plan.squared_epsilon = epsilons
        self.plan.block_length = term_starts.shape[0] - 1
        self.plan.term_starts = &term_starts[0]
        self.plan.terms = &terms[0, 0]

    @property
    def address(self):
        return <size_t>&self.plan

    def run(self, images, float[:, ::1] out, Py_ssize_t first, Py_ssize_t last, Py_ssize_t start, Py_ssize_t stop):
        """Write block rows start..stop of images first..last. Returns the index of the first invalid image, or -1."""
        cdef const Kernels* kernels = active
        cdef Stack stack = Stack(images)
        cdef Scratch scratch = Scratch(kernels.get_hog_scratch_size(&self.plan, stack.first.columns))
        cdef Py_ssize_t index, invalid_index = -1, cell = self.plan.y.cell
        # Checked: the rows that these blocks read and, with the last block row, the leftover ones.
        cdef Py_ssize_t top = max(0, start * cell - 1)
        cdef Py_ssize_t bottom = min(stack.first.rows, (stop + self.plan.y.block) * cell)
        cdef Image image
        with nogil:
            for index in range(first, last):
                if not has_valid_pixels(kernels, stack.get_rows(index, top, bottom)):
                    invalid_index = index
                    break
                image = stack.image(index)
                kernels.hog(&self.plan, &image, start, stop, &out[index, 0], scratch.aligned)
        return invalid_index

    def run_stretched(self, images, float[:, ::1] out, Py_ssize_t first, Py_ssize_t last, Py_ssize_t start,
                      Py_ssize_t stop):
        """Like `run`, after min-max scaling of each image to [0, 1]."""
        cdef const Kernels* kernels = active
        cdef Stack stack = Stack(images)
        cdef Scratch scratch = Scratch(kernels.get_hog_scratch_size(&self.plan, stack.first.columns))
        cdef Scratch pixels = Scratch(stack.first.rows * stack.first.columns * sizeof(float))
        cdef Image image, stretched = Image(pixels.aligned, FLOAT32, stack.first.rows, stack.first.columns)
        cdef Py_ssize_t index, invalid_index = -1
        with nogil:
            for index in range(first, last):
                image = stack.image(index)
                if kernels.stretch(&image, <float*>pixels.aligned) > MAX_ABS_VALUE:
                    invalid_index = index
                    break
                kernels.hog(&self.plan, &stretched, start, stop, &out[index, 0], scratch.aligned)
        return invalid_index
