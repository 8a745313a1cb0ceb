# Nearest word of each descriptor.
#
#   label[i] = argmin_j |x_i - c_j|^2 = argmax_j (x_i . c_j - |c_j|^2 / 2)
#
# A block of descriptors is transposed, one to a lane, so the best and second-best scores stay in registers and the
# table of distances is never stored. Products are first taken in int16, at twice the speed of float32. Rounding moves a
# score by at most |dx| |c| + |x| |dc|; a descriptor whose two best scores are closer than twice that is rescored in
# float32. So the screening never changes a result.
#
# Where a few values hold most of the words' variance, as SURF's inner regions do, the products of those come first.
# The tail changes a score by at most |x's tail| |c's tail|. A word is fully scored only if its upper bound reaches the
# best lower bound, for some descriptor of a vector.
#
# In    x (any, descriptor_length); rows (n) lists the ones to assign, or is NULL for the first n.
# Out   labels[row]; equal scores go to the lowest j. If given, word_bounds[row] bounds the distances to the nearest
#       word, to the next few, and to all others. Returns a row that is not finite, or -1.
# Error The chosen word's squared distance exceeds the minimum by at most
#       2 (d + 4) FLT_EPSILON (|x - mean| + max_j |c_j - mean|)^2.
from contract cimport NEIGHBOUR_COUNT, WordBounds, Words
from libc.float cimport FLT_EPSILON
from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport int32_t
from libc.string cimport memset
from simd cimport (
    FAST_PAIR_PRODUCTS,
    LANES,
    TILE_VECTORS,
    add_pair_products,
    bits_of,
    choose,
    choose_ints,
    equal_ints,
    from_bits,
    in_register,
    less,
    load,
    load_ints,
    mask_bits,
    pack_pairs,
    prefetch,
    round_to_int,
    rounded_product,
    splat,
    splat_int,
    store,
    store_ints,
    to_float,
    transpose,
    vf,
    vi,
    vmax,
    vmin,
    vsqrt,
)

cdef extern from *:
    enum:
        BLOCK "(TILE_VECTORS * LANES)"  # descriptors
        BOUND_COST "(LANES == 16 ? 26 : 10)"  # of keeping a bound and testing it, in products

cdef enum:
    TILE_WORDS = 5
    CANDIDATE_TILE_WORDS = 8  # in a tile of one vector
    PRUNING_BACKOFF_BLOCKS = 48  # that are scored in full once bounds have cost more than they saved
    QUANTISED_NORM = 32000  # of a descriptor in int16; products then stay within int32
    RANK_COUNT = NEIGHBOUR_COUNT + 2  # the label, its neighbours, and the nearest of the other words

cdef float UNUSED_RANK = 1e36  # above any real squared distance, and below that of a dummy word

cdef struct AssignScratch:
    Py_ssize_t stride
    Py_ssize_t rows_per_tile  # to prefetch
    int32_t index_mask  # the low bits of a rank; 0 unless word bounds are requested
    float* rows  # (LANES, stride)
    float* values  # (stride, BLOCK)
    int32_t* pairs  # (length / 2, BLOCK)
    float* squares  # (BLOCK), and so on
    float* units
    float* tails
    float* best
    float* second
    float* pruned_score  # no pruned word's score exceeds it
    float* ranks  # (RANK_COUNT, BLOCK): the smallest squared distances, ascending, each with its word's index
    int32_t* labels
    int32_t* row_indices
    int32_t* ambiguous  # (2 * BLOCK)
    int32_t* candidates  # (count + CANDIDATE_TILE_WORDS)
    float* bounds  # (count + 1, BLOCK)


