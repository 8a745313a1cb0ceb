# Linear filters whose products are rounded before they are added, so every ISA gives the same bits.
#
# Their outputs are binned, and zero is usually a bin edge. In a uniform region the exact response is zero, so rounding
# decides the grey level. Terms are therefore added in the order of PyWavelets and ITK.
from contract cimport FLOAT32, Image, Recursion
from simd cimport (
    DOUBLE_LANES,
    LANES,
    doubles_in_register,
    load,
    load_doubles,
    rounded_product,
    splat,
    splat_double,
    store,
    store_doubles,
    vd,
    vf,
)

cdef enum:
    TAP_VECTORS = 4  # independent sums in flight
    STRIP_LINES = 16  # lines that are filtered together
    RECURSION_ORDER = 4


cdef inline vd multiply_rounded(const double* values, vd weight) noexcept nogil:
    return doubles_in_register(load_doubles(values) * weight)


# out[x] = sum_t weights[t] * source[x + offsets[t]], in the type of the source and the order of t.
#
# In    one float32 or float64 row of at least 16 values, readable at every offset; weights of the same type.
cdef void sum_shifted(const Image* source, const Py_ssize_t* offsets, const void* weights, Py_ssize_t taps,
                      void* out) noexcept nogil:
    if source.type == FLOAT32:
        sum_shifted_row(<const float*>source.pixels, source.columns, LANES, offsets, <const float*>weights, taps,
                        <float*>out)
    else:
        sum_shifted_row(<const double*>source.pixels, source.columns, DOUBLE_LANES, offsets, <const double*>weights,
                        taps, <double*>out)


cdef inline void sum_shifted_row(const real* source, Py_ssize_t n, Py_ssize_t lanes, const Py_ssize_t* offsets,
                                 const real* weights, Py_ssize_t taps, real* out) noexcept nogil:
    cdef Py_ssize_t x = 0
    while x + TAP_VECTORS * lanes <= n:
        sum_shifted_vectors(source + x, TAP_VECTORS, offsets, weights, taps, out + x)
        x += TAP_VECTORS * lanes
    while x < n:
        x = min(x, n - lanes)
        sum_shifted_vectors(source + x, 1, offsets, weights, taps, out + x)
        x += lanes


cdef inline void sum_shifted_vectors(const real* source, int vectors, const Py_ssize_t* offsets, const real* weights,
                                     Py_ssize_t taps, real* out) noexcept nogil:
    cdef vf float_sums[TAP_VECTORS]
    cdef vd double_sums[TAP_VECTORS]
    cdef Py_ssize_t tap, j
    for j in range(vectors):
        float_sums[j], double_sums[j] = splat(0), splat_double(0)
    for tap in range(taps):
        for j in range(vectors):
            if real is float:
                float_sums[j] += rounded_product(load(source + offsets[tap] + j * LANES), splat(weights[tap]))
            else:
                double_sums[j] += multiply_rounded(source + offsets[tap] + j * DOUBLE_LANES, splat_double(weights[tap]))
    for j in range(vectors):
        if real is float:
            store(out + j * LANES, float_sums[j])
        else:
            store_doubles(out + j * DOUBLE_LANES, double_sums[j])


# The sum of a causal and an anticausal recursion along one axis, in float64. See Recursion in contract.pxd.
#
# In    float32 or float64 pixels, which are extended by their edge values; axis 0 or 1; two recursions.
# Out   float32, in the shape of the image.
cdef size_t get_recursion_scratch_size(Py_ssize_t length) noexcept nogil:
    return 3 * (length + 2 * RECURSION_ORDER) * STRIP_LINES * sizeof(double)


cdef void apply_recursions(const Recursion* recursions, const Image* image, int axis, float* out,
                           void* scratch) noexcept nogil:
    cdef Py_ssize_t length = image.columns if axis else image.rows, line_count = image.rows if axis else image.columns
    cdef Py_ssize_t step = 1 if axis else image.columns, line_step = image.columns if axis else 1
    cdef Py_ssize_t size = (length + 2 * RECURSION_ORDER) * STRIP_LINES, last = (length - 1) * STRIP_LINES
    cdef double* strip = <double*>scratch + RECURSION_ORDER * STRIP_LINES
    cdef double* causal = strip + size
    cdef double* anticausal = causal + size
    cdef Py_ssize_t first = 0, width, i, j
    while first < line_count:
        width = min(line_count - first, STRIP_LINES)
        if image.type == FLOAT32:
            load_strip(<const float*>image.pixels + first * line_step, length, width, step, line_step, strip)
        else:
            load_strip(<const double*>image.pixels + first * line_step, length, width, step, line_step, strip)
        run_recursion(&recursions[0], strip, length, STRIP_LINES, 0, causal)
        run_recursion(&recursions[1], strip + last, length, -STRIP_LINES, 1, anticausal + last)
        for i in range(length):
            for j in range(width):
                out[(first + j) * line_step + i * step] = <float>(causal[i * STRIP_LINES + j] +
                                                                  anticausal[i * STRIP_LINES + j])
        first += STRIP_LINES


cdef inline void load_strip(const real* source, Py_ssize_t length, Py_ssize_t width, Py_ssize_t step,
                            Py_ssize_t line_step, double* strip) noexcept nogil:
    """Interleave `width` lines, and pad them with lines of zeros."""
    cdef Py_ssize_t i, j
    for i in range(length):
        for j in range(width):
            strip[i * STRIP_LINES + j] = source[j * line_step + i * step]
        for j in range(width, STRIP_LINES):
            strip[i * STRIP_LINES + j] = 0


cdef inline void run_recursion(const Recursion* recursion, double* strip, Py_ssize_t length, Py_ssize_t step,
                               Py_ssize_t delay, double* out) noexcept nogil:
    cdef vd weights[RECURSION_ORDER]
    cdef vd feedback[RECURSION_ORDER]
    cdef vd inputs, outputs
    cdef Py_ssize_t i, j, k, x
    for k in range(RECURSION_ORDER):
        weights[k], feedback[k] = splat_double(recursion.weights[k]), splat_double(recursion.feedback[k])
        for j in range(STRIP_LINES):
            strip[j - (k + 1) * step] = strip[j]
            out[j - (k + 1) * step] = strip[j]
    for i in range(length):
        if i <= RECURSION_ORDER:
            for k in range(RECURSION_ORDER):
                feedback[k] = splat_double(recursion.feedback[k] if k < i else recursion.edge_feedback[k])
        for j in range(STRIP_LINES // DOUBLE_LANES):
            x = i * step + j * DOUBLE_LANES
            inputs = multiply_rounded(strip + x - delay * step, weights[0])
            outputs = multiply_rounded(out + x - step, feedback[0])
            for k in range(1, RECURSION_ORDER):
                inputs += multiply_rounded(strip + x - (k + delay) * step, weights[k])
                outputs += multiply_rounded(out + x - (k + 1) * step, feedback[k])
            store_doubles(out + x, inputs - outputs)
