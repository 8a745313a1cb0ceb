"""The kernels for Cython and Numba callers. capi.pxd is the contract."""
cimport contract
from contract cimport FixedPoint, HogPlan, Image, Kernels, PixelType, Span, SurfScale, Words
from libc.stdint cimport INT32_MAX, int32_t
from libc.stdlib cimport calloc, free, malloc

from fastcxr.kernels import _hog, _hog_plan, _native, _surf

include "inputs.pxi"

cdef struct PreparedPlan:
    Image image  # without pixels
    Py_ssize_t length
    const HogPlan* hog
    Py_ssize_t block_rows
    Span ys
    Span xs
    Py_ssize_t n_scales
    const SurfScale** scales

cdef const Kernels** active = <const Kernels**><size_t>_native.get_active_table_address()
cdef double[4] WHITE_LEVELS = [255, 65535, 1, 1]
cdef dict plans = {}  # by parameters: the plan's address, and the objects that it points into


cdef PreparedPlan* allocate_plan(Py_ssize_t rows, Py_ssize_t columns, int pixel_type) except NULL:
    cdef PreparedPlan* plan = <PreparedPlan*>calloc(1, sizeof(PreparedPlan) + 64 * sizeof(void*))
    if plan == NULL:
        raise MemoryError
    plan.image = Image(NULL, <PixelType>pixel_type, rows, columns)
    plan.scales = <const SurfScale**>(plan + 1)
    return plan


cdef Plan cache_plan(key, owner, PreparedPlan* plan):
    # Another thread may have made the same plan meanwhile; the first one is kept.
    cdef Plan cached = <Plan><size_t>plans.setdefault(key, (<size_t>plan, owner))[0]
    if cached != plan:
        free(plan)
    return cached


cdef Plan hog_plan(Py_ssize_t rows, Py_ssize_t columns, int pixel_type, int cell_size, int block_size, int bins,
                   int convention) noexcept nogil:
    if not (UINT8 <= pixel_type <= FLOAT64 and DALAL_TRIGGS <= convention <= SKIMAGE):
        return NULL
    with gil:
        return make_hog_plan(rows, columns, pixel_type, cell_size, block_size, bins, convention)


cdef Plan make_hog_plan(rows, columns, int pixel_type, cell_size, block_size, bins, convention) noexcept:
    key = ("hog", rows, columns, pixel_type, cell_size, block_size, bins, convention)
    if key in plans:
        return <Plan><size_t>plans[key][0]
    try:
        parameters = cell_size, block_size, bins, _hog_plan.CONVENTIONS[convention], False, "L2-Hys"
        owner, length, block_rows, _ = _hog.prepare_hog((rows, columns), WHITE_LEVELS[pixel_type], *parameters)
    except ValueError:
        return NULL
    cdef PreparedPlan* plan = allocate_plan(rows, columns, pixel_type)
    plan.hog, plan.length, plan.block_rows = <const HogPlan*><size_t>owner.address, length, block_rows
    return cache_plan(key, owner, plan)


cdef Plan surf_plan(Py_ssize_t rows, Py_ssize_t columns, int pixel_type, int step, const int32_t* block_widths,
                    int n_widths) noexcept nogil:
    if not (UINT8 <= pixel_type <= FLOAT64 and 0 < n_widths <= 64):
        return NULL
    with gil:
        return make_surf_plan(rows, columns, pixel_type, step, block_widths, n_widths)


cdef Plan make_surf_plan(rows, columns, int pixel_type, step, const int32_t* block_widths, int n_widths) noexcept:
    widths = tuple([block_widths[i] for i in range(n_widths)])
    key = ("surf", rows, columns, pixel_type, step, widths)
    if key in plans:
        return <Plan><size_t>plans[key][0]
    try:
        grid = _surf.Grid((rows, columns), step, widths)
    except ValueError:
        return NULL
    cdef PreparedPlan* plan = allocate_plan(rows, columns, pixel_type)
    plan.ys, plan.xs = Span(grid.ys.start, step, len(grid.ys)), Span(grid.xs.start, step, len(grid.xs))
    plan.length, plan.n_scales = 64 * grid.count, n_widths
    for i in range(n_widths):
        plan.scales[i] = <const SurfScale*><size_t>grid.scales[i].address
    return cache_plan(key, grid, plan)


