# The inner loops of a stage of shape regression. native_cascade.pxi calls them.
from contract cimport PANEL, Image, Layer
from libc.stdint cimport uint8_t
from simd cimport (
    LANES,
    TILE_VECTORS,
    gather,
    load,
    load_u8,
    splat,
    splat_int,
    store,
    sum_lanes,
    to_float,
    truncate_to_int,
    vf,
    vi,
    vmax,
    vmin,
    vsqrt,
)

cdef enum:
    PANEL_VECTORS = PANEL // LANES
    MAX_LAYER_TILE_ROWS = 4
    MAX_LAYER_TILE_VECTORS = 8


cdef void sample_lines(const Image* image, const float* lines, Py_ssize_t n, Py_ssize_t length,
                       float* out) noexcept nogil:
    """out[j, i] = the float32 image, interpolated bilinearly at (x + j dx, y + j dy), where lines[:, i] = x, y, dx, dy.

    Coordinates are pixel indices; NaN and those outside the image are clamped to its edge. n is a multiple of 16.
    """
    cdef const float* pixels = <const float*>image.pixels
    cdef Py_ssize_t columns = image.columns, i, j
    cdef vf x, y, upper, lower
    cdef vi left, top, offset
    for i in range(n // LANES):
        for j in range(length):
            x = vmax(load(lines + i * LANES) + splat(j) * load(lines + 2 * n + i * LANES), splat(0))
            y = vmax(load(lines + n + i * LANES) + splat(j) * load(lines + 3 * n + i * LANES), splat(0))
            left = truncate_to_int(vmin(x, splat(columns - 2)))
            top = truncate_to_int(vmin(y, splat(image.rows - 2)))
            x, y = vmin(x - to_float(left), splat(1)), vmin(y - to_float(top), splat(1))
            offset = top * splat_int(columns) + left
            upper, lower = gather(pixels, offset), gather(pixels + columns, offset)
            upper = upper + x * (gather(pixels + 1, offset) - upper)
            lower = lower + x * (gather(pixels + columns + 1, offset) - lower)
            store(out + j * n + i * LANES, upper + y * (lower - upper))


cdef void apply_root_normalisation(float* values, Py_ssize_t n) noexcept nogil:
    """values <- sqrt(values / their mean), which is invariant to contrast. n is a multiple of 16."""
    cdef vf sums = splat(0)
    cdef Py_ssize_t i
    for i in range(n // LANES):
        sums = sums + load(values + i * LANES)
    cdef float gain = n / (sum_lanes(sums) + 1e-6)
    for i in range(n // LANES):
        store(values + i * LANES, vsqrt(vmax(load(values + i * LANES) * splat(gain), splat(0))))


cdef void apply_layer(const Layer* layer, const float* values, Py_ssize_t count, Py_ssize_t stride, bint rectify,
                      float* out) noexcept nogil:
    """Apply the layer to `count` inputs, which lie `stride` floats apart, as do their outputs.

    The weights stay bytes until they are in a register, and several rows share each conversion. Every sum is in the
    order of the inputs, so a result does not depend on `count`.
    """
    cdef Py_ssize_t row_count = count * layer.rows, panel, row
    for panel in range(layer.outputs // PANEL):
        row = 0
        while row + 4 <= row_count:
            apply_layer_tile(layer, panel, row, 4, TILE_VECTORS, values, stride, rectify, out)
            row += 4
        if row + 2 <= row_count:
            apply_layer_tile(layer, panel, row, 2, 4, values, stride, rectify, out)
            row += 2
        if row < row_count:
            apply_layer_tile(layer, panel, row, 1, min(<int>PANEL_VECTORS, <int>MAX_LAYER_TILE_VECTORS), values, stride,
                             rectify, out)


cdef inline void apply_layer_tile(const Layer* layer, Py_ssize_t panel, Py_ssize_t first_row, int tile_rows,
                                  int tile_vectors, const float* values, Py_ssize_t stride, bint rectify,
                                  float* out) noexcept nogil:
    cdef vf sums[MAX_LAYER_TILE_ROWS][MAX_LAYER_TILE_VECTORS]
    cdef const float* inputs[MAX_LAYER_TILE_ROWS]
    cdef const float* biases[MAX_LAYER_TILE_ROWS]
    cdef float* outputs[MAX_LAYER_TILE_ROWS]
    cdef vf value, weight
    cdef const uint8_t* weights
    cdef Py_ssize_t item, item_row, tile, row, i, j, offset
    for row in range(tile_rows):
        item, item_row = (first_row + row) // layer.rows, (first_row + row) % layer.rows
        inputs[row] = values + item * stride + item_row * layer.inputs
        outputs[row] = out + item * stride + item_row * layer.outputs
        biases[row] = layer.biases + item_row * layer.outputs
    for tile in range(PANEL_VECTORS // tile_vectors):
        weights = layer.weights + panel * layer.inputs * PANEL + tile * tile_vectors * LANES
        for row in range(tile_rows):
            for j in range(tile_vectors):
                sums[row][j] = splat(0)
        for i in range(layer.inputs):
            for j in range(tile_vectors):
                weight = to_float(load_u8(weights + i * PANEL + j * LANES) - splat_int(128))
                for row in range(tile_rows):
                    sums[row][j] = sums[row][j] + splat(inputs[row][i]) * weight
        for row in range(tile_rows):
            for j in range(tile_vectors):
                offset = panel * PANEL + (tile * tile_vectors + j) * LANES
                value = load(biases[row] + offset) + load(layer.scales + offset) * sums[row][j]
                store(outputs[row] + offset, vmax(value, splat(0)) if rectify else value)
