# Separable resampling, straight from the stored pixel type.
#
#   out = F_down . image . F_across^T / full_scale
#
# LANES output rows are made at a time. The vertical filter runs along the image's rows. Its results are transposed,
# so that the horizontal filter has one row in each lane and needs no gather, and are then transposed back.
#
# Each filter adds weighted differences to a centre sample. A flat region thus stays exactly flat; otherwise its
# rounding noise would grow into features under HoG's block normalisation.
#
# In    output rows start..stop of the (down.size, across.size) array `out`.
# Error (taps down + taps across + 2) * FLT_EPSILON, relative to the largest pixel.
from contract cimport FLOAT32, UINT8, UINT16, Filter, Image
from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memset
from simd cimport LANES, load, prefetch, splat, store, transpose, vf

cdef struct ResizeScratch:
    Py_ssize_t stride
    float* rows  # (LANES, stride): filtered vertically
    float* columns  # (image columns, LANES): the same, transposed
    float* tile  # (LANES, LANES), twice


cdef size_t init_resize_scratch(ResizeScratch* work, Py_ssize_t columns, void* scratch) noexcept nogil:
    cdef Arena arena = Arena(<char*>scratch, 0)
    work.stride = pad_to_odd_lines(columns)
    work.rows = allocate_floats(&arena, LANES * work.stride)
    work.columns = allocate_floats(&arena, LANES * work.stride)
    work.tile = allocate_floats(&arena, 2 * LANES * LANES)
    return arena.used


cdef size_t get_resize_scratch_size(const Image* image) noexcept nogil:
    cdef ResizeScratch work
    return init_resize_scratch(&work, image.columns, NULL)


