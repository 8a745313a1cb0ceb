# The definitions that the dispatch module and the per-ISA modules share: data structures and the function table.
#
# No kernel allocates, touches a global or needs the GIL. Scratch is the caller's: aligned to 64 bytes and as large as
# the kernel's get_*_scratch_size function returns, with any contents. Threads may work on disjoint ranges of one job.
from libc.stdint cimport int32_t, int64_t, uint8_t


cdef enum PixelType:
    UINT8
    UINT16
    FLOAT32
    FLOAT64

cdef enum Norm:
    NO_NORM
    L1
    L1_SQRT
    L2
    L2_HYS

cdef struct Image:
    const void* pixels  # row-major, no padding
    PixelType type
    Py_ssize_t rows
    Py_ssize_t columns

# Output i of a 1-D filter is input centre[i] + sum_t weights[i, t] * (input first[i] + t - input centre[i]).
cdef struct Filter:
    Py_ssize_t size
    Py_ssize_t taps
    const int32_t* first
    const int32_t* centre
    const float* weights

# (u, v) goes to (a u + b v + c, d u + e v + f).
cdef struct Affine:
    double a, b, c, d, e, f

cdef struct HogAxis:
    Py_ssize_t cell  # pixels in a cell
    Py_ssize_t block  # cells in a block
    Py_ssize_t slots  # weighted sums kept per cell; along y, padded to a multiple of four
    const float* weights  # (cell, slots)

cdef struct HogPlan:
    HogAxis y
    HogAxis x
    bint merge_x_slots  # the four x slots of a block of two cells are summed into two, kept with its second cell
    int bins
    bint signed_angles
    bint nearest_bin  # vote for the nearest bin only, instead of interpolating between two
    bint one_sided_border  # else the gradient across the border is zero
    bint column_major
    bint by_octant  # take the arctangent of the smaller gradient over the larger, not that of half the angle
    float arctangent[8]  # atan(r) / pi on [0, 1] is taken as the sum of arctangent[i] * r ** (2 i + 1)
    const double* bin_edges  # (bins + 1), in degrees; read if nearest_bin
    Norm norm
    float first_epsilon
    float second_epsilon
    float squared_epsilon  # added under the root of the L2 norms
    Py_ssize_t block_length
    const int32_t* term_starts  # (block_length + 1): value f of a block adds terms term_starts[f]..term_starts[f + 1]
    const int32_t* terms  # (n_terms, 3): cell row, cell column, index among that cell's sums

cdef struct SurfScale:
    Py_ssize_t half  # half the side of a Haar box
    int32_t offsets[20]  # of the samples from the keypoint, ascending
    float weights[20]

cdef struct Span:  # keypoints along one axis
    Py_ssize_t first  # pixel
    Py_ssize_t step
    Py_ssize_t count

# Pixels enter box sums as the integers round((value - origin) * gain). One such unit is worth `unit` of white.
cdef struct FixedPoint:
    double origin
    double gain
    double unit

# The words, centred and scaled by a power of two so that the largest norm is close to 1.
cdef struct Words:
    Py_ssize_t count  # padded to a multiple of five with dummy words that are never nearest
    Py_ssize_t length  # padded to an even number
    Py_ssize_t descriptor_length
    const float* mean
    float gain
    const float* values  # (count, length)
    const float* half_norms  # (count)
    const int32_t* order  # (length): dimensions by descending variance among the words
    const int32_t* pairs  # (count + 1, length / 2): values / pair_unit in that order, rounded to int16
    Py_ssize_t head  # the even number of leading dimensions used for pruning, or 0 to disable it
    const float* tails  # (count + 1): each word's norm beyond `head`. The extra entry pads candidate lists
    float pair_unit
    float pair_error  # the largest norm of a word's quantisation error
    float radius  # the largest norm of a word
    bint screen

cdef enum:
    NEIGHBOUR_COUNT = 3

