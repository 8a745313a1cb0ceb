# DEFLATE's bit stream and canonical Huffman codes (RFC 1951, 3.1.1 and 3.2.2). Assumes a little-endian processor.
#
# Bits are read from the least significant end, but a codeword is stored most significant bit first. So a table is
# indexed by reversed codewords, and a table of n + 1 bits is two copies of that of n bits, plus the longer codewords.
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef enum:
    MAX_CODE_BITS = 15
    MAX_SYMBOL_COUNT = 288
    MAX_TABLE_BITS = 11
    INVALID_VALUE = 0xffff

cdef struct BitReader:
    const uint8_t* next_byte
    uint64_t bits
    size_t bit_count  # of `bits` that precede `next_byte`

cdef struct Symbol:
    uint16_t value  # the extra bits are added to it
    uint8_t code_bits
    uint8_t total_bits  # with the extra bits

cdef struct HuffmanCode:
    Symbol table[1 << MAX_TABLE_BITS]  # `code_bits` is 0 where the codeword is longer than the index
    Symbol symbols[MAX_SYMBOL_COUNT]  # by ascending codeword
    uint16_t codewords[MAX_SYMBOL_COUNT]  # reversed
    uint32_t ends[MAX_CODE_BITS + 1]  # [n]: the number of codewords of at most n bits
    uint32_t limits[MAX_CODE_BITS + 1]  # [n]: the first codeword of more than n bits, left-aligned in 16 bits


cdef inline void refill_bits(BitReader* reader) noexcept nogil:
    """Read 8 bytes. Afterwards all 64 of `bits` are valid, and 56 may be consumed."""
    cdef uint64_t word
    memcpy(&word, reader.next_byte, 8)
    reader.bits |= word << reader.bit_count
    reader.next_byte += 7 - (reader.bit_count >> 3)
    reader.bit_count |= 56


cdef inline uint64_t peek_bits(const BitReader* reader, size_t count) noexcept nogil:
    return reader.bits & ((<uint64_t>1 << count) - 1)


cdef inline uint64_t read_bits(BitReader* reader, size_t count) noexcept nogil:
    cdef uint64_t value = peek_bits(reader, count)
    reader.bits >>= count
    reader.bit_count -= count
    return value


cdef inline const uint8_t* get_next_whole_byte(const BitReader* reader) noexcept nogil:
    return reader.next_byte - (reader.bit_count >> 3)


cdef inline uint16_t reverse_bits(uint16_t value) noexcept nogil:
    value = (value & 0x5555) << 1 | (value >> 1 & 0x5555)
    value = (value & 0x3333) << 2 | (value >> 2 & 0x3333)
    value = (value & 0x0f0f) << 4 | (value >> 4 & 0x0f0f)
    return value << 8 | value >> 8


cdef bint build_huffman_code(HuffmanCode* code, const uint8_t* lengths, const Symbol* alphabet, size_t symbol_count,
                             size_t table_bits) noexcept nogil:
    """Return false if `lengths` (0 to 15) are over-subscribed, or incomplete with a codeword of more than 1 bit."""
    cdef uint32_t counts[MAX_CODE_BITS + 1]
    cdef uint32_t next_indices[MAX_CODE_BITS + 1]
    cdef size_t i, index, length
    cdef uint32_t codeword = 0
    memset(counts, 0, sizeof(counts))
    for i in range(symbol_count):
        if lengths[i]:
            counts[lengths[i]] += 1
    code.ends[0] = code.limits[0] = 0
    for length in range(1, <size_t>MAX_CODE_BITS + 1):
        next_indices[length] = code.ends[length - 1]
        code.ends[length] = code.ends[length - 1] + counts[length]
        code.limits[length] = code.limits[length - 1] + (counts[length] << (16 - length))
    if code.limits[MAX_CODE_BITS] != 1 << 16 and (code.ends[MAX_CODE_BITS] > counts[1] or counts[1] > 1):
        return False
    for i in range(symbol_count):
        length = lengths[i]
        if length:
            index = next_indices[length]
            next_indices[length] = index + 1
            code.symbols[index] = Symbol(alphabet[i].value, length, alphabet[i].total_bits + length)
    symbol_count = code.ends[MAX_CODE_BITS]
    for i in range(symbol_count):
        code.codewords[i] = codeword
        codeword += 0x10000 >> code.symbols[i].code_bits
    for i in range(symbol_count):
        code.codewords[i] = reverse_bits(code.codewords[i])
    code.table[0] = Symbol(0, 0, 0)
    for length in range(1, table_bits + 1):
        memcpy(code.table + (1 << (length - 1)), code.table, sizeof(Symbol) << (length - 1))
        for i in range(code.ends[length - 1], code.ends[length]):
            code.table[code.codewords[i]] = code.symbols[i]
    return True


cdef inline size_t read_symbol(BitReader* reader, const HuffmanCode* code, size_t table_bits) noexcept nogil:
    """Return the next symbol's value plus its extra bits, or INVALID_VALUE for an unassigned codeword."""
    cdef const Symbol* symbol = &code.table[peek_bits(reader, table_bits)]
    cdef size_t length = table_bits + 1
    cdef uint32_t codeword
    if symbol.code_bits == 0:
        codeword = reverse_bits(<uint16_t>reader.bits)
        while codeword >= code.limits[length]:
            length += 1
            if length > MAX_CODE_BITS:
                return INVALID_VALUE
        symbol = &code.symbols[code.ends[length - 1] + ((codeword - code.limits[length - 1]) >> (16 - length))]
    return symbol.value + (read_bits(reader, symbol.total_bits) >> symbol.code_bits)