cdef void resize(const Image* image, const Filter* down, const Filter* across, float full_scale,
                 Py_ssize_t start, Py_ssize_t stop, float* out, void* scratch) noexcept nogil:
    cdef ResizeScratch work
    cdef Py_ssize_t y = start, n_rows, i, tile
    init_resize_scratch(&work, image.columns, scratch)
    if down.size == image.rows and across.size == image.columns:
        for y in range(start, stop):
            filter_down(image, down, y, out + y * across.size)
        if full_scale != 1:
            shift_and_scale(out + start * across.size, (stop - start) * across.size, 0, full_scale)
        return
    memset(work.rows, 0, LANES * work.stride * sizeof(float))
    while y < stop:
        n_rows = min(<Py_ssize_t>LANES, stop - y)
        for i in range(n_rows):
            filter_down(image, down, y + i, work.rows + i * work.stride)
        for tile in range((image.columns + LANES - 1) // LANES):
            transpose(work.rows + tile * LANES, work.stride, work.columns + tile * LANES * LANES, LANES)
        filter_across(work.columns, across, full_scale, n_rows, out + y * across.size, work.tile)
        y += LANES


cdef void filter_down(const Image* image, const Filter* down, Py_ssize_t y, float* out) noexcept nogil:
    if image.type == UINT8:
        blend_rows(<const uint8_t*>image.pixels, image.columns, down, y, out)
    elif image.type == UINT16:
        blend_rows(<const uint16_t*>image.pixels, image.columns, down, y, out)
    elif image.type == FLOAT32:
        blend_rows(<const float*>image.pixels, image.columns, down, y, out)
    else:
        blend_rows(<const double*>image.pixels, image.columns, down, y, out)


cdef inline void blend_rows(const pixel* pixels, Py_ssize_t columns, const Filter* down, Py_ssize_t y,
                            float* out) noexcept nogil:
    cdef const pixel* first = pixels + down.first[y] * columns
    cdef const pixel* centre = pixels + down.centre[y] * columns
    cdef const float* weights = down.weights + y * down.taps
    cdef Py_ssize_t x = 0, tap, j, taps = down.taps
    cdef Py_ssize_t centre_tap = down.centre[y] - down.first[y], stop_tap = taps
    # Interleaved short runs defeat the hardware prefetcher, so prefetch the input of a later output row.
    cdef Py_ssize_t prefetch_row = min(y + 3, down.size - 1)
    cdef Py_ssize_t new_rows = down.first[prefetch_row] - down.first[max(0, prefetch_row - 1)]
    cdef const pixel* prefetch_start = pixels + (down.first[prefetch_row] + taps - new_rows) * columns
    cdef vf base[4]
    cdef vf sums[4]
    cdef float total
    if columns < 4 * LANES:
        for x in range(columns):
            total = 0
            for tap in range(taps):
                total += weights[tap] * (<float>first[tap * columns + x] - <float>centre[x])
            out[x] = <float>centre[x] + total
        return
    # The centre tap and the padding add exactly zero, and are a third of the taps at the usual scales.
    while weights[stop_tap - 1] == 0:
        stop_tap -= 1
    while x < columns:
        x = min(x, columns - 4 * LANES)
        for j in range((4 * LANES * <Py_ssize_t>sizeof(pixel) + 63) // 64):
            for tap in range(new_rows):
                prefetch(<const char*>(prefetch_start + tap * columns + x) + 64 * j)
        for j in range(4):
            base[j] = load_pixels(centre + x + j * LANES)
            sums[j] = splat(0)
        add_differences(first + x, columns, weights, 0, centre_tap, base, sums)
        add_differences(first + x, columns, weights, centre_tap + 1, stop_tap, base, sums)
        for j in range(4):
            store(out + x + j * LANES, base[j] + sums[j])
        x += 4 * LANES


cdef inline void add_differences(const pixel* first, Py_ssize_t columns, const float* weights, Py_ssize_t start_tap,
                                 Py_ssize_t stop_tap, const vf* base, vf* sums) noexcept nogil:
    cdef Py_ssize_t tap, j
    for tap in range(start_tap, stop_tap):
        for j in range(4):
            sums[j] = sums[j] + splat(weights[tap]) * (load_pixels(first + tap * columns + j * LANES) - base[j])


cdef void filter_across(const float* columns, const Filter* across, float full_scale, Py_ssize_t n_rows, float* out,
                        float* tile) noexcept nogil:
    # With few taps, the overhead of their loop exceeds its arithmetic. A constant count unrolls it.
    if across.taps == 2:
        blend_columns(columns, across, 2, full_scale, n_rows, out, tile)
    elif across.taps == 3:
        blend_columns(columns, across, 3, full_scale, n_rows, out, tile)
    elif across.taps == 4:
        blend_columns(columns, across, 4, full_scale, n_rows, out, tile)
    elif across.taps == 6:
        blend_columns(columns, across, 6, full_scale, n_rows, out, tile)
    else:
        blend_columns(columns, across, across.taps, full_scale, n_rows, out, tile)


cdef inline void blend_columns(const float* columns, const Filter* across, Py_ssize_t taps, float full_scale,
                               Py_ssize_t n_rows, float* out, float* tile) noexcept nogil:
    cdef Py_ssize_t size = across.size, x = 0, i, tap, source
    cdef Filter taps_table = across[0]  # a local copy, which the stores cannot alias
    cdef const float* first
    cdef const float* weights
    cdef vf base, total
    while x < size:
        x = max(0, min(x, size - LANES))
        for i in range(LANES):
            source = min(x + i, size - 1)
            first = columns + taps_table.first[source] * LANES
            weights = taps_table.weights + source * taps
            base = load(columns + taps_table.centre[source] * LANES)
            total = splat(0)
            for tap in range(taps):
                total = total + splat(weights[tap]) * (load(first + tap * LANES) - base)
            store(tile + i * LANES, (base + total) / splat(full_scale))
        write_tile(tile, n_rows, size, out + x)
        x += LANES


cdef inline void write_tile(float* tile, Py_ssize_t n_rows, Py_ssize_t size, float* out) noexcept nogil:
    """Transpose a tile back into rows of `size` values."""
    cdef Py_ssize_t i
    if n_rows == LANES and size >= LANES:
        transpose(tile, LANES, out, size)
    else:
        transpose(tile, LANES, tile + LANES * LANES, LANES)
        for i in range(n_rows):
            copy_floats(out + i * size, tile + (LANES + i) * LANES, min(size, <Py_ssize_t>LANES))