cdef struct WordBounds:  # on one descriptor's distances to the words
    float distance  # upper bound, to its label's word
    float neighbour_distances[NEIGHBOUR_COUNT]  # lower bounds
    float other_distance  # lower bound, to all other words
    int32_t neighbours[NEIGHBOUR_COUNT]  # the next-nearest words; an unused entry repeats the label

cdef enum:
    CHUNK_LENGTH = 128  # the 8-bit codes of a row are padded to a multiple of this
    CHUNK_WORDS = 32  # of four codes
    PADDING_ROW_COUNT = 5  # rows of codes after the last, which a tile may read

cdef struct RowSummary:
    double scale  # 1; for normalised rows the inverse norm, or 0 for a zero row
    float unit  # scale * row - origin is rounded to unit * codes
    float squared_norm  # of the rounded row, a lower bound
    float error  # the norm of the rounding error, an upper bound

cdef struct SearchRows:  # the queries of a top-k search, or a block of its references
    const void* values  # (count, length), float32 or float64 on both sides
    bint is_double
    bint is_normalised  # rows are compared at unit length
    Py_ssize_t count
    Py_ssize_t length
    Py_ssize_t chunk_count
    const double* origin  # (length), the same on both sides
    const int64_t* indices  # (count), ascending
    const int64_t* groups  # (count, group_count): a pair that is equal in any column is excluded
    Py_ssize_t group_count
    int32_t* codes  # (count + PADDING_ROW_COUNT, chunk_count * CHUNK_WORDS)
    RowSummary* summaries  # (count)

cdef struct TopK:
    const SearchRows* queries
    const int32_t* panels
    const int64_t* index_stops  # (queries.count): a query considers only references with a lower index
    Py_ssize_t k
    double* distances  # (queries.count, k): max-heaps of squared distances
    int64_t* indices

cdef enum LbpMethod:
    PLAIN_CODES
    MIN_ROTATION
    UNIFORM
    UNIFORM_WITH_ROTATION

cdef struct LbpPlan:
    int points
    LbpMethod method
    Py_ssize_t margin  # zeros around the image
    const int32_t* tap_starts  # (points + 1)
    const int32_t* taps  # (n_taps, 2): row and column from the centre
    const float* weights  # (n_taps)

# All counts start at zero. Levels run from 1; level 0 is outside the region.
cdef struct TextureCounts:
    Py_ssize_t levels  # with level 0
    Py_ssize_t lengths  # the longest possible run, plus one
    int32_t* pairs  # (4 directions, levels, levels): neighbours of different levels
    int32_t* runs  # (4 directions, lengths, levels)
    int32_t* dependence  # (levels, 9): pixels by their number of equal neighbours; those with 8 are omitted
    int64_t* tone_sums  # (levels, 9): the sum of |level * n - sum of the n neighbours|, by n
    int32_t* zone_levels  # these three hold rows * (columns + 2) + 16 values each, and may be uninitialised
    int32_t* zone_sizes
    int32_t* parents
    int32_t* level_image  # receives each pixel's level, unless it is NULL

cdef enum:  # the first-order features
    PERCENTILE_10, PERCENTILE_90, INTERQUARTILE_RANGE, MEDIAN, MINIMUM, MAXIMUM, RANGE, MEAN, MEAN_DEVIATION
    ROBUST_MEAN_DEVIATION, VARIANCE, SKEWNESS, KURTOSIS, ROOT_MEAN_SQUARED, ENERGY, TOTAL_ENERGY, ENTROPY, UNIFORMITY
    FIRST_ORDER_COUNT

cdef enum:  # the GLCM features
    CONTRAST, DIFFERENCE_AVERAGE, ID, IDM, IDMN, IDN, INVERSE_VARIANCE, DIFFERENCE_VARIANCE, DIFFERENCE_ENTROPY
    JOINT_AVERAGE, SUM_AVERAGE, SUM_SQUARES, CLUSTER_TENDENCY, CLUSTER_SHADE, CLUSTER_PROMINENCE, SUM_ENTROPY
    AUTOCORRELATION, CORRELATION, JOINT_ENERGY, JOINT_ENTROPY, MAXIMUM_PROBABILITY, IMC1, IMC2, MCC, GLCM_COUNT

