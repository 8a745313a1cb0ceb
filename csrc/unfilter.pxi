# Undoes PNG's row filters, as a wavefront.
#
#   byte = stored byte + predictor(left, up, upper left)  modulo 256, with neighbours one pixel away and 0 outside
#
# The Sub, Average and Paeth predictors are serial along a row, but a row need only stay one pixel behind the row above.
# So each row gets a byte lane. A band of rows is copied to scratch, each shifted one pixel further than the last; a
# column of the band then depends on earlier columns alone. Tiles of it are transposed, stepped through and transposed
# back. "Up" is the vector of one pixel before, slid by one lane.
#
# Shuffles are cheap within a group of lanes. So a group's first row takes "up" from memory, and each group runs LAG
# bytes further behind, by when that row is stored. Groups are then independent, and hide each other's latency.
#
# In    any bytes. No address depends on their values.
# Out   (rows, columns) grey, or (rows, columns, channels) if not `grey`, in native byte order. It may be the input.
from contract cimport Scanlines
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset
from simd cimport (
    BYTE_GROUP,
    BYTE_GROUPS,
    add_bytes,
    choose_bytes,
    less_equal_bytes,
    load_bytes,
    load_columns,
    load_groups,
    mask_bytes,
    max_bytes,
    mean_bytes,
    min_bytes,
    saturating_subtract_bytes,
    slide_bytes,
    store_columns,
    vb,
)

cdef enum:
    BAND_GROUPS = 4
    BAND_ROWS = BAND_GROUPS * BYTE_GROUP
    BAND_VECTORS = BAND_GROUPS // BYTE_GROUPS
    LAG = 32
    MAX_PIXEL_BYTES = 8  # bytes
    BAND_MARGIN = 64  # zeros before each row; at least LAG + MAX_PIXEL_BYTES

cdef enum:
    SUB = 1
    UP
    AVERAGE
    PAETH

cdef struct LaneFilters:  # masks, by lane
    uint8_t left[BAND_ROWS]
    uint8_t up[BAND_ROWS]
    uint8_t corner[BAND_ROWS]
    uint8_t average[BAND_ROWS]


cdef inline Py_ssize_t get_skew(Py_ssize_t row, Py_ssize_t step) noexcept nogil:
    return row * step + row // BYTE_GROUP * LAG


cdef inline Py_ssize_t get_band_width(const Scanlines* lines) noexcept nogil:
    cdef Py_ssize_t step = lines.channels * lines.sample_bytes
    return round_up(lines.columns * step + get_skew(BAND_ROWS - 1, step), BYTE_GROUP)


cdef inline Py_ssize_t get_band_stride(const Scanlines* lines) noexcept nogil:
    return round_up(BAND_MARGIN + get_band_width(lines), 64) | 64  # an odd number of cache lines


cdef size_t get_unfilter_scratch_size(const Scanlines* lines) noexcept nogil:
    return (1 + BAND_ROWS) * get_band_stride(lines)


