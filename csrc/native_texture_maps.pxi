cimport cython
from contract cimport DIFFERENCE_TERM_COUNT, ENTROPY_BITS, FIRST_ORDER_COUNT, GLCM_COUNT, Kernels, Tile, WindowJob
from libc.math cimport ldexp, llround, log2, sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset


@cython.final
cdef class TextureMaps:
    """The inputs, tables and output maps of one image. WindowJob describes their layout."""
    cdef WindowJob job
    cdef Scratch tables
    cdef object arrays  # keeps the pointers alive

    def __cinit__(self, *, const uint8_t[:, ::1] mask, const double[:, ::1] values, const int32_t[:, ::1] levels,
                  Py_ssize_t max_level, bint is_constant, Py_ssize_t radius, const int32_t[:, ::1] offsets, dict maps):
        """`maps` has the output of each selected feature, by its index among the first-order, then the GLCM features.

        `values` or `levels` may be None if no selected feature reads it.
        """
        cdef double[:, ::1] out
        cdef Py_ssize_t feature
        self.arrays = (mask, values, levels, offsets, maps)
        self.job.mask, self.job.columns, self.job.radius = &mask[0, 0], mask.shape[1], radius
        self.job.max_level, self.job.is_constant = max_level, is_constant
        self.job.offsets, self.job.direction_count = &offsets[0, 0], offsets.shape[0]
        if values is not None:
            self.job.values, self.job.value_stride = &values[0, 0], values.shape[1]
        if levels is not None:
            self.job.levels, self.job.level_stride = &levels[0, 0], levels.shape[1]
            self.fill_tables()
        for feature, out in maps.items():
            if feature < FIRST_ORDER_COUNT:
                self.job.first_order_maps[feature] = &out[0, 0]
            else:
                self.job.glcm_maps[feature - FIRST_ORDER_COUNT] = &out[0, 0]

    cdef fill_tables(self):
        cdef Py_ssize_t side = 2 * self.job.radius + 1, count_limit = 2 * side * side + 1, i
        self.tables = Scratch((DIFFERENCE_TERM_COUNT * self.job.max_level + 3 * count_limit) * sizeof(double))
        memset(self.tables.aligned, 0, self.tables.size)
        cdef double* difference_terms = <double*>self.tables.aligned
        cdef double* reciprocals = difference_terms + DIFFERENCE_TERM_COUNT * self.job.max_level
        cdef double* reciprocal_roots = reciprocals + count_limit
        cdef int64_t* entropy_terms = <int64_t*>(reciprocal_roots + count_limit)
        for i in range(self.job.max_level):
            add_difference_terms(difference_terms + DIFFERENCE_TERM_COUNT * i, 1, i, self.job.max_level)
        for i in range(1, count_limit):
            reciprocals[i], reciprocal_roots[i] = 1.0 / i, 1 / sqrt(i)
            entropy_terms[i] = llround(ldexp(i * log2(i), ENTROPY_BITS))
        self.job.difference_terms, self.job.entropy_terms = difference_terms, entropy_terms
        self.job.reciprocals, self.job.reciprocal_roots = reciprocals, reciprocal_roots

    def write_tile(self, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right):
        cdef const Kernels* kernels = active
        cdef Tile tile = Tile(top, bottom, left, right)
        cdef Scratch scratch = get_thread_scratch(max(kernels.get_statistic_maps_scratch_size(&self.job, &tile),
                                                      kernels.get_glcm_maps_scratch_size(&self.job, &tile)))
        with nogil:
            if self.job.values != NULL:
                kernels.write_statistic_maps(&self.job, &tile, scratch.aligned)
            if self.job.levels != NULL:
                kernels.write_glcm_maps(&self.job, &tile, scratch.aligned)