cdef enum:
    DIFFERENCE_TERM_COUNT = 8  # CONTRAST..INVERSE_VARIANCE, padded to whole vectors
    ENTROPY_BITS = 44  # after the binary point

# The texture maps of one image. `values` and `levels` have a margin of `radius` on every side, and 16 more items
# at the end of each of their rows.
cdef struct WindowJob:
    Py_ssize_t radius  # a window's side is 2 * radius + 1
    Py_ssize_t columns  # of the mask and the maps
    const uint8_t* mask  # the pixels to write
    const double* values  # infinite outside the region
    Py_ssize_t value_stride
    const int32_t* levels  # transposed; from 1, and 0 outside the region
    Py_ssize_t level_stride
    Py_ssize_t max_level
    bint is_constant  # the region has one level
    Py_ssize_t direction_count
    const int32_t* offsets  # (direction_count, 2): rows, and columns from 0; each smaller than a window's side
    const double* difference_terms  # (max_level, DIFFERENCE_TERM_COUNT): of one pair, by its difference
    const int64_t* entropy_terms  # c log2(c) in fixed point. These three are indexed by a count up to twice the area
    const double* reciprocals
    const double* reciprocal_roots
    double* first_order_maps[FIRST_ORDER_COUNT]  # NULL unless selected
    double* glcm_maps[GLCM_COUNT]

cdef struct Tile:
    Py_ssize_t top, bottom, left, right

cdef enum:
    INFLATE_PADDING = 512  # bytes that must follow the input and the output of `inflate`

cdef struct Scanlines:  # a PNG's inflated data: each row is a filter type, then its samples, high byte first
    const uint8_t* data
    Py_ssize_t rows
    Py_ssize_t columns
    int channels  # 1 to 4
    int sample_bytes  # 1 or 2

# Output x adds weights[t] * (input x + offsets[t] + parity * input x - offsets[t]), in the order of t.
cdef struct Stencil:
    Py_ssize_t taps
    const Py_ssize_t* offsets  # the first is 0 if parity is not, and is counted once
    const float* weights
    int parity  # -1, 0 or 1

# out[i] = sum_k weights[k] * in[i - k] - sum_k feedback[k] * out[i - k - 1]. An anticausal one runs from the other end,
# and its inputs start one step earlier.
cdef struct Recursion:
    double weights[4]
    double feedback[4]
    double edge_feedback[4]  # multiplies the edge value instead, for an output before the first

cdef enum:
    PANEL = 64  # outputs of a layer that are accumulated together

# out[r, k] = biases[r, k] + scales[k] * sum_i in[r, i] * (weights[k / PANEL, i, k % PANEL] - 128)
cdef struct Layer:
    Py_ssize_t rows
    Py_ssize_t inputs
    Py_ssize_t outputs  # a multiple of PANEL
    const uint8_t* weights
    const float* scales
    const float* biases

