# Input validation and packing, shared by native.pyx and capi.pyx. None of it needs the GIL.
cimport contract
from contract cimport FixedPoint, Image, Kernels, Words
from libc.math cimport floor, frexp, ldexp, log2, sqrt
from libc.stdint cimport int16_t, int32_t
from libc.string cimport memset

cdef enum:
    WORDS_PER_TILE = 5
    # With fewer words, quantisation costs more than it saves. With longer descriptors, most results are ambiguous.
    MIN_WORDS_SCREENED = 20
    MAX_LENGTH_SCREENED = 1024
    # With fewer words, a vector of descriptors prunes few of them. With more, their bounds exceed the cache.
    MIN_WORDS_PRUNED = 80
    MAX_WORDS_PRUNED = 8192

cdef double TAIL_VARIANCE_FRACTION = 0.125  # of the words' variance, which is bounded instead of multiplied

# Squares of gradients, summed over a block, must stay within float32.
cdef double MAX_ABS_VALUE = 1e10


cdef inline void* align_pointer(void* allocation) noexcept nogil:
    """Return the first 64-byte boundary in an allocation with 64 bytes of padding."""
    return <void*>((<size_t>allocation + 63) & ~<size_t>63)


cdef bint has_valid_pixels(const Kernels* kernels, Image image) noexcept nogil:
    cdef double min_value, max_value
    if image.type < contract.FLOAT32:
        return True
    return kernels.find_value_range(&image, &min_value,
                                    &max_value) and -MAX_ABS_VALUE <= min_value and max_value <= MAX_ABS_VALUE


cdef bint find_bounds(const Kernels* kernels, const Image* image, double* min_value, double* max_value) noexcept nogil:
    """Find the extremes of a float image, or zeros for integers. Returns whether its values are valid."""
    cdef const double* values = <const double*>image.pixels
    cdef double low, high
    cdef Py_ssize_t i
    min_value[0] = max_value[0] = 0
    if image.type < contract.FLOAT32:
        return True
    if not kernels.find_value_range(image, &low, &high):
        return False
    # Rounded to float32, a narrow range far from zero is too coarse to bound float64 values.
    if image.type != contract.FLOAT32 and high - low < 1e-3 * max(high, -low):
        low = high = values[0]
        for i in range(image.rows * image.columns):
            low = min(low, values[i])
            high = max(high, values[i])
    elif image.type != contract.FLOAT32:
        low, high = low - 1e-3 * (high - low), high + 1e-3 * (high - low)
    min_value[0], max_value[0] = low, high
    return -MAX_ABS_VALUE <= low and high <= MAX_ABS_VALUE


cdef FixedPoint choose_fixed_point(const Image* image, Py_ssize_t half, double white, double min_value,
                                   double max_value) noexcept nogil:
    # Floats get the most bits for which a response, a sum of 2 * half^2 pixels, fits in int32.
    cdef double gain = 1, span = max(max_value - min_value, 1e-20)
    if image.type < contract.FLOAT32:
        return FixedPoint(0, 1, 1 / white)
    gain = ldexp(1, <int>floor(log2((2.0 ** 30 - 4096) / (half * half) / span)))
    return FixedPoint(min_value, gain, 1 / (gain * white))


cdef inline Py_ssize_t pad_word_count(Py_ssize_t k) noexcept nogil:
    return (k + WORDS_PER_TILE - 1) // WORDS_PER_TILE * WORDS_PER_TILE


cdef size_t get_packed_words_size(Py_ssize_t k, Py_ssize_t d) noexcept nogil:
    return ((pad_word_count(k) + 1) * ((d + d % 2) * 3 // 2 + 2) + 3 * (d + 1)) * sizeof(float)


cdef Words pack_words(const float* source, Py_ssize_t k, Py_ssize_t d, void* memory) noexcept nogil:
    cdef Py_ssize_t length = d + d % 2, count = pad_word_count(k), head = 0, j, t
    cdef float* values = <float*>memory
    cdef float* half_norms = values + count * length
    cdef float* tails = half_norms + count
    cdef float* mean = tails + count + 1
    cdef float* variances = mean + length
    cdef int32_t* order = <int32_t*>(variances + length)
    cdef int16_t* quantised = <int16_t*>(order + length)
    cdef double value, total, radius = 0, gain, unit, error, max_error = 0
    cdef int exponent, rounded
    cdef bint screen = k >= MIN_WORDS_SCREENED and d <= MAX_LENGTH_SCREENED
    memset(memory, 0, get_packed_words_size(k, d))
    for j in range(k):
        for t in range(d):
            mean[t] += source[j * d + t] * <float>(1.0 / k)
    for j in range(k):
        total = 0
        for t in range(d):
            value = source[j * d + t] - mean[t]
            total += value * value
        radius = max(radius, sqrt(total))
    frexp(radius if radius > 0 else max(mean[0], -mean[0], 1), &exponent)
    gain = ldexp(1, -max(exponent, -100))
    unit = max(radius * gain, 1e-6) / 32000
    for j in range(k):
        for t in range(d):
            values[j * length + t] = (source[j * d + t] - mean[t]) * gain
            variances[t] += values[j * length + t] * values[j * length + t]
    for t in range(length):
        order[t] = t
    if screen and MIN_WORDS_PRUNED <= k <= MAX_WORDS_PRUNED:
        head = choose_head_length(variances, length, order)
    for j in range(k):
        total = error = 0
        for t in range(length - 1, -1, -1):
            value = values[j * length + order[t]]
            total += value * value
            if t == head:
                tails[j] = sqrt(total)
            rounded = <int>(value * (1 / unit) + 32768.5) - 32768
            quantised[j * length + t] = rounded
            error += (value - rounded * unit) * (value - rounded * unit)
        half_norms[j] = total / 2
        max_error = max(max_error, error)
    for j in range(k, count):
        half_norms[j] = 1e37
    return Words(count, length, d, mean, gain, values, half_norms, order, <int32_t*>quantised, head, tails, unit,
                 sqrt(max_error), radius * gain, screen)


cdef Py_ssize_t choose_head_length(const float* variances, Py_ssize_t length, int32_t* order) noexcept nogil:
    """Sort dimensions by descending variance. Return how many precede the tail, or 0 if more than half do."""
    cdef Py_ssize_t head = length, t, index
    cdef double variance_budget = 0
    for t in range(length):
        variance_budget += TAIL_VARIANCE_FRACTION * variances[t]
        index = t
        while index and variances[order[index - 1]] < variances[t]:
            order[index] = order[index - 1]
            index -= 1
        order[index] = t
    while head and variance_budget > variances[order[head - 1]] + variances[order[head - 2]]:
        variance_budget -= variances[order[head - 1]] + variances[order[head - 2]]
        head -= 2
    return head if 2 * head <= length else 0
