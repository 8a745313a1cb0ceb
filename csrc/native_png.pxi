# A PNG file's chunks: their structure, their CRCs, and the zlib stream that the IDAT chunks contain.
#
# A file can have thousands of chunks, and one CRC call per chunk would release and reacquire the GIL each time. But a
# CRC is linear: crc(a + b) = crc(a) * x^(8 len(b)) + crc(b), modulo its polynomial. So the stored CRCs determine that
# of the whole file, which the caller verifies in one call.
cimport cython
from contract cimport INFLATE_PADDING, Kernels
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memcpy, memset

cdef enum:
    PNG_SIGNATURE_BYTES = 8
    CHUNK_HEADER_BYTES = 8  # its length and its type
    CHUNK_OVERHEAD_BYTES = 12  # with its CRC
    ZLIB_HEADER_BYTES = 2
    ADLER_BYTES = 4

# Polynomials are bit-reflected: the coefficient of x^0 is the highest bit.
cdef uint32_t CRC_POLYNOMIAL = 0xedb88320U

INFLATE_PADDING_BYTES = INFLATE_PADDING


cdef inline uint32_t load_big_endian(const uint8_t* p) noexcept nogil:
    return <uint32_t>p[0] << 24 | p[1] << 16 | p[2] << 8 | p[3]


cdef uint32_t multiply_polynomials(uint32_t left, uint32_t right) noexcept nogil:
    cdef uint32_t product = 0
    while left:
        product ^= right * (left >> 31)
        right = (right >> 1) ^ CRC_POLYNOMIAL * (right & 1)
        left <<= 1
    return product


cdef uint32_t compute_crc_multiplier(int64_t byte_count) noexcept nogil:
    """Return x^(8 * byte_count)."""
    cdef uint32_t multiplier = <uint32_t>1 << 31, power = 1 << 23
    while byte_count:
        if byte_count & 1:
            multiplier = multiply_polynomials(multiplier, power)
        power = multiply_polynomials(power, power)
        byte_count >>= 1
    return multiplier


cdef inline uint32_t extend_crc(uint32_t crc, const uint8_t* p) noexcept nogil:
    """Return `crc` after four more bytes. x^32 is congruent to the polynomial's lower terms."""
    cdef uint32_t word = p[0] | p[1] << 8 | p[2] << 16 | <uint32_t>p[3] << 24
    return ~multiply_polynomials(~crc ^ word, CRC_POLYNOMIAL)


cdef inline bint is_zlib_header(const uint8_t* p) noexcept nogil:
    """Return whether p[:2] declares DEFLATE, a window of at most 32 KiB and no dictionary (RFC 1950)."""
    return p[0] & 0x8f == 8 and p[1] & 0x20 == 0 and (p[0] << 8 | p[1]) % 31 == 0


@cython.final
cdef class PngChunks:
    cdef bytes data
    cdef readonly int64_t end  # of the IEND chunk, or of the first chunk that exceeds the file
    cdef readonly uint32_t expected_crc  # of data[8:end]
    cdef readonly Py_ssize_t stream_size  # the total length of the IDAT chunks
    cdef readonly dict metadata  # the other chunks' contents, by type

    def __cinit__(self, bytes data not None):
        cdef const uint8_t* file = data
        cdef const uint8_t* chunk
        cdef int64_t length, previous_length = -1
        cdef uint32_t crc = 0, multiplier = 0
        self.data, self.end, self.metadata = data, PNG_SIGNATURE_BYTES, {}
        while b"IEND" not in self.metadata:
            chunk = file + self.end
            length = load_big_endian(chunk) if self.end + CHUNK_HEADER_BYTES <= len(data) else 0
            self.end += CHUNK_OVERHEAD_BYTES + length
            if self.end > len(data):
                return
            if memcmp(chunk + 4, b"IDAT", 4) == 0:
                self.stream_size += length
            else:
                self.metadata[chunk[4:CHUNK_HEADER_BYTES]] = chunk[CHUNK_HEADER_BYTES:CHUNK_HEADER_BYTES + length]
            if length != previous_length:
                multiplier, previous_length = compute_crc_multiplier(4 + length), length
            crc = multiply_polynomials(extend_crc(crc, chunk), multiplier)
            chunk += CHUNK_HEADER_BYTES + length
            crc = extend_crc(crc ^ load_big_endian(chunk), chunk)
        self.expected_crc = crc

    def inflate(self, uint8_t[::1] out):
        """Fill `out`, which ends in INFLATE_PADDING_BYTES of scratch memory.

        Returns the stored Adler-32 checksum, or None if the stream is invalid or inflates to another size.
        """
        cdef const Kernels* kernels = active
        cdef size_t scratch_size = kernels.get_inflate_scratch_size()
        cdef Scratch scratch = Scratch(scratch_size + self.stream_size + INFLATE_PADDING)
        cdef uint8_t* stream = <uint8_t*>scratch.aligned + scratch_size
        cdef const uint8_t* file = self.data
        cdef Py_ssize_t consumed = -1, deflate_size = self.stream_size - ZLIB_HEADER_BYTES - ADLER_BYTES
        with nogil:
            concatenate_idat_chunks(file + PNG_SIGNATURE_BYTES, stream, self.stream_size)
            memset(stream + self.stream_size, 0, INFLATE_PADDING)
            if deflate_size > 0 and is_zlib_header(stream):
                consumed = kernels.inflate(stream + ZLIB_HEADER_BYTES, deflate_size, &out[0],
                                           out.shape[0] - INFLATE_PADDING, scratch.aligned)
        return None if consumed < 0 else load_big_endian(stream + ZLIB_HEADER_BYTES + consumed)


cdef void concatenate_idat_chunks(const uint8_t* chunk, uint8_t* stream, size_t stream_size) noexcept nogil:
    cdef size_t length, offset = 0
    while offset < stream_size:
        length = load_big_endian(chunk)
        if memcmp(chunk + 4, b"IDAT", 4) == 0:
            memcpy(stream + offset, chunk + CHUNK_HEADER_BYTES, length)
            offset += length
        chunk += CHUNK_OVERHEAD_BYTES + length