cdef struct Kernels:
    bint (*find_value_range)(const Image*, double*, double*) noexcept nogil
    void (*shift_and_scale)(float*, Py_ssize_t, float, float) noexcept nogil
    size_t (*get_resize_scratch_size)(const Image*) noexcept nogil
    void (*resize)(const Image*, const Filter*, const Filter*, float, Py_ssize_t, Py_ssize_t, float*,
                   void*) noexcept nogil
    double (*stretch)(const Image*, float*) noexcept nogil
    void (*warp)(const Image*, const Affine*, float, Py_ssize_t, Py_ssize_t, float*, void*) noexcept nogil
    size_t (*get_hog_scratch_size)(const HogPlan*, Py_ssize_t) noexcept nogil
    void (*hog)(const HogPlan*, const Image*, Py_ssize_t, Py_ssize_t, float*, void*) noexcept nogil
    void (*project32)(const float*, Py_ssize_t, Py_ssize_t, const float*, Py_ssize_t, float*) noexcept nogil
    void (*project64)(const double*, Py_ssize_t, Py_ssize_t, const double*, Py_ssize_t, double*) noexcept nogil
    bint (*integrate)(const Image*, bint, void*) noexcept nogil
    size_t (*get_surf_scratch_size)(const SurfScale*, const Span*) noexcept nogil
    void (*surf)(const SurfScale*, const Image*, const FixedPoint*, const Span*, const Span*, float*, Py_ssize_t,
                 void*) noexcept nogil
    size_t (*get_assign_scratch_size)(const Words*) noexcept nogil
    Py_ssize_t (*assign)(const Words*, const float*, const int32_t*, Py_ssize_t, int32_t*, WordBounds*,
                         void*) noexcept nogil
    Py_ssize_t (*tighten_bounds)(const Words*, const float*, const int32_t*, Py_ssize_t, int32_t*, WordBounds*,
                                 int32_t*) noexcept nogil
    float (*compute_squared_distance)(const float*, const float*, Py_ssize_t) noexcept nogil
    void (*add_fixed_point)(int64_t*, const float*, Py_ssize_t, const double*) noexcept nogil
    Py_ssize_t query_panel_size
    Py_ssize_t (*quantise_rows)(const SearchRows*, Py_ssize_t, Py_ssize_t, void*) noexcept nogil
    void (*pack_query_panels)(const SearchRows*, int32_t*) noexcept nogil
    void (*search_top_k)(const TopK*, Py_ssize_t, Py_ssize_t, const SearchRows*) noexcept nogil
    void (*lbp)(const LbpPlan*, const Image*, Py_ssize_t, Py_ssize_t, void*, int) noexcept nogil
    size_t (*get_texture_scratch_size)(Py_ssize_t) noexcept nogil
    Py_ssize_t (*count_texture)(const Image*, const uint8_t*, const double*, const TextureCounts*,
                                void*) noexcept nogil
    void (*compute_central_moments)(const Image*, double*) noexcept nogil
    void (*sum_shifted)(const Image*, const Py_ssize_t*, const void*, Py_ssize_t, void*) noexcept nogil
    size_t (*get_recursion_scratch_size)(Py_ssize_t) noexcept nogil
    void (*apply_recursions)(const Recursion*, const Image*, int, float*, void*) noexcept nogil
    size_t (*get_statistic_maps_scratch_size)(const WindowJob*, const Tile*) noexcept nogil
    void (*write_statistic_maps)(const WindowJob*, const Tile*, void*) noexcept nogil
    size_t (*get_glcm_maps_scratch_size)(const WindowJob*, const Tile*) noexcept nogil
    void (*write_glcm_maps)(const WindowJob*, const Tile*, void*) noexcept nogil
    void (*to_grey)(const void*, Py_ssize_t, int, int, bint, void*) noexcept nogil
    void (*divide_pixels)(const Image*, float, float*) noexcept nogil
    size_t (*get_inflate_scratch_size)() noexcept nogil
    Py_ssize_t (*inflate)(const uint8_t*, Py_ssize_t, uint8_t*, Py_ssize_t, void*) noexcept nogil
    size_t (*get_unfilter_scratch_size)(const Scanlines*) noexcept nogil
    bint (*unfilter)(const Scanlines*, bint, uint8_t*, void*) noexcept nogil
    void (*apply_stencil)(const Stencil*, const float*, Py_ssize_t, float*) noexcept nogil
    void (*sample_lines)(const Image*, const float*, Py_ssize_t, Py_ssize_t, float*) noexcept nogil
    void (*apply_root_normalisation)(float*, Py_ssize_t) noexcept nogil
    void (*apply_layer)(const Layer*, const float*, Py_ssize_t, Py_ssize_t, bint, float*) noexcept nogil
    void (*multiply_matrices)(const float*, const float*, Py_ssize_t, Py_ssize_t, Py_ssize_t, float*) noexcept nogil
    void (*apply_tanh)(float*, Py_ssize_t, float) noexcept nogil
