# Recognises the JPEG files that need no processing besides libjpeg's. Python parses every other header.
from libc.stdint cimport uint8_t
from libc.string cimport memcmp

cdef enum:
    JPEG_BASELINE = 0xC0
    JPEG_PROGRESSIVE = 0xC2
    JPEG_HUFFMAN_TABLES = 0xC4
    JPEG_START_OF_SCAN = 0xDA
    JPEG_QUANTISATION_TABLES = 0xDB
    JPEG_RESTART_INTERVAL = 0xDD
    JPEG_COMMENT = 0xFE


def is_plain_jpeg(bytes content, long long max_pixels):
    """Return whether `content` is an 8-bit grey or colour JPEG with square pixels, no EXIF and no extraneous bytes."""
    cdef const uint8_t* data = content
    cdef Py_ssize_t size = len(content), offset = 2, length
    cdef const uint8_t* payload
    cdef bint has_frame = False
    cdef long long pixel_count
    cdef uint8_t marker
    if size < 132 or read_uint16(data) != 0xFFD8 or read_uint16(data + size - 2) != 0xFFD9:
        return False
    if memcmp(data + 128, b"DICM", 4) == 0:  # a DICOM preamble may contain anything
        return False
    while offset + 4 <= size and data[offset] == 0xFF:
        marker, length, payload = data[offset + 1], read_uint16(data + offset + 2) - 2, data + offset + 4
        offset += 4 + length
        if length < 0 or offset > size - 2:
            return False
        if marker == JPEG_START_OF_SCAN:
            return has_frame
        if JPEG_BASELINE <= marker <= JPEG_PROGRESSIVE:
            if has_frame or length < 6 or payload[0] != 8 or payload[5] not in (1, 3) or length != 6 + 3 * payload[5]:
                return False
            has_frame, pixel_count = True, <long long>read_uint16(payload + 1) * read_uint16(payload + 3)
            if not 0 < pixel_count <= max_pixels:
                return False
        elif marker >> 4 == 0xE:
            if changes_geometry(payload, length):
                return False
        elif marker not in (JPEG_HUFFMAN_TABLES, JPEG_QUANTISATION_TABLES, JPEG_RESTART_INTERVAL, JPEG_COMMENT):
            return False
    return False


cdef inline int read_uint16(const uint8_t* data) noexcept nogil:
    return data[0] << 8 | data[1]


cdef bint changes_geometry(const uint8_t* payload, Py_ssize_t length) noexcept nogil:
    """Return whether an application segment may declare an orientation or unequal pixel densities."""
    if length >= 4 and memcmp(payload, b"JFIF", 4) == 0:
        return length < 12 or read_uint16(payload + 8) != read_uint16(payload + 10)
    return length >= 4 and memcmp(payload, b"Exif", 4) == 0
