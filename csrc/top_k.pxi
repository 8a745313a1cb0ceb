# The k nearest references of each query, exactly.
#
# Each row is centred and rounded to 8-bit codes times a unit, and the norm e of its rounding error is measured. For
# rounded rows x' and q', the triangle inequality gives
#
#   |x - q| >= |x' - q'| - e_x - e_q,   |x' - q'|^2 = |x'|^2 + |q'|^2 - 2 unit_x unit_q (codes_x . codes_q)
#
# A pair whose lower bound exceeds the query's k-th smallest distance so far is skipped. Any other pair's distance is
# summed from its differences in float64. So the screening never changes a result, and nothing cancels.
#
# The register tile is laid out as in assign.pxi, one query to a lane, but takes four products per lane instead of two.
# Without VNNI, these are summed in int16 with wraparound, 64 at a time. Each run of 64 codes has a norm of at most 181,
# so by the Cauchy-Schwarz inequality the true sum fits. References are unsigned, with a bias that the initial value of
# each sum cancels.
#
# In    Blocks of references, in ascending order of their indices.
# Out   Each query's max-heap of (squared distance, index). Equal distances go to the lowest index.
# Error Only that of float64. Sums have a fixed order and no fused operations, so all ISAs give the same bits.
from contract cimport CHUNK_LENGTH, CHUNK_WORDS, RowSummary, SearchRows, TopK
from libc.float cimport DBL_MAX, FLT_EPSILON, FLT_MAX
from libc.math cimport INFINITY, fabs, sqrt, sqrtf
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset
from simd cimport (
    DOUBLE_LANES,
    LANES,
    TILE_VECTORS,
    add_quad_products,
    doubles_in_register,
    lane_indices,
    less,
    load,
    load_doubles,
    load_ints,
    load_widened,
    mask_bits,
    prefetch,
    round_to_int,
    shift_up,
    splat,
    splat_double,
    splat_int,
    store,
    store_doubles,
    store_ints,
    store_selected,
    sum_lanes,
    to_float,
    vabs,
    vd,
    vf,
    vi,
    vmax,
    widen_quad_sums,
)

cdef enum:
    TILE_REFERENCES = 6
    GROUP_TILES = 8  # that use a slice of a panel while it is in the L1 cache
    SLICE_CHUNKS = 4
    MAX_CODE = 90  # also the bias: two products of a biased and a signed code must not saturate int16
    RUN_LENGTH = 64  # half a chunk
    MAX_RUN_NORM = 176  # before rounding, which adds at most 4
    PARTIAL_SUM_COUNT = 16
    CACHED_REFERENCE_BYTES = 1 << 18

cdef struct PanelBounds:  # of one panel's queries
    float doubled_units[BLOCK]
    float squared_norms[BLOCK]
    float radii[BLOCK]  # the k-th smallest distance plus the rounding error


cdef inline double get_row_value(const SearchRows* rows, Py_ssize_t row, Py_ssize_t t) noexcept nogil:
    if rows.is_double:
        return (<const double*>rows.values)[row * rows.length + t]
    return (<const float*>rows.values)[row * rows.length + t]


cdef inline vd load_row_values(const void* values, Py_ssize_t offset, bint is_double) noexcept nogil:
    if is_double:
        return load_doubles(<const double*>values + offset)
    return load_widened(<const float*>values + offset)