cdef Py_ssize_t output_length(Plan plan) noexcept nogil:
    return 0 if plan == NULL else (<const PreparedPlan*>plan).length


cdef int hog(Plan plan, const void* image, float* out) noexcept nogil:
    cdef const PreparedPlan* prepared = <const PreparedPlan*>plan
    cdef const Kernels* kernels = active[0]
    if plan == NULL or prepared.hog == NULL:
        return BAD_ARGUMENT
    cdef Image source = Image(image, prepared.image.type, prepared.image.rows, prepared.image.columns)
    if not has_valid_pixels(kernels, source):
        return BAD_VALUE
    cdef void* scratch = malloc(kernels.get_hog_scratch_size(prepared.hog, source.columns) + 64)
    if scratch == NULL:
        return NO_MEMORY
    kernels.hog(prepared.hog, &source, 0, prepared.block_rows, out, align_pointer(scratch))
    free(scratch)
    return OK


cdef int grid_surf(Plan plan, const void* image, float* out) noexcept nogil:
    cdef const PreparedPlan* prepared = <const PreparedPlan*>plan
    cdef const Kernels* kernels = active[0]
    cdef double min_value, max_value
    cdef FixedPoint fixed
    cdef void* scratch
    cdef Py_ssize_t i
    if plan == NULL or prepared.n_scales == 0:
        return BAD_ARGUMENT
    cdef Image source = Image(image, prepared.image.type, prepared.image.rows, prepared.image.columns)
    if not find_bounds(kernels, &source, &min_value, &max_value):
        return BAD_VALUE
    for i in range(prepared.n_scales):
        scratch = malloc(kernels.get_surf_scratch_size(prepared.scales[i], &prepared.xs) + 64)
        if scratch == NULL:
            return NO_MEMORY
        fixed = choose_fixed_point(&source, prepared.scales[i].half, WHITE_LEVELS[<int>source.type], min_value,
                                   max_value)
        kernels.surf(prepared.scales[i], &source, &fixed, &prepared.ys, &prepared.xs,
                     out + i * (prepared.length // prepared.n_scales), 64 * prepared.ys.count, align_pointer(scratch))
        free(scratch)
    return OK


cdef int integral_image(const void* image, int pixel_type, Py_ssize_t rows, Py_ssize_t columns,
                        void* out) noexcept nogil:
    cdef Image source = Image(image, <PixelType>pixel_type, rows, columns)
    if not (UINT8 <= pixel_type <= FLOAT64 and rows > 0 and columns > 0):
        return BAD_ARGUMENT
    return OK if active[0].integrate(&source, False, out) else BAD_VALUE


cdef bint all_finite(const float* values, Py_ssize_t n) noexcept nogil:
    cdef Image row = Image(values, contract.FLOAT32, 1, n)
    cdef double min_value, max_value
    return active[0].find_value_range(&row, &min_value, &max_value)


cdef int assign_words(const float* x, Py_ssize_t n, const float* words, Py_ssize_t k, Py_ssize_t d,
                      int32_t* labels) noexcept nogil:
    cdef const Kernels* kernels = active[0]
    cdef int status = NO_MEMORY
    if not (0 <= n < INT32_MAX - 256 and 0 < k < INT32_MAX - 256 and d > 0):
        return BAD_ARGUMENT
    if not all_finite(words, k * d):
        return BAD_VALUE
    cdef void* memory = malloc(get_packed_words_size(k, d) + 64)
    if memory == NULL:
        return status
    cdef Words packed = pack_words(words, k, d, align_pointer(memory))
    cdef void* scratch = malloc(kernels.get_assign_scratch_size(&packed) + 64)
    if scratch != NULL:
        status = OK if kernels.assign(&packed, x, NULL, n, labels, NULL, align_pointer(scratch)) < 0 else BAD_VALUE
    free(scratch)
    free(memory)
    return status


cdef int project(const float* x, Py_ssize_t n, const float* directions, Py_ssize_t k, Py_ssize_t d,
                 float* out) noexcept nogil:
    if n < 0 or k <= 0 or d <= 0:
        return BAD_ARGUMENT
    active[0].project32(x, n, d, directions, k, out)
    return OK if all_finite(out, n * k) else BAD_VALUE
