# Histograms of oriented gradients.
#
#   h[a, b, k] = sum over a block's pixels (p, q) of A_y[a, p] * A_x[b, q] * vote_k[p, q],  then normalised
#
# The spatial weights are separable, and a pixel reaches few (block, cell) pairs per axis: its "slots", four for 2 x 2
# blocks. So, for each row of cells:
#   1. Each pixel adds its two votes times four vertical weights to its own column's sums. That is one 8-float add,
#      whatever the number of bins, and neighbouring pixels never wait on each other. Strips keep the sums in L1.
#   2. The columns of a cell are pooled once per horizontal slot. In blocks of two cells, the pooling runs on into the
#      second cell, which halves the sums.
#   3. The cells' sums are transposed into planes, with one cell in each lane.
#   4. A block's values are then sums of a few planes, listed in the plan, and its norm needs no horizontal add.
# The plan's weights and terms carry the convention: Gaussian window, order of bins, order of cells.
#
# In    finite pixels, at least one block; block rows start..stop are written.
# Out   (block columns, block rows, block_length) if column_major, else (block rows, block columns, block_length).
from contract cimport FLOAT32, L1, L1_SQRT, L2_HYS, NO_NORM, UINT8, UINT16, HogPlan, Image
from libc.stdint cimport int32_t, uint8_t, uint16_t
from libc.string cimport memset
from simd cimport LANES, four_floats, load, splat, store, transpose, vf, vmin, vsqrt

cdef enum:
    MAX_BLOCK_SIZE = 16  # as in _hog.py
    STRIP_BYTES = 26624  # of column sums
    BATCH_ROWS = 4  # whose gradients are contiguous, so that the vote pipeline continues across rows

cdef struct HogScratch:
    Py_ssize_t cells  # in a row
    Py_ssize_t strip_cells
    Py_ssize_t column_length  # (vertical slots / 4, bins + 1, 4)
    Py_ssize_t column_stride
    Py_ssize_t cell_length  # (horizontal slots, column_length)
    Py_ssize_t cell_stride
    Py_ssize_t plane_stride
    Py_ssize_t block_stride
    Votes votes
    float* column_sums  # (strip pixels, column_stride)
    float* carry  # (2, column_stride): the previous cell's contribution to the block that it starts
    float* cell_sums  # (LANES, cell_stride)
    float* planes  # (block rows as a ring, cell_stride, plane_stride)
    float* block_values  # (block_stride, LANES)
    float* blocks  # (LANES, block_stride)
    const float** term_planes


cdef size_t init_hog_scratch(HogScratch* work, const HogPlan* plan, Py_ssize_t columns, void* scratch) noexcept nogil:
    cdef Arena arena = Arena(<char*>scratch, 0)
    work.cells = columns // plan.x.cell
    work.column_length = plan.y.slots * (plan.bins + 1)
    work.column_stride = round_up(work.column_length, LANES)
    work.cell_length = (2 if plan.merge_x_slots else plan.x.slots) * work.column_length
    work.cell_stride = round_up(work.cell_length + work.column_stride - work.column_length, LANES)
    work.plane_stride = pad_to_odd_lines(round_up(work.cells, LANES) + plan.x.block - 1)
    work.block_stride = round_up(plan.block_length, LANES)
    cdef Py_ssize_t n_strips = 1 + columns * work.column_stride * sizeof(float) // STRIP_BYTES
    work.strip_cells = (work.cells + n_strips - 1) // n_strips
    cdef Py_ssize_t strip = round_up(work.strip_cells * plan.x.cell, CACHE_LINE)
    cdef Py_ssize_t batch = BATCH_ROWS * strip + 2 * STAGE_LAG
    work.votes.gx = allocate_floats(&arena, batch)
    work.votes.gy = allocate_floats(&arena, batch)
    work.votes.lower = allocate_floats(&arena, batch)
    work.votes.upper = allocate_floats(&arena, batch)
    work.votes.slot_offsets = <int32_t*>allocate_floats(&arena, batch)
    work.column_sums = allocate_floats(&arena, strip * work.column_stride)
    work.carry = allocate_floats(&arena, 2 * work.column_stride)
    work.cell_sums = allocate_floats(&arena, LANES * work.cell_stride)
    work.block_values = allocate_floats(&arena, LANES * work.block_stride)
    work.blocks = allocate_floats(&arena, LANES * work.block_stride)
    work.term_planes = <const float**>allocate_floats(&arena, 2 * plan.term_starts[plan.block_length])
    work.planes = allocate_floats(&arena, plan.y.block * work.cell_stride * work.plane_stride)
    return arena.used