cdef inline double sum_squared_differences(const SearchRows* left, Py_ssize_t left_row, double left_scale,
                                           const SearchRows* right, Py_ssize_t right_row, double right_scale,
                                           bint is_double, bint is_scaled) noexcept nogil:
    cdef Py_ssize_t length = left.length, t = 0, i
    cdef vd sums[PARTIAL_SUM_COUNT]
    cdef vd a, b
    cdef double partial_sums[PARTIAL_SUM_COUNT]
    cdef double total = 0
    for i in range(PARTIAL_SUM_COUNT // DOUBLE_LANES):
        sums[i] = splat_double(0)
    while t + PARTIAL_SUM_COUNT <= length:
        for i in range(PARTIAL_SUM_COUNT // DOUBLE_LANES):
            a = load_row_values(left.values, left_row * length + t + i * DOUBLE_LANES, is_double)
            b = load_row_values(right.values, right_row * length + t + i * DOUBLE_LANES, is_double)
            sums[i] = sums[i] + square_difference(a, left_scale, b, right_scale, is_scaled)
        t += PARTIAL_SUM_COUNT
    for t in range(t, length):
        a, b = splat_double(get_row_value(left, left_row, t)), splat_double(get_row_value(right, right_row, t))
        store_doubles(partial_sums, square_difference(a, left_scale, b, right_scale, is_scaled))
        total += partial_sums[0]
    for i in range(PARTIAL_SUM_COUNT // DOUBLE_LANES):
        store_doubles(partial_sums + i * DOUBLE_LANES, sums[i])
    for i in range(PARTIAL_SUM_COUNT):
        total += partial_sums[i]
    return total


cdef inline vd square_difference(vd a, double a_scale, vd b, double b_scale, bint is_scaled) noexcept nogil:
    if is_scaled:
        a, b = doubles_in_register(a * splat_double(a_scale)), doubles_in_register(b * splat_double(b_scale))
    return doubles_in_register((a - b) * (a - b))


cdef double compute_scaled_distance(const SearchRows* left, Py_ssize_t left_row, double left_scale,
                                    const SearchRows* right, Py_ssize_t right_row, double right_scale) noexcept nogil:
    """Return the squared distance between two scaled rows. Each combination of flags compiles to a separate loop."""
    if left_scale == 1 and right_scale == 1:
        if left.is_double:
            return sum_squared_differences(left, left_row, 1, right, right_row, 1, True, False)
        return sum_squared_differences(left, left_row, 1, right, right_row, 1, False, False)
    if left.is_double:
        return sum_squared_differences(left, left_row, left_scale, right, right_row, right_scale, True, True)
    return sum_squared_differences(left, left_row, left_scale, right, right_row, right_scale, False, True)


cdef double compute_inverse_norm(const SearchRows* rows, Py_ssize_t row) noexcept nogil:
    """Return the scale that gives the row unit length, or 0 for a zero row."""
    cdef double gain = 1, squares = compute_scaled_distance(rows, row, 1, rows, row, 0)
    if not 1e-200 < squares < 1e200:  # rescale, in case the squares have overflowed or underflowed
        gain = 1e-160 if squares > 1 else 1e140
        squares = compute_scaled_distance(rows, row, gain, rows, row, 0)
    return gain / sqrt(squares) if squares > 1e-300 else 0


cdef void centre_row(const SearchRows* rows, Py_ssize_t row, double scale, float* centred) noexcept nogil:
    cdef Py_ssize_t length = rows.length, t
    cdef const double* origin = rows.origin
    cdef const double* doubles = <const double*>rows.values
    cdef const float* floats = <const float*>rows.values
    if rows.is_double:
        for t in range(length):
            centred[t] = <float>(doubles[row * length + t] * scale - origin[t])
    else:
        for t in range(length):
            centred[t] = <float>(floats[row * length + t] * scale - origin[t])


cdef float compute_code_unit(const float* centred, Py_ssize_t chunk_count) noexcept nogil:
    """Return the smallest unit that keeps the codes within their limits, or infinity if the squares may overflow."""
    cdef vf max_values = splat(0), squares, v
    cdef float lane_max_values[LANES]
    cdef float run_squares, max_squares = 0, total = 0, max_value = 0
    cdef Py_ssize_t run, i
    for run in range(2 * chunk_count):
        squares = splat(0)
        for i in range(RUN_LENGTH // LANES):
            v = load(centred + run * RUN_LENGTH + i * LANES)
            squares = squares + v * v
            max_values = vmax(max_values, vabs(v))
        run_squares = sum_lanes(squares)
        max_squares = max(max_squares, run_squares)
        total += run_squares
    if not total < <float>1e36:
        return INFINITY
    store(lane_max_values, max_values)
    for i in range(LANES):
        max_value = max(max_value, lane_max_values[i])
    return max(max_value / <float>MAX_CODE, sqrtf(max_squares) / <float>MAX_RUN_NORM) + <float>1e-18


cdef void round_row(const float* centred, Py_ssize_t chunk_count, int32_t* codes, RowSummary* summary) noexcept nogil:
    """Write the biased codes. Byte j of word w of a chunk is value j * CHUNK_WORDS + w, so each int16 holds one run."""
    cdef vf gain = splat(1 / summary.unit), scaled, rounded, squares, errors
    cdef vi word, code
    cdef double unit = summary.unit, square_sum = 0, error_sum = 0
    cdef Py_ssize_t chunk, i, j
    for chunk in range(chunk_count):
        squares = errors = splat(0)
        for i in range(CHUNK_WORDS // LANES):
            word = splat_int(0)
            for j in range(4):
                scaled = load(centred + chunk * CHUNK_LENGTH + j * CHUNK_WORDS + i * LANES) * gain
                code = round_to_int(scaled)
                rounded = to_float(code)
                squares = squares + rounded * rounded
                errors = errors + (scaled - rounded) * (scaled - rounded)
                word = word | shift_up(code + splat_int(MAX_CODE), 8 * j)
            store_ints(codes + chunk * CHUNK_WORDS + i * LANES, word)
        square_sum += sum_lanes(squares)
        error_sum += sum_lanes(errors)
    # The margins cover float32 rounding and underflow, here and in `screen_group`.
    summary.squared_norm = <float>(square_sum * unit * unit * (1 - 4e-6))
    summary.error = <float>((1.001 * sqrt(error_sum) + 1e-6 * sqrt(square_sum)) * unit + 1e-15)


cdef Py_ssize_t quantise_rows(const SearchRows* rows, Py_ssize_t start, Py_ssize_t stop, void* scratch) noexcept nogil:
    """Write the codes and summaries of rows start..stop. Returns a row that is not finite, or -1.

    `scratch` holds chunk_count * CHUNK_LENGTH floats.
    """
    cdef float* centred = <float*>scratch
    cdef Py_ssize_t word_count = rows.chunk_count * CHUNK_WORDS, row, t
    cdef RowSummary* summary
    memset(centred, 0, rows.chunk_count * CHUNK_LENGTH * sizeof(float))
    for row in range(start, stop):
        summary = rows.summaries + row
        summary.scale = compute_inverse_norm(rows, row) if rows.is_normalised else 1
        centre_row(rows, row, summary.scale, centred)
        summary.unit = compute_code_unit(centred, rows.chunk_count)
        if summary.unit <= FLT_MAX:
            round_row(centred, rows.chunk_count, rows.codes + row * word_count, summary)
            continue
        for t in range(rows.length):
            if not fabs(get_row_value(rows, row, t)) <= DBL_MAX:
                return row
        summary.unit, summary.squared_norm, summary.error = 0, 0, INFINITY  # never screened out
        memset(rows.codes + row * word_count, MAX_CODE, word_count * sizeof(int32_t))
    return -1


cdef void transpose_codes(const SearchRows* queries, Py_ssize_t first, Py_ssize_t chunk, int sign,
                          int32_t* words) noexcept nogil:
    """Write one chunk of a panel's codes as (CHUNK_WORDS, BLOCK) words, without the bias and times `sign`."""
    cdef const uint8_t* codes
    cdef Py_ssize_t lane, t, j
    for lane in range(BLOCK):
        codes = <const uint8_t*>(queries.codes +
                                 (min(first + lane, queries.count - 1) * queries.chunk_count + chunk) * CHUNK_WORDS)
        for t in range(CHUNK_WORDS):
            for j in range(4):
                (<uint8_t*>(words + t * BLOCK + lane))[j] = <uint8_t>(sign * (codes[4 * t + j] - <int>MAX_CODE))


cdef void pack_query_panels(const SearchRows* queries, int32_t* panels) noexcept nogil:
    """Write (panels, chunk_count, 1 + CHUNK_WORDS, BLOCK) words. Each chunk starts with its sums' initial values."""
    cdef vi sums, bias = splat_int(MAX_CODE * 0x01010101)
    cdef Py_ssize_t panel, chunk, i, t
    for panel in range((queries.count + BLOCK - 1) // BLOCK):
        for chunk in range(queries.chunk_count):
            transpose_codes(queries, panel * BLOCK, chunk, -1, panels + BLOCK)
            for i in range(TILE_VECTORS):
                sums = splat_int(0)
                for t in range(CHUNK_WORDS):
                    sums = add_quad_products(sums, bias, load_ints(panels + (1 + t) * BLOCK + i * LANES))
                store_ints(panels + i * LANES, sums)
            transpose_codes(queries, panel * BLOCK, chunk, 1, panels + BLOCK)
            panels += (1 + CHUNK_WORDS) * BLOCK


cdef void multiply_slice(const int32_t* panel, const int32_t* codes, Py_ssize_t chunk_count, Py_ssize_t first_chunk,
                         Py_ssize_t tile, int32_t* products) noexcept nogil:
    """Accumulate the (TILE_REFERENCES, BLOCK) products of a tile's `codes` with a panel, over one slice of chunks."""
    cdef Py_ssize_t word_count = chunk_count * CHUNK_WORDS, chunk, t, i, j
    cdef vi sums[TILE_REFERENCES][TILE_VECTORS]
    cdef vi total
    panel += first_chunk * (1 + CHUNK_WORDS) * BLOCK
    codes += first_chunk * CHUNK_WORDS
    for chunk in range(first_chunk, min(chunk_count, first_chunk + SLICE_CHUNKS)):
        if chunk + SLICE_CHUNKS < chunk_count:  # each tile of the group prefetches a part of the next slice
            for i in range(CHUNK_WORDS * BLOCK // (GROUP_TILES * CACHE_LINE)):
                prefetch(panel + SLICE_CHUNKS * (1 + CHUNK_WORDS) * BLOCK + (i * GROUP_TILES + tile) * CACHE_LINE)
        for j in range(TILE_REFERENCES):
            for i in range(TILE_VECTORS):
                sums[j][i] = load_ints(panel + i * LANES)
        panel += BLOCK
        for t in range(CHUNK_WORDS):
            for j in range(TILE_REFERENCES):
                for i in range(TILE_VECTORS):
                    sums[j][i] = add_quad_products(sums[j][i], splat_int(codes[j * word_count + t]),
                                                   load_ints(panel + t * BLOCK + i * LANES))
        panel += CHUNK_WORDS * BLOCK
        codes += CHUNK_WORDS
        for j in range(TILE_REFERENCES):
            for i in range(TILE_VECTORS):
                total = widen_quad_sums(sums[j][i])
                if chunk:
                    total = total + load_ints(products + j * BLOCK + i * LANES)
                store_ints(products + j * BLOCK + i * LANES, total)


cdef inline float compute_radius(const TopK* search, Py_ssize_t query) noexcept nogil:
    cdef double radius = sqrt(search.distances[query * search.k]) + search.queries.summaries[query].error
    return <float>(radius * (1 + 4e-6)) if radius < 1e30 else INFINITY


cdef void replace_heap_root(double* distances, int64_t* indices, Py_ssize_t k, double distance,
                            int64_t index) noexcept nogil:
    cdef Py_ssize_t parent = 0, child = 1
    while child < k:
        if child + 1 < k and is_ranked_before(distances[child], indices[child], distances[child + 1],
                                              indices[child + 1]):
            child += 1
        if not is_ranked_before(distance, index, distances[child], indices[child]):
            break
        distances[parent], indices[parent] = distances[child], indices[child]
        parent, child = child, 2 * child + 1
    distances[parent], indices[parent] = distance, index


cdef inline bint is_ranked_before(double distance, int64_t index, double other_distance,
                                  int64_t other_index) noexcept nogil:
    return distance < other_distance or (distance == other_distance and index < other_index)


cdef bint update_heap(const TopK* search, Py_ssize_t query, const SearchRows* references,
                      Py_ssize_t row) noexcept nogil:
    """Insert reference `row` if it is allowed for `query` and among its nearest. Returns whether it was inserted."""
    cdef const SearchRows* queries = search.queries
    cdef double* distances = search.distances + query * search.k
    cdef int64_t* indices = search.indices + query * search.k
    cdef int64_t index = references.indices[row]
    cdef Py_ssize_t length = queries.length, group_count = queries.group_count, i
    cdef double distance, scale = references.summaries[row].scale, query_scale = queries.summaries[query].scale
    if index >= search.index_stops[query] or not is_ranked_before(0, index, distances[0], indices[0]):
        return False
    for i in range(group_count):
        if queries.groups[query * group_count + i] == references.groups[row * group_count + i]:
            return False
    if not (queries.is_double or queries.is_normalised):  # float32 differences reject most pairs faster
        distance = compute_squared_distance(<const float*>queries.values + query * length,
                                            <const float*>references.values + row * length, length)
        if distance <= FLT_MAX and distance * (1 - (length + 4) * <double>FLT_EPSILON) > distances[0] + 1e-30:
            return False
    if scale == 0 or query_scale == 0:
        distance = 2  # a zero row counts as orthogonal to every row
    else:
        distance = compute_scaled_distance(queries, query, query_scale, references, row, scale)
    if not is_ranked_before(distance, index, distances[0], indices[0]):
        return False
    replace_heap_root(distances, indices, search.k, distance, index)
    return True


cdef void screen_group(const TopK* search, Py_ssize_t first_query, PanelBounds* bounds, const SearchRows* references,
                       Py_ssize_t start, Py_ssize_t stop, const int32_t* products) noexcept nogil:
    """Pass the pairs of a panel and references start..stop that their bounds do not exclude to `update_heap`."""
    cdef vf squares, radius, unit, squared_norm, error
    cdef vi is_candidate
    cdef int32_t lanes[LANES]
    cdef Py_ssize_t row, i, j, query
    for row in range(start, stop):
        unit, error = splat(references.summaries[row].unit), splat(references.summaries[row].error)
        squared_norm = splat(references.summaries[row].squared_norm)
        for i in range(TILE_VECTORS):
            squares = load(bounds.squared_norms + i * LANES) + squared_norm
            squares -= load(bounds.doubled_units + i * LANES) * unit * to_float(load_ints(products + i * LANES))
            radius = load(bounds.radii + i * LANES) + error
            is_candidate = ~less(radius * radius, squares)
            if not mask_bits(is_candidate):
                continue
            for j in range(store_selected(lanes, lane_indices() + splat_int(i * LANES), is_candidate)):
                query = first_query + lanes[j]
                if query < search.queries.count and update_heap(search, query, references, row):
                    bounds.radii[lanes[j]] = compute_radius(search, query)
        products += BLOCK


cdef void search_panel(const TopK* search, Py_ssize_t panel, const SearchRows* references, Py_ssize_t start,
                       Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t chunk_count = references.chunk_count, lane, query, group_stop, first_chunk, tile
    cdef const int32_t* words = search.panels + panel * chunk_count * (1 + CHUNK_WORDS) * BLOCK
    cdef int32_t products[GROUP_TILES * TILE_REFERENCES * BLOCK]
    cdef PanelBounds bounds
    cdef int64_t index_stop = 0
    for lane in range(BLOCK):
        query = min(panel * BLOCK + lane, search.queries.count - 1)
        bounds.doubled_units[lane] = 2 * search.queries.summaries[query].unit
        bounds.squared_norms[lane] = search.queries.summaries[query].squared_norm
        bounds.radii[lane] = compute_radius(search, query) if query == panel * BLOCK + lane else 0
        index_stop = max(index_stop, search.index_stops[query])
    while start < stop and references.indices[start] < index_stop:
        group_stop = min(stop, start + GROUP_TILES * TILE_REFERENCES)
        first_chunk = 0
        while first_chunk < chunk_count:
            for tile in range((group_stop - start + TILE_REFERENCES - 1) // TILE_REFERENCES):
                multiply_slice(words, references.codes + (start + tile * TILE_REFERENCES) * chunk_count * CHUNK_WORDS,
                               chunk_count, first_chunk, tile, products + tile * TILE_REFERENCES * BLOCK)
            first_chunk += SLICE_CHUNKS
        screen_group(search, panel * BLOCK, &bounds, references, start, group_stop, products)
        start = group_stop


cdef void search_top_k(const TopK* search, Py_ssize_t first_panel, Py_ssize_t stop_panel,
                       const SearchRows* references) noexcept nogil:
    """Update the heaps of the queries in panels first_panel..stop_panel with `references`."""
    cdef Py_ssize_t group_size = GROUP_TILES * TILE_REFERENCES
    cdef Py_ssize_t group_bytes = group_size * references.chunk_count * CHUNK_LENGTH
    cdef Py_ssize_t block_size = group_size * max(<Py_ssize_t>1, CACHED_REFERENCE_BYTES // group_bytes)
    cdef Py_ssize_t start = 0, panel
    while start < references.count:
        for panel in range(first_panel, stop_panel):
            search_panel(search, panel, references, start, min(start + block_size, references.count))
        start += block_size