cdef size_t init_assign_scratch(AssignScratch* work, const Words* words, void* scratch) noexcept nogil:
    cdef Arena arena = Arena(<char*>scratch, 0)
    work.stride = round_up(words.length, CACHE_LINE)
    work.rows_per_tile = (BLOCK * TILE_WORDS + words.count - 1) // words.count
    work.rows = allocate_floats(&arena, LANES * work.stride)
    work.values = allocate_floats(&arena, work.stride * BLOCK)
    work.pairs = <int32_t*>allocate_floats(&arena, words.length // 2 * BLOCK)
    work.squares = allocate_floats(&arena, BLOCK)
    work.units = allocate_floats(&arena, BLOCK)
    work.tails = allocate_floats(&arena, BLOCK)
    work.best = allocate_floats(&arena, BLOCK)
    work.second = allocate_floats(&arena, BLOCK)
    work.pruned_score = allocate_floats(&arena, BLOCK)
    work.ranks = allocate_floats(&arena, RANK_COUNT * BLOCK)
    work.labels = <int32_t*>allocate_floats(&arena, BLOCK)
    work.row_indices = <int32_t*>allocate_floats(&arena, 2 * BLOCK)
    work.ambiguous = <int32_t*>allocate_floats(&arena, 2 * BLOCK)
    work.candidates = <int32_t*>allocate_floats(&arena, words.count + CANDIDATE_TILE_WORDS if words.head else 0)
    work.bounds = allocate_floats(&arena, (words.count + 1) * BLOCK if words.head else 0)
    return arena.used


cdef size_t get_assign_scratch_size(const Words* words) noexcept nogil:
    cdef AssignScratch work
    return init_assign_scratch(&work, words, NULL)


cdef Py_ssize_t assign(const Words* words, const float* x, const int32_t* rows, Py_ssize_t n, int32_t* labels,
                       WordBounds* word_bounds, void* scratch) noexcept nogil:
    cdef AssignScratch work
    cdef Py_ssize_t start = 0, count, i, n_ambiguous = 0, batch_size, saved = 0, resume = 0
    cdef bint screen = FAST_PAIR_PRODUCTS and words.screen
    init_assign_scratch(&work, words, scratch)
    memset(scratch, 0, <char*>work.candidates - <char*>scratch)
    work.index_mask = 0
    while word_bounds != NULL and work.index_mask < words.count:
        work.index_mask = 2 * work.index_mask + 1
    while start < n:
        count = min(<Py_ssize_t>BLOCK, n - start)
        for i in range(2 * BLOCK):  # this block, and the next for prefetching
            work.row_indices[i] = min(start + i, n - 1) if rows == NULL else rows[min(start + i, n - 1)]
        load_block(words, x, work.row_indices, BLOCK, &work)
        for i in range(TILE_VECTORS):
            if mask_bits(~less(load(work.squares + i * LANES), splat(1e30))):
                batch_size = i * LANES
                while work.squares[batch_size] < <float>1e30:
                    batch_size += 1
                return work.row_indices[batch_size]
        if screen:
            quantise_block(words, &work)
        if not screen:
            score_floats(words, &work, x)
        elif words.head and start >= resume:
            saved = saved // 8 * 7 + score_pruned(words, &work, x)
            if saved < 0:
                saved, resume = 0, start + PRUNING_BACKOFF_BLOCKS * BLOCK
        else:
            score_pairs(words, &work, x)
        n_ambiguous += write_block_results(words, &work, work.row_indices, count, screen, labels, word_bounds,
                                           work.ambiguous + n_ambiguous)
        start += count
        while n_ambiguous >= BLOCK or (n_ambiguous and start == n):
            batch_size = min(<Py_ssize_t>BLOCK, n_ambiguous)
            n_ambiguous -= batch_size
            load_block(words, x, work.ambiguous + n_ambiguous, batch_size, &work)
            score_floats(words, &work, x)
            write_block_results(words, &work, work.ambiguous + n_ambiguous, batch_size, False, labels, word_bounds,
                                NULL)
    return -1


cdef void load_block(const Words* words, const float* x, const int32_t* rows, Py_ssize_t count,
                     const AssignScratch* work) noexcept nogil:
    cdef Py_ssize_t d = words.descriptor_length, stride = work.stride, vector, lane, t, i
    cdef const float* mean = words.mean
    cdef const float* row
    cdef float* centred
    cdef vf gain = splat(words.gain), v
    cdef vf squares[2 * TILE_VECTORS]
    for vector in range(TILE_VECTORS):
        for lane in range(LANES):
            row = x + rows[min(vector * LANES + lane, count - 1)] * d
            centred = work.rows + lane * stride
            t = 0
            while t + 2 * CACHE_LINE <= d:
                for i in range(2 * CACHE_LINE // LANES):
                    store(centred + t + i * LANES, (load(row + t + i * LANES) - load(mean + t + i * LANES)) * gain)
                t += 2 * CACHE_LINE
            while t + LANES <= d:
                store(centred + t, (load(row + t) - load(mean + t)) * gain)
                t += LANES
            for t in range(t, d):
                centred[t] = (row[t] - mean[t]) * words.gain
        for t in range((words.length + LANES - 1) // LANES):
            transpose(work.rows + t * LANES, stride, work.values + t * LANES * BLOCK + vector * LANES, BLOCK)
    for i in range(2 * TILE_VECTORS):
        squares[i] = splat(0)
    for t in range(words.length // 2):
        for i in range(2 * TILE_VECTORS):
            v = load(work.values + 2 * t * BLOCK + i * LANES)
            squares[i] = squares[i] + v * v
    for i in range(TILE_VECTORS):
        store(work.squares + i * LANES, squares[i] + squares[TILE_VECTORS + i])
        store(work.best + i * LANES, splat(-INFINITY))
        store(work.second + i * LANES, splat(-INFINITY))
        store(work.pruned_score + i * LANES, splat(-INFINITY))
    for i in range(RANK_COUNT * TILE_VECTORS):
        store(work.ranks + i * LANES, splat(UNUSED_RANK))


cdef void quantise_block(const Words* words, const AssignScratch* work) noexcept nogil:
    cdef const float* values = work.values
    cdef const int32_t* order = words.order
    cdef int32_t* pairs = work.pairs
    cdef vf gains[TILE_VECTORS]
    cdef vf tails[TILE_VECTORS]
    cdef vf low, high
    cdef Py_ssize_t t, i, head = words.head
    for i in range(TILE_VECTORS):
        gains[i] = splat(QUANTISED_NORM) / vsqrt(load(work.squares + i * LANES) + splat(1e-12))
        store(work.units + i * LANES, splat(1) / gains[i])
        tails[i] = splat(0)
    for t in range(words.length // 2):
        for i in range(TILE_VECTORS):
            low = load(values + order[2 * t] * BLOCK + i * LANES)
            high = load(values + order[2 * t + 1] * BLOCK + i * LANES)
            if 2 * t >= head:
                tails[i] = tails[i] + in_register(low * low + high * high)
            store_ints(pairs + t * BLOCK + i * LANES,
                       pack_pairs(round_to_int(low * gains[i]), round_to_int(high * gains[i])))
    for i in range(TILE_VECTORS):
        store(work.tails + i * LANES, vsqrt(tails[i]))


cdef inline void prefetch_next_block(const Words* words, const AssignScratch* work, const float* x,
                                     Py_ssize_t tile) noexcept nogil:
    """Prefetch a few rows of the next block, overlapped with the arithmetic of one tile."""
    cdef Py_ssize_t d = words.descriptor_length, row, t
    for row in range(tile * work.rows_per_tile, min(<Py_ssize_t>BLOCK, (tile + 1) * work.rows_per_tile)):
        for t in range((d + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(x + work.row_indices[BLOCK + row] * d + t * CACHE_LINE)


cdef inline void update_best_scores(const AssignScratch* work, Py_ssize_t vector, const vf* scores, const int32_t* tile,
                                    int n_words) noexcept nogil:
    cdef vf best = load(work.best + vector * LANES), second = load(work.second + vector * LANES), score
    cdef vi label = load_ints(work.labels + vector * LANES)
    cdef Py_ssize_t j
    for j in range(n_words):
        score = scores[j]
        label = choose_ints(less(best, score), splat_int(tile[j]), label)
        second = vmax(second, vmin(best, score))
        best = vmax(best, score)
    store(work.best + vector * LANES, best)
    store(work.second + vector * LANES, second)
    store_ints(work.labels + vector * LANES, label)
    if work.index_mask:
        update_ranks(work, vector, scores, tile, n_words)


cdef inline void update_ranks(const AssignScratch* work, Py_ssize_t vector, const vf* scores, const int32_t* tile,
                              int n_words) noexcept nogil:
    """Insert words into the sorted ranks. The index replaces the low bits, so clearing it gives a lower bound."""
    cdef vf ranks[RANK_COUNT]
    cdef vf rank, smaller, squares = load(work.squares + vector * LANES)
    cdef vi value_mask = splat_int(~work.index_mask)
    cdef Py_ssize_t i, j
    for i in range(RANK_COUNT):
        ranks[i] = load(work.ranks + i * BLOCK + vector * LANES)
    for j in range(n_words):
        rank = vmax(squares - splat(2) * scores[j], splat(1e-30))  # a subnormal could be flushed, with its index
        rank = from_bits((bits_of(rank) & value_mask) | splat_int(tile[j]))
        for i in range(RANK_COUNT):
            smaller = vmin(ranks[i], rank)
            rank = vmax(ranks[i], rank)
            ranks[i] = smaller
    for i in range(RANK_COUNT):
        store(work.ranks + i * BLOCK + vector * LANES, ranks[i])


cdef inline void fill_tile_indices(Py_ssize_t tile_index, int32_t* tile) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(TILE_WORDS):
        tile[j] = tile_index * TILE_WORDS + j


cdef void score_floats(const Words* words, const AssignScratch* work, const float* x) noexcept nogil:
    cdef Py_ssize_t length = words.length, tile_index, t, i, j
    cdef const float* values = work.values
    cdef const float* rows
    cdef int32_t tile[TILE_WORDS]
    cdef vf sums[TILE_VECTORS][TILE_WORDS]
    for tile_index in range(words.count // TILE_WORDS):
        prefetch_next_block(words, work, x, tile_index)
        fill_tile_indices(tile_index, tile)
        rows = words.values + tile_index * TILE_WORDS * length
        for i in range(TILE_VECTORS):
            for j in range(TILE_WORDS):
                sums[i][j] = splat(0)
        for t in range(length):
            for j in range(TILE_WORDS):
                for i in range(TILE_VECTORS):
                    sums[i][j] += load(values + t * BLOCK + i * LANES) * splat(rows[j * length + t])
        for i in range(TILE_VECTORS):
            for j in range(TILE_WORDS):
                sums[i][j] -= splat(words.half_norms[tile[j]])
            update_best_scores(work, i, sums[i], tile, TILE_WORDS)


cdef inline void multiply_pairs(const Words* words, const AssignScratch* work, Py_ssize_t vector, int n_vectors,
                                const int32_t* tile, int n_words, Py_ssize_t start, Py_ssize_t stop,
                                vf* products) noexcept nogil:
    """Write the (n_vectors, n_words) products of values start..stop, from int16."""
    cdef const int32_t* pairs = work.pairs + vector * LANES
    cdef const int32_t* rows[CANDIDATE_TILE_WORDS]
    cdef vi sums[TILE_VECTORS][CANDIDATE_TILE_WORDS]
    cdef Py_ssize_t t = start >> 1, i, j
    cdef vf unit
    for j in range(n_words):
        rows[j] = words.pairs + tile[j] * (words.length >> 1)
        for i in range(n_vectors):
            sums[i][j] = add_pair_products(splat_int(0), load_ints(pairs + t * BLOCK + i * LANES),
                                           splat_int(rows[j][t]))
    t += 1
    while t < stop >> 1:
        for j in range(n_words):
            for i in range(n_vectors):
                sums[i][j] = add_pair_products(sums[i][j], load_ints(pairs + t * BLOCK + i * LANES),
                                               splat_int(rows[j][t]))
        t += 1
    for i in range(n_vectors):
        unit = load(work.units + (vector + i) * LANES) * splat(words.pair_unit)
        for j in range(n_words):
            products[i * n_words + j] = to_float(sums[i][j]) * unit


cdef void score_pairs(const Words* words, const AssignScratch* work, const float* x) noexcept nogil:
    cdef int32_t tile[TILE_WORDS]
    cdef vf products[TILE_VECTORS * TILE_WORDS]
    cdef Py_ssize_t tile_index, i, j
    for tile_index in range(words.count // TILE_WORDS):
        prefetch_next_block(words, work, x, tile_index)
        fill_tile_indices(tile_index, tile)
        multiply_pairs(words, work, 0, TILE_VECTORS, tile, TILE_WORDS, 0, words.length, products)
        for i in range(TILE_VECTORS):
            for j in range(TILE_WORDS):
                products[i * TILE_WORDS + j] -= splat(words.half_norms[tile[j]])
            update_best_scores(work, i, products + i * TILE_WORDS, tile, TILE_WORDS)


cdef Py_ssize_t score_pruned(const Words* words, const AssignScratch* work, const float* x) noexcept nogil:
    """Score the words that could be the best. Returns the number of products saved."""
    cdef vf products[CANDIDATE_TILE_WORDS]
    cdef vf threshold
    cdef int32_t* candidates = work.candidates
    cdef const int32_t* tile
    cdef float* bounds = work.bounds
    # Scoring more words tightens the word bounds, so that k-means searches a descriptor less often.
    cdef const float* lower_bounds = work.second if work.index_mask else work.best
    cdef Py_ssize_t tile_index, i, j, n, count = words.count
    cdef Py_ssize_t saved = TILE_VECTORS * count * (words.length - words.head - BOUND_COST)
    compute_score_bounds(words, work, x)
    for i in range(TILE_VECTORS):
        threshold = load(lower_bounds + i * LANES) - splat(2) * compute_score_error(words, work, i, True)
        store(work.pruned_score + i * LANES, threshold)
        store(work.best + i * LANES, splat(-INFINITY))
        store(work.second + i * LANES, splat(-INFINITY))
        store(bounds + count * BLOCK + i * LANES, splat(-UNUSED_RANK))
        n = 0
        for tile_index in range(count // TILE_WORDS):
            for j in range(TILE_WORDS):
                candidates[n] = tile_index * TILE_WORDS + j
                n += mask_bits(less(threshold, load(bounds + (tile_index * TILE_WORDS + j) * BLOCK + i * LANES))) != 0
        for j in range(CANDIDATE_TILE_WORDS):
            candidates[n + j] = count
        for tile_index in range((n + CANDIDATE_TILE_WORDS - 1) // CANDIDATE_TILE_WORDS):
            tile = candidates + tile_index * CANDIDATE_TILE_WORDS
            multiply_pairs(words, work, i, 1, tile, CANDIDATE_TILE_WORDS, words.head, words.length, products)
            for j in range(CANDIDATE_TILE_WORDS):  # replace the tail's bound with its exact product
                products[j] += (load(bounds + tile[j] * BLOCK + i * LANES) -
                                load(work.tails + i * LANES) * splat(words.tails[tile[j]]))
            update_best_scores(work, i, products, tile, CANDIDATE_TILE_WORDS)
        saved -= n * (words.length - words.head // 2)
    return saved


cdef void compute_score_bounds(const Words* words, const AssignScratch* work, const float* x) noexcept nogil:
    """Write every upper bound, and keep lower bounds from the two best tiles as the best scores."""
    cdef int32_t tile[TILE_WORDS]
    cdef vf products[TILE_VECTORS * TILE_WORDS]
    cdef vf best, tail, score, tail_bound, lower = splat(0)
    cdef const float* half_norms = words.half_norms
    cdef const float* tails = words.tails
    cdef float* bounds = work.bounds
    cdef Py_ssize_t tile_index, i, j
    for tile_index in range(words.count // TILE_WORDS):
        prefetch_next_block(words, work, x, tile_index)
        fill_tile_indices(tile_index, tile)
        multiply_pairs(words, work, 0, TILE_VECTORS, tile, TILE_WORDS, 0, words.head, products)
        for i in range(TILE_VECTORS):
            tail = load(work.tails + i * LANES)
            for j in range(TILE_WORDS):
                score = products[i * TILE_WORDS + j] - splat(half_norms[j])
                tail_bound = rounded_product(tail, splat(tails[j]))  # many CPUs add and multiply in separate units
                store(bounds + j * BLOCK + i * LANES, score + tail_bound)
                lower = vmax(lower, score - tail_bound) if j else score - tail_bound
            best = load(work.best + i * LANES)
            store(work.best + i * LANES, vmax(best, lower))
            store(work.second + i * LANES, vmax(load(work.second + i * LANES), vmin(best, lower)))
        half_norms += TILE_WORDS
        tails += TILE_WORDS
        bounds += TILE_WORDS * BLOCK


cdef inline vf compute_score_error(const Words* words, const AssignScratch* work, Py_ssize_t vector,
                                   bint is_quantised) noexcept nogil:
    cdef vf length = vsqrt(load(work.squares + vector * LANES)), radius = splat(words.radius)
    cdef vf max_distance = length + radius
    cdef vf error = splat((words.length + 4) * FLT_EPSILON) * max_distance * max_distance
    if not is_quantised:
        return error
    cdef vf rounding = load(work.units + vector * LANES) * splat(<float>0.51 * sqrtf(words.length))
    return error + rounding * radius + (length + rounding) * splat(words.pair_error)


cdef Py_ssize_t write_block_results(const Words* words, const AssignScratch* work, const int32_t* rows,
                                    Py_ssize_t count, bint is_quantised, int32_t* labels, WordBounds* word_bounds,
                                    int32_t* ambiguous) noexcept nogil:
    """Write the block's results. After screening, list the ambiguous rows and return their count."""
    cdef Py_ssize_t i, lane, n_ambiguous = 0
    cdef vf error, best, second
    cdef unsigned int tie_mask
    for i in range(TILE_VECTORS):
        best = load(work.best + i * LANES)
        second = load(work.second + i * LANES)
        error = compute_score_error(words, work, i, is_quantised)
        if is_quantised:
            tie_mask = mask_bits(less(best - second, error + error))
            if tie_mask:
                for lane in range(min(<Py_ssize_t>LANES, count - i * LANES)):
                    if tie_mask >> lane & 1:
                        ambiguous[n_ambiguous] = rows[i * LANES + lane]
                        n_ambiguous += 1
        if word_bounds != NULL:
            write_word_bounds(words, work, i, error, rows, count, word_bounds)
    for i in range(count):
        labels[rows[i]] = work.labels[i]
    return n_ambiguous


cdef inline vf convert_to_distance(const Words* words, vf squares) noexcept nogil:
    return vsqrt(vmax(squares, splat(0))) * splat(1 / words.gain)


cdef void write_word_bounds(const Words* words, const AssignScratch* work, Py_ssize_t vector, vf error,
                            const int32_t* rows, Py_ssize_t count, WordBounds* word_bounds) noexcept nogil:
    cdef Py_ssize_t first = vector * LANES, lane, j
    cdef float distances[RANK_COUNT][LANES]
    cdef int32_t neighbours[NEIGHBOUR_COUNT][LANES]
    cdef vf rank, lower, squares = load(work.squares + first)
    cdef vi label = load_ints(work.labels + first), index_mask = splat_int(work.index_mask)
    cdef vi is_past_label = splat_int(0)
    cdef WordBounds* out
    store(distances[0], convert_to_distance(words, squares - splat(2) * (load(work.best + first) - error)))
    for j in range(NEIGHBOUR_COUNT + 1):  # the ranks other than the label's, which in a near tie is not the first
        rank = load(work.ranks + j * BLOCK + first)
        is_past_label = is_past_label | equal_ints(bits_of(rank) & index_mask, label)
        rank = choose(is_past_label, load(work.ranks + (j + 1) * BLOCK + first), rank)
        lower = from_bits(bits_of(rank) & ~index_mask)
        if j < NEIGHBOUR_COUNT:
            store_ints(neighbours[j], choose_ints(less(rank, splat(UNUSED_RANK)), bits_of(rank) & index_mask, label))
        else:
            lower = vmin(lower, squares - splat(2) * load(work.pruned_score + first))
        store(distances[1 + j], convert_to_distance(words, lower - splat(2) * error))
    for lane in range(min(<Py_ssize_t>LANES, count - first)):
        out = word_bounds + rows[first + lane]
        out.distance, out.other_distance = distances[0][lane], distances[RANK_COUNT - 1][lane]
        for j in range(NEIGHBOUR_COUNT):
            out.neighbours[j], out.neighbour_distances[j] = neighbours[j][lane], distances[1 + j][lane]
