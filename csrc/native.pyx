"""The dispatch module: holds the active ISA's function table, and calls it on buffers with the GIL released.

Arguments are trusted. The Python wrappers check shapes, types and contiguity.
"""
cimport cython
from contract cimport FLOAT32, FLOAT64, UINT8, UINT16, Image, Kernels
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdlib cimport free, malloc

import threading


cdef extern from "cpu.h":
    bint cpu_has_avx2()
    bint cpu_has_avx512()

include "inputs.pxi"

cdef const Kernels* active = NULL

MAX_PIXEL_VALUE = MAX_ABS_VALUE


def cpu_supports(str isa):
    return cpu_has_avx512() if isa == "avx512" else cpu_has_avx2() if isa == "avx2" else True


def use_kernels(capsule):
    global active
    active = <const Kernels*>PyCapsule_GetPointer(capsule, "fastcxr.kernels")


def get_active_table_address():
    """Return the address of the table pointer, through which capi follows a change of ISA."""
    return <size_t>&active


@cython.final
cdef class Scratch:
    cdef void* allocation
    cdef void* aligned
    cdef size_t size

    def __cinit__(self, size_t size):
        self.allocation = malloc(size + 64)
        if self.allocation == NULL:
            raise MemoryError(f"cannot allocate {size:,} bytes of scratch memory")
        self.aligned, self.size = align_pointer(self.allocation), size

    def __dealloc__(self):
        free(self.allocation)


cdef size_t MAX_RETAINED_SCRATCH_BYTES = 1 << 24
cdef object thread_state = threading.local()


cdef Scratch get_thread_scratch(size_t size):
    """Return at least `size` bytes, which the calling thread reuses, so they stay mapped and cached between images.

    Fetch it after the last call into Python, which could use it too.
    """
    cdef Scratch scratch = getattr(thread_state, "scratch", None)
    if scratch is None or scratch.size < size:
        scratch = Scratch(size)
        if size <= MAX_RETAINED_SCRATCH_BYTES:
            thread_state.scratch = scratch
    return scratch


cdef inline size_t pad_size(size_t size) noexcept nogil:
    return (size + 63) & ~<size_t>63


cdef inline size_t get_float_image_size(const Image* image) noexcept nogil:
    return pad_size(image.rows * image.columns * sizeof(float))


cdef inline void* allocate_from(void** scratch, size_t size) noexcept nogil:
    """Return the start of `scratch`, and advance it by `pad_size(size)`, which keeps it aligned."""
    cdef void* start = scratch[0]
    scratch[0] = <char*>start + pad_size(size)
    return start


@cython.final
cdef class Stack:
    """A C-contiguous ([images,] rows, columns) array of uint8, uint16, float32 or float64."""
    cdef Py_buffer view
    cdef Image first

    def __cinit__(self, array):
        PyObject_GetBuffer(array, &self.view, PyBUF_C_CONTIGUOUS)
        cdef Py_ssize_t size = self.view.itemsize
        self.first.pixels = self.view.buf
        self.first.type = UINT8 if size == 1 else UINT16 if size == 2 else FLOAT32 if size == 4 else FLOAT64
        self.first.rows = self.view.shape[self.view.ndim - 2]
        self.first.columns = self.view.shape[self.view.ndim - 1]

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef Image get_rows(self, Py_ssize_t index, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Image region = self.first
        region.pixels = <const char*>region.pixels + (index * region.rows + start) * region.columns * self.view.itemsize
        region.rows = stop - start
        return region

    cdef Image image(self, Py_ssize_t index) noexcept nogil:
        return self.get_rows(index, 0, self.first.rows)


@cython.final
cdef class SourceImage:
    """A decoded image at its native size: one array of a `Stack` type, its white level, and its pixel aspect."""
    cdef Stack stack  # keeps the pixels alive
    cdef Image image
    cdef float full_scale
    cdef double pixel_aspect

    def __cinit__(self, pixels, float full_scale, double pixel_aspect):
        self.stack = Stack(pixels)
        self.image, self.full_scale, self.pixel_aspect = self.stack.first, full_scale, pixel_aspect

    @property
    def shape(self):
        return self.image.rows, self.image.columns


include "native_resize.pxi"
include "native_warp.pxi"
include "native_hog.pxi"
include "native_project.pxi"
include "native_lookup.pxi"
include "native_surf.pxi"
include "native_words.pxi"
include "native_top_k.pxi"
include "native_lbp.pxi"
include "glcm_formulas.pxi"
include "native_radiomics.pxi"
include "native_neighbourhoods.pxi"
include "native_image_filters.pxi"
include "native_texture_maps.pxi"
include "native_cooccurrence.pxi"
include "native_decode.pxi"
include "native_png.pxi"
include "native_stencil.pxi"
include "native_cascade.pxi"
include "native_lungs.pxi"
include "native_pipeline.pxi"
include "native_features.pxi"
include "native_aligned.pxi"
include "native_hash.pxi"
include "native_files.pxi"
include "native_jpeg.pxi"