cdef size_t get_hog_scratch_size(const HogPlan* plan, Py_ssize_t columns) noexcept nogil:
    cdef HogScratch work
    return init_hog_scratch(&work, plan, columns, NULL)


cdef void hog(const HogPlan* plan, const Image* image, Py_ssize_t start, Py_ssize_t stop, float* out,
              void* scratch) noexcept nogil:
    cdef HogScratch work
    cdef Py_ssize_t cell_row, block_row
    cdef Py_ssize_t block_rows = image.rows // plan.y.cell - plan.y.block + 1
    cdef Py_ssize_t block_columns = image.columns // plan.x.cell - plan.x.block + 1
    init_hog_scratch(&work, plan, image.columns, scratch)
    memset(scratch, 0, <char*>work.planes - <char*>scratch)  # lanes of the planes that are never written are dropped
    for cell_row in range(start, stop + plan.y.block - 1):
        sum_cell_row(plan, image, cell_row, &work)
        block_row = cell_row - plan.y.block + 1
        if block_row < start:
            continue
        if plan.column_major:
            write_block_row(plan, &work, block_row, out + block_row * plan.block_length, block_rows * plan.block_length)
        else:
            write_block_row(plan, &work, block_row, out + block_row * block_columns * plan.block_length,
                            plan.block_length)


cdef inline float* get_planes(const HogPlan* plan, const HogScratch* work, Py_ssize_t cell_row) noexcept nogil:
    return work.planes + cell_row % plan.y.block * work.cell_stride * work.plane_stride


