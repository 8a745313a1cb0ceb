# Grey from interleaved samples of 8 or 16 bits: grey, grey and alpha, RGB or RGBA. Alpha is ignored.
#
#   grey = (9798 R + 19235 G + 3735 B + 2^14) >> 15
#
# These are the weights 0.299, 0.587 and 0.114 as OpenCV rounds them. Stored fingerprints depend on every bit.
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

ctypedef fused sample:
    uint8_t
    uint16_t


cdef void to_grey(const void* samples, Py_ssize_t n, int channels, int sample_bytes, bint swap,
                  void* out) noexcept nogil:
    """Write n pixels, which overlap no sample. `swap` exchanges a 16-bit sample's bytes, or 8-bit red and blue."""
    if channels == 1 and (sample_bytes == 1 or not swap):
        memcpy(out, samples, n * sample_bytes)
    elif sample_bytes == 1 and swap:
        convert_to_grey(<const uint8_t*>samples, n, channels, True, <uint8_t*>out)
    elif sample_bytes == 1:
        convert_to_grey(<const uint8_t*>samples, n, channels, False, <uint8_t*>out)
    elif swap:
        convert_to_grey(<const uint16_t*>samples, n, channels, True, <uint16_t*>out)
    else:
        convert_to_grey(<const uint16_t*>samples, n, channels, False, <uint16_t*>out)


cdef inline void convert_to_grey(const sample* samples, Py_ssize_t n, int channels, bint swap,
                                 sample* out) noexcept nogil:
    # With a constant stride, the compiler vectorises the loop.
    if channels == 1:
        weigh_channels(samples, n, 1, swap, out)
    elif channels == 2:
        weigh_channels(samples, n, 2, swap, out)
    elif channels == 3:
        weigh_channels(samples, n, 3, swap, out)
    else:
        weigh_channels(samples, n, 4, swap, out)


cdef inline void weigh_channels(const sample* samples, Py_ssize_t n, int channels, bint swap,
                                sample* out) noexcept nogil:
    cdef const sample* p
    cdef Py_ssize_t x
    for x in range(n):
        p = samples + x * channels
        if sample is uint8_t and channels > 2:
            out[x] = compute_luma(p[2 * swap], p[1], p[2 - 2 * swap])
        elif channels < 3:
            out[x] = to_native_order(p[0], swap and sample is uint16_t)
        else:
            out[x] = compute_luma(to_native_order(p[0], swap), to_native_order(p[1], swap), to_native_order(p[2], swap))


cdef inline uint32_t compute_luma(uint32_t red, uint32_t green, uint32_t blue) noexcept nogil:
    return (9798 * red + 19235 * green + 3735 * blue + 16384) >> 15


cdef inline uint32_t to_native_order(uint16_t value, bint swap) noexcept nogil:
    return <uint16_t>(value << 8 | value >> 8) if swap else value