cdef bint unfilter(const Scanlines* lines, bint grey, uint8_t* out, void* scratch) noexcept nogil:
    """Returns false if a row has an invalid filter type."""
    cdef Py_ssize_t step = lines.channels * lines.sample_bytes, length = lines.columns * step
    cdef Py_ssize_t stride = get_band_stride(lines), top = 0, n, row, lane
    cdef int merged = lines.channels if grey else 1
    cdef uint8_t* band = <uint8_t*>scratch + stride + BAND_MARGIN
    cdef const uint8_t* line
    cdef LaneFilters filters
    memset(scratch, 0, get_unfilter_scratch_size(lines))
    memset(&filters, 0, sizeof(filters))
    while top < lines.rows:
        n = min(<Py_ssize_t>BAND_ROWS, lines.rows - top)
        for row in range(n):
            line = lines.data + (top + row) * (1 + length)
            if line[0] > PAETH:
                return False
            lane = row ^ (BYTE_GROUP - 1)  # a group's first row is in its last lane
            filters.left[lane] = 255 * (line[0] == SUB or line[0] == PAETH)
            filters.up[lane] = 255 * (line[0] == UP or line[0] == PAETH)
            filters.corner[lane] = 255 * (line[0] == PAETH)
            filters.average[lane] = 255 * (line[0] == AVERAGE)
            memcpy(band + row * stride + get_skew(row, step), line + 1, length)
        if step == 1:
            sweep_band(band, stride, get_band_width(lines), 1, &filters)
        else:
            sweep_band(band, stride, get_band_width(lines), step, &filters)
        for row in range(n):
            to_grey(band + row * stride + get_skew(row, step), lines.columns * lines.channels // merged, merged,
                    lines.sample_bytes, lines.sample_bytes == 2, out + (top + row) * (length // merged))
        memcpy(band - stride - LAG - step, band + (n - 1) * stride + get_skew(n - 1, step), length)
        top += n
    return True


cdef inline void sweep_band(uint8_t* band, Py_ssize_t stride, Py_ssize_t width, Py_ssize_t step,
                            const LaneFilters* filters) noexcept nogil:
    cdef vb tile[BAND_VECTORS][BYTE_GROUP]
    cdef vb above[BAND_VECTORS]
    # Of the pixel before, by byte. Its "up" is this pixel's upper left.
    cdef vb lefts[MAX_PIXEL_BYTES][BAND_VECTORS]
    cdef vb corners[MAX_PIXEL_BYTES][BAND_VECTORS]
    cdef vb up
    cdef Py_ssize_t x = 0, byte = 0, j, v, group = BYTE_GROUP * stride
    cdef uint8_t* first
    memset(lefts, 0, sizeof(lefts))
    memset(corners, 0, sizeof(corners))
    while x < width:
        for v in range(BAND_VECTORS):
            first = band + v * BYTE_GROUPS * group + x
            above[v] = load_groups(first - stride - LAG - step, group)
            load_columns(first + group - stride, -stride, group, tile[v])
        for j in range(BYTE_GROUP):
            for v in range(BAND_VECTORS):
                up = slide_bytes(lefts[byte][v], above[v])
                above[v] = slide_bytes(above[v], above[v])
                tile[v][j] = add_bytes(tile[v][j], predict_bytes(lefts[byte][v], up, corners[byte][v], filters, v))
                lefts[byte][v] = tile[v][j]
                corners[byte][v] = up
            byte = 0 if step == 1 or byte + 1 == step else byte + 1
        for v in range(BAND_VECTORS):
            store_columns(band + v * BYTE_GROUPS * group + x + group - stride, -stride, group, tile[v])
        x += BYTE_GROUP


cdef inline vb predict_bytes(vb left, vb up, vb corner, const LaneFilters* filters, Py_ssize_t vector) noexcept nogil:
    # Paeth takes whichever neighbour is nearest to left + up - corner. That point lies `rise` above the lower of left
    # and up, and `fall` below the higher, so no sum needs a ninth bit. Masked inputs give None, Sub and Up too.
    cdef Py_ssize_t lane = vector * BYTE_GROUPS * BYTE_GROUP
    cdef vb a = mask_bytes(load_bytes(filters.left + lane), left), b = mask_bytes(load_bytes(filters.up + lane), up)
    cdef vb c = mask_bytes(load_bytes(filters.corner + lane), corner)
    cdef vb low = min_bytes(a, b), high = max_bytes(a, b)
    cdef vb rise = saturating_subtract_bytes(high, c), fall = saturating_subtract_bytes(c, low)
    cdef vb paeth = choose_bytes(less_equal_bytes(rise, saturating_subtract_bytes(fall, rise)), low,
                                 choose_bytes(less_equal_bytes(fall, saturating_subtract_bytes(rise, fall)), high, c))
    return add_bytes(paeth, mask_bytes(load_bytes(filters.average + lane), mean_bytes(left, up)))