cdef void sum_cell_row(const HogPlan* plan, const Image* image, Py_ssize_t cell_row,
                       const HogScratch* work) noexcept nogil:
    cdef float* planes = get_planes(plan, work, cell_row)
    cdef Py_ssize_t first = 0, stop, cell, tile, x, n, y = cell_row * plan.y.cell
    while first < work.cells:
        stop = min(first + work.strip_cells, work.cells)
        x = first * plan.x.cell
        n = (stop - first) * plan.x.cell
        if image.type == UINT8:
            sum_columns(plan, <const uint8_t*>image.pixels, image.rows, image.columns, y, x, n, work)
        elif image.type == UINT16:
            sum_columns(plan, <const uint16_t*>image.pixels, image.rows, image.columns, y, x, n, work)
        elif image.type == FLOAT32:
            sum_columns(plan, <const float*>image.pixels, image.rows, image.columns, y, x, n, work)
        else:
            sum_columns(plan, <const double*>image.pixels, image.rows, image.columns, y, x, n, work)
        for cell in range(first, stop):
            pool_columns(plan, work, work.column_sums + (cell - first) * plan.x.cell * work.column_stride,
                         work.cell_sums + cell % LANES * work.cell_stride)
            if cell % LANES == LANES - 1 or cell == work.cells - 1:
                for tile in range((work.cell_length + LANES - 1) // LANES):
                    transpose(work.cell_sums + tile * LANES, work.cell_stride,
                              planes + tile * LANES * work.plane_stride + cell - cell % LANES, work.plane_stride)
        first = stop


cdef void sum_columns(const HogPlan* plan, const pixel* pixels, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t top,
                      Py_ssize_t x, Py_ssize_t n, const HogScratch* work) noexcept nogil:
    cdef Py_ssize_t p, group, i, padded = round_up(n, VOTE_STEP)
    cdef const four_floats* weights
    cdef Votes row
    for p in range(plan.y.cell):
        if p % BATCH_ROWS == 0:
            for i in range(min(<Py_ssize_t>BATCH_ROWS, plan.y.cell - p)):
                row = offset_votes(&work.votes, i * padded)
                find_gradients(pixels, rows, columns, plan.one_sided_border, top + p + i, x, n, plan.y.cell, &row)
        row = offset_votes(&work.votes, p % BATCH_ROWS * padded)
        weights = <const four_floats*>(plan.y.weights + p * plan.y.slots)
        compute_votes(plan, &row, padded, p % BATCH_ROWS == 0, weights[0], work.column_sums, work.column_stride)
        if plan.nearest_bin:
            assign_nearest_bins(plan, pixels, rows, columns, top + p, x, &row, padded)
        for group in range(0 if plan.nearest_bin else 1, plan.y.slots // 4):
            add_votes(row, padded, weights[group], work.column_sums + group * 4 * (plan.bins + 1), work.column_stride)


cdef void pool_columns(const HogPlan* plan, const HogScratch* work, float* columns, float* cell_sums) noexcept nogil:
    """Pool one cell's columns for every horizontal slot, and clear them for the next strip."""
    cdef Py_ssize_t offset = work.column_stride
    # A slot's last vector spills into the next slot's first values; going backwards writes those afterwards.
    while offset >= 3 * LANES:
        offset -= 3 * LANES
        pool_slots(plan, work, columns, cell_sums, offset, 3)
    if offset == 2 * LANES:
        pool_slots(plan, work, columns, cell_sums, 0, 2)
    elif offset == LANES:
        pool_slots(plan, work, columns, cell_sums, 0, 1)


cdef inline void pool_slots(const HogPlan* plan, const HogScratch* work, float* columns, float* cell_sums,
                            Py_ssize_t offset, int n_vectors) noexcept nogil:
    cdef Py_ssize_t slot = 0
    if plan.merge_x_slots:
        pool_merged_slots(plan, work, columns + offset, work.carry + offset, cell_sums + offset, n_vectors)
        return
    while slot + 4 < plan.x.slots:
        pool_tile(plan, work, columns + offset, cell_sums + offset, slot, 4, n_vectors, False)
        slot += 4
    for slot in range(slot, plan.x.slots):
        pool_tile(plan, work, columns + offset, cell_sums + offset, slot, 1, n_vectors, slot == plan.x.slots - 1)


cdef inline void pool_tile(const HogPlan* plan, const HogScratch* work, float* columns, float* cell_sums,
                           Py_ssize_t slot, int n_slots, int n_vectors, bint clear) noexcept nogil:
    cdef Py_ssize_t length = work.column_length, i, j
    cdef vf sums[4][3]
    for j in range(n_slots):
        for i in range(n_vectors):
            sums[j][i] = splat(0)
    pool_run(plan, work, columns, 0, plan.x.cell, slot, n_slots, -1, n_vectors, clear, sums)
    for j in range(n_slots):
        for i in range(n_vectors):
            store(cell_sums + (slot + j) * length + i * LANES, sums[j][i])


cdef inline void pool_merged_slots(const HogPlan* plan, const HogScratch* work, float* columns, float* carry,
                                   float* cell_sums, int n_vectors) noexcept nogil:
    """Slots 0 and 2 start a block, and 1 and 3 finish one. Slot 1 reaches only a cell's left half, and 2 its right."""
    cdef Py_ssize_t stride = work.column_stride, length = work.column_length, half = plan.x.cell >> 1, i, j
    cdef vf sums[4][3]
    for j in range(2):
        for i in range(n_vectors):
            sums[2 * j][i] = splat(0)
            sums[2 * j + 1][i] = load(carry + j * stride + i * LANES)
    pool_run(plan, work, columns, 0, half, 0, 4, 2, n_vectors, True, sums)
    pool_run(plan, work, columns, half, plan.x.cell, 0, 4, 1, n_vectors, True, sums)
    for j in range(2):
        for i in range(n_vectors):
            store(carry + j * stride + i * LANES, sums[2 * j][i])
            store(cell_sums + j * length + i * LANES, sums[2 * j + 1][i])


cdef inline void pool_run(const HogPlan* plan, const HogScratch* work, float* columns, Py_ssize_t start,
                          Py_ssize_t stop, Py_ssize_t slot, int n_slots, int skipped, int n_vectors, bint clear,
                          vf[3]* sums) noexcept nogil:
    cdef Py_ssize_t stride = work.column_stride, slots = plan.x.slots, i, j
    cdef const float* weights = plan.x.weights + start * slots + slot
    cdef float* column = columns + start * stride
    while True:  # with at least one iteration guaranteed, the sums stay in registers
        for j in range(n_slots):
            if j != skipped:
                for i in range(n_vectors):
                    sums[j][i] = sums[j][i] + load(column + i * LANES) * splat(weights[j])
        if clear:
            for i in range(n_vectors):
                store(column + i * LANES, splat(0))
        column += stride
        weights += slots
        start += 1
        if start == stop:
            break


cdef void write_block_row(const HogPlan* plan, const HogScratch* work, Py_ssize_t block_row, float* out,
                          Py_ssize_t out_stride) noexcept nogil:
    cdef Py_ssize_t length = plan.block_length, n_blocks = work.cells - plan.x.block + 1, first = 0, f, t, i
    cdef const int32_t* starts = plan.term_starts
    cdef const int32_t* term
    cdef const float** term_planes = work.term_planes
    cdef float* values = work.block_values
    cdef const float* cell_rows[MAX_BLOCK_SIZE]
    cdef vf total
    for i in range(plan.y.block):
        cell_rows[i] = get_planes(plan, work, block_row + i)
    for t in range(starts[length]):
        term = plan.terms + 3 * t
        term_planes[t] = cell_rows[term[0]] + term[2] * work.plane_stride + term[1]
    while first < n_blocks:
        for f in range(length):
            t = starts[f]
            total = load(term_planes[t] + first)
            t += 1
            while t < starts[f + 1]:
                total = total + load(term_planes[t] + first)
                t += 1
            store(values + f * LANES, total)
        normalise_blocks(plan, values)
        if length >= LANES and first + LANES <= n_blocks:
            for i in range((length + LANES - 1) // LANES):
                f = min(i * LANES, length - LANES)
                transpose(values + f * LANES, LANES, out + first * out_stride + f, out_stride)
        else:
            for i in range(work.block_stride // LANES):
                transpose(values + i * LANES * LANES, LANES, work.blocks + i * LANES, work.block_stride)
            for i in range(min(<Py_ssize_t>LANES, n_blocks - first)):
                copy_floats(out + (first + i) * out_stride, work.blocks + i * work.block_stride, length)
        first += LANES


cdef inline void normalise_blocks(const HogPlan* plan, float* values) noexcept nogil:
    """Normalise LANES blocks, one in each lane of the (block_length, LANES) values."""
    cdef Py_ssize_t f, length = plan.block_length
    cdef vf scale, total = splat(0)
    if plan.norm == NO_NORM:
        return
    if plan.norm == L1 or plan.norm == L1_SQRT:
        for f in range(length):
            total = total + load(values + f * LANES)
    else:
        total = vsqrt(sum_squares(values, length) + splat(plan.squared_epsilon))
    scale = splat(1) / (total + splat(plan.first_epsilon))
    if plan.norm == L2_HYS:
        for f in range(length):
            store(values + f * LANES, vmin(load(values + f * LANES) * scale, splat(0.2)))
        total = vsqrt(sum_squares(values, length) + splat(plan.squared_epsilon))
        scale = splat(1) / (total + splat(plan.second_epsilon))
    if plan.norm == L1_SQRT:
        for f in range(length):
            store(values + f * LANES, vsqrt(load(values + f * LANES) * scale))
    else:
        for f in range(length):
            store(values + f * LANES, load(values + f * LANES) * scale)
