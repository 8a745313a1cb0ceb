# fastcxr's kernels for other packages' Cython code: `from fastcxr.kernels cimport capi`.
#
# Each runs on the calling thread, with the active instruction set, and needs no GIL. Arrays are row-major without
# padding, and outputs overlap no input. Functions that return int give one of the statuses below.
from libc.stdint cimport int32_t

cdef enum:  # statuses
    OK = 0
    BAD_ARGUMENT = 1
    BAD_VALUE = 2  # NaN, infinity or too large
    NO_MEMORY = 3

cdef enum:  # pixel types
    UINT8 = 0
    UINT16 = 1
    FLOAT32 = 2
    FLOAT64 = 3

cdef enum:  # HoG conventions
    DALAL_TRIGGS = 0
    OPENCV = 1
    SKIMAGE = 2

# A plan serves one image shape and pixel type, from any thread, for the life of the process. Making one takes the GIL
# for a moment, and gives NULL if the parameters are invalid or the image is too small.
ctypedef const void* Plan

cdef Plan hog_plan(Py_ssize_t rows, Py_ssize_t columns, int pixel_type, int cell_size, int block_size, int bins,
                   int convention) noexcept nogil
cdef Plan surf_plan(Py_ssize_t rows, Py_ssize_t columns, int pixel_type, int step, const int32_t* block_widths,
                    int n_widths) noexcept nogil
cdef Py_ssize_t output_length(Plan plan) noexcept nogil  # in floats

cdef int hog(Plan plan, const void* image, float* out) noexcept nogil
cdef int grid_surf(Plan plan, const void* image, float* out) noexcept nogil

# out is (rows + 1, columns + 1): int64 for integer pixels, else double.
cdef int integral_image(const void* image, int pixel_type, Py_ssize_t rows, Py_ssize_t columns,
                        void* out) noexcept nogil

# x is (n, d); words and directions are (k, d); labels is (n) and out is (n, k).
cdef int assign_words(const float* x, Py_ssize_t n, const float* words, Py_ssize_t k, Py_ssize_t d,
                      int32_t* labels) noexcept nogil
cdef int project(const float* x, Py_ssize_t n, const float* directions, Py_ssize_t k, Py_ssize_t d,
                 float* out) noexcept nogil
