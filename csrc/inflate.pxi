# Inflates a DEFLATE stream (RFC 1951) of known output size.
#
# A filtered X-ray is an unpredictable mix of literals of 3 or 4 bits and short matches. A decoder that branches on each
# symbol's type mispredicts about once per match. Here one table lookup decodes a step: up to three literals, then
# optionally a match's length and distance codeword. Every step runs the same instructions: it stores the literals and
# copies COPY_BYTES, then advances by the true counts. Whatever is not in the table is decoded one symbol at a time.
#
# In    any bytes. `stream` and `out` are each followed by INFLATE_PADDING bytes, which may be read and, after `out`,
#       written. Bounds are therefore checked once per block header and once per iteration.
# Out   the number of bytes consumed, or -1 unless the stream is valid and inflates to exactly `size` bytes. Accepts the
#       same streams as zlib.
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef enum:
    STEP_BITS = 12
    STEP_LITERALS = 3
    COPY_BYTES = 16
    # A step without a match copies from here: far enough back not to wait for a pending store.
    UNUSED_DISTANCE = 256
    DISTANCE_TABLE_BITS = 8
    HEADER_TABLE_BITS = 7
    HEADER_SYMBOL_COUNT = 19
    DISTANCE_SYMBOL_COUNT = 32
    END_OF_BLOCK = 256  # a match of n bytes has the value END_OF_BLOCK + n

cdef enum:
    STORED_BLOCK
    FIXED_BLOCK
    DYNAMIC_BLOCK

cdef struct StepFields:
    uint8_t literals[STEP_LITERALS]
    uint8_t literal_count
    uint8_t match_length  # at most COPY_BYTES, and at most `distance`
    uint8_t code_bits  # all bits before the distance's extra bits
    uint16_t distance  # without its extra bits

cdef union Step:
    StepFields fields
    uint64_t packed

cdef struct StepCode:
    Step step
    uint32_t codeword
    uint32_t total_bits

cdef struct InflateScratch:
    Step steps[1 << STEP_BITS]
    uint8_t step_bits[1 << STEP_BITS]  # 0 if there is no step. Separate, as the next lookup depends on it alone
    HuffmanCode literal_code  # also has the match lengths
    HuffmanCode distance_code
    HuffmanCode header_code
    Symbol literal_alphabet[MAX_SYMBOL_COUNT]
    Symbol distance_alphabet[DISTANCE_SYMBOL_COUNT]
    StepCode step_codes[2 << STEP_BITS]  # those of n bits start at 2^n; their codewords differ, so at most 2^n exist


cdef size_t get_inflate_scratch_size() noexcept nogil:
    return sizeof(InflateScratch)


cdef Py_ssize_t inflate(const uint8_t* stream, Py_ssize_t stream_size, uint8_t* out, Py_ssize_t size,
                        void* scratch) noexcept nogil:
    cdef InflateScratch* work = <InflateScratch*>scratch
    cdef BitReader reader = BitReader(stream, 0, 0)
    cdef const uint8_t* stream_end = stream + stream_size
    cdef Py_ssize_t offset = 0
    cdef bint is_final = False, has_fixed_codes = False
    cdef size_t block_type
    init_alphabets(work)
    while not is_final:
        refill_bits(&reader)
        is_final = read_bits(&reader, 1)
        block_type = read_bits(&reader, 2)
        if block_type == STORED_BLOCK:
            offset = copy_stored_block(&reader, stream_end, out, offset, size)
        else:
            if block_type == FIXED_BLOCK:
                if not has_fixed_codes:
                    build_fixed_codes(work)
            elif block_type != DYNAMIC_BLOCK or not read_dynamic_codes(&reader, work):
                return -1
            has_fixed_codes = block_type == FIXED_BLOCK
            offset = decode_block(&reader, stream_end, work, out, offset, size)
        if offset < 0 or offset > size or get_next_whole_byte(&reader) > stream_end:
            return -1
    return get_next_whole_byte(&reader) - stream if offset == size else -1


cdef void init_alphabets(InflateScratch* work) noexcept nogil:
    """Write the values and extra bits of RFC 1951, 3.2.5."""
    cdef Symbol* lengths = work.literal_alphabet + END_OF_BLOCK + 1
    cdef int i, extra_bits, length = 3, distance = 1
    for i in range(END_OF_BLOCK + 1):
        work.literal_alphabet[i] = Symbol(i, 0, 0)
    for i in range(28):
        extra_bits = max(0, i // 4 - 1)
        lengths[i] = Symbol(END_OF_BLOCK + length, 0, extra_bits)
        length += 1 << extra_bits
    lengths[28] = Symbol(END_OF_BLOCK + 258, 0, 0)
    for i in range(30):
        extra_bits = max(0, i // 2 - 1)
        work.distance_alphabet[i] = Symbol(distance, 0, extra_bits)
        distance += 1 << extra_bits
    for i in range(2):  # only the fixed codes have these
        lengths[29 + i] = work.distance_alphabet[30 + i] = Symbol(INVALID_VALUE, 0, 0)


cdef Py_ssize_t copy_stored_block(BitReader* reader, const uint8_t* stream_end, uint8_t* out, Py_ssize_t offset,
                                  Py_ssize_t size) noexcept nogil:
    """Return the output offset after the block, or -1."""
    read_bits(reader, reader.bit_count & 7)
    cdef Py_ssize_t length = read_bits(reader, 16), complement = read_bits(reader, 16)
    cdef const uint8_t* data = get_next_whole_byte(reader)
    if length + complement != 0xffff or length > stream_end - data or length > size - offset:
        return -1
    memcpy(out + offset, data, length)
    reader[0] = BitReader(data + length, 0, 0)
    return offset + length


cdef void build_fixed_codes(InflateScratch* work) noexcept nogil:
    cdef uint8_t lengths[MAX_SYMBOL_COUNT + DISTANCE_SYMBOL_COUNT]
    cdef int i
    for i in range(MAX_SYMBOL_COUNT):
        lengths[i] = 9 if 144 <= i < 256 else 7 if 256 <= i < 280 else 8
    memset(lengths + MAX_SYMBOL_COUNT, 5, DISTANCE_SYMBOL_COUNT)
    build_block_codes(work, lengths, MAX_SYMBOL_COUNT, DISTANCE_SYMBOL_COUNT)


cdef bint read_dynamic_codes(BitReader* shared_reader, InflateScratch* work) noexcept nogil:
    """Read the header of RFC 1951, 3.2.7, which has fewer than 300 bytes. Return whether it is valid."""
    cdef BitReader reader = shared_reader[0]  # a local copy stays in registers
    cdef const char* order = b"\x10\x11\x12\x00\x08\x07\x09\x06\x0a\x05\x0b\x04\x0c\x03\x0d\x02\x0e\x01\x0f"
    cdef uint8_t lengths[MAX_SYMBOL_COUNT + DISTANCE_SYMBOL_COUNT]
    cdef size_t literal_count = 257 + read_bits(&reader, 5)
    cdef size_t distance_count = 1 + read_bits(&reader, 5)
    cdef size_t header_count = 4 + read_bits(&reader, 4)
    cdef size_t i, symbol, repeat_count, index = 0, length_count = literal_count + distance_count
    if literal_count > 286 or distance_count > 30:
        return False
    memset(lengths, 0, HEADER_SYMBOL_COUNT)
    for i in range(header_count):
        refill_bits(&reader)
        lengths[<uint8_t>order[i]] = read_bits(&reader, 3)
    if not build_huffman_code(&work.header_code, lengths, work.literal_alphabet, HEADER_SYMBOL_COUNT,
                              HEADER_TABLE_BITS):
        return False
    memset(lengths, 0, sizeof(lengths))
    while index < length_count:
        refill_bits(&reader)
        symbol = read_symbol(&reader, &work.header_code, HEADER_TABLE_BITS)
        if symbol <= MAX_CODE_BITS:
            lengths[index] = symbol
            index += 1
        elif symbol == 16:
            repeat_count = 3 + read_bits(&reader, 2)
            if index == 0 or index + repeat_count > length_count:
                return False
            memset(lengths + index, lengths[index - 1], repeat_count)
            index += repeat_count
        elif symbol == 17:
            index += 3 + read_bits(&reader, 3)
        elif symbol == 18:
            index += 11 + read_bits(&reader, 7)
        else:
            return False
    shared_reader[0] = reader
    return index == length_count and build_block_codes(work, lengths, literal_count, distance_count)


cdef bint build_block_codes(InflateScratch* work, const uint8_t* lengths, size_t literal_count,
                            size_t distance_count) noexcept nogil:
    if not build_huffman_code(&work.literal_code, lengths, work.literal_alphabet, literal_count, MAX_TABLE_BITS):
        return False
    if not build_huffman_code(&work.distance_code, lengths + literal_count, work.distance_alphabet, distance_count,
                              DISTANCE_TABLE_BITS):
        return False
    build_step_table(work)
    return True


cdef void list_match_steps(InflateScratch* work, size_t* counts) noexcept nogil:
    """Add each step without literals to `step_codes`, and count them by `code_bits`."""
    cdef const HuffmanCode* lengths = &work.literal_code
    cdef const HuffmanCode* distances = &work.distance_code
    cdef Symbol length, distance
    cdef StepCode* code
    cdef size_t i, j, extra, match_length, code_bits
    for i in range(lengths.ends[STEP_BITS]):
        length = lengths.symbols[i]
        if length.value <= END_OF_BLOCK or length.total_bits >= STEP_BITS:
            continue
        for extra in range(<size_t>1 << (length.total_bits - length.code_bits)):
            match_length = length.value + extra - END_OF_BLOCK
            if match_length > COPY_BYTES:
                break
            for j in range(distances.ends[STEP_BITS - length.total_bits]):
                distance = distances.symbols[j]
                if distance.value < match_length or distance.value == INVALID_VALUE:
                    continue
                code_bits = length.total_bits + distance.code_bits
                code = &work.step_codes[(1 << code_bits) + counts[code_bits]]
                counts[code_bits] += 1
                code.step.packed = pack_step(0, 0, match_length, code_bits, distance.value)
                code.codeword = (lengths.codewords[i] | extra << length.code_bits |
                                 distances.codewords[j] << length.total_bits)
                code.total_bits = length.total_bits + distance.total_bits


cdef inline uint64_t pack_step(uint64_t literals, uint64_t literal_count, uint64_t match_length, uint64_t code_bits,
                               uint64_t distance) noexcept nogil:
    return literals | literal_count << 24 | match_length << 32 | code_bits << 40 | distance << 48


cdef inline void store_step(InflateScratch* work, StepCode code) noexcept nogil:
    work.steps[code.codeword] = code.step
    work.step_bits[code.codeword] = code.total_bits


cdef void build_step_table(InflateScratch* work) noexcept nogil:
    """A step of n bits is a match, or a literal followed by a shorter step. Longer steps overwrite their prefixes."""
    cdef const HuffmanCode* literals = &work.literal_code
    cdef size_t counts[STEP_BITS + 1]
    cdef size_t code_bits, i, j, literal_bits, half
    cdef StepCode* codes
    cdef StepCode* end
    memset(counts, 0, sizeof(counts))
    list_match_steps(work, counts)
    codes = work.step_codes + 1  # the empty step
    codes.step.packed, codes.codeword, codes.total_bits = pack_step(0, 0, 0, 0, UNUSED_DISTANCE), 0, 0
    counts[0] = 1
    store_step(work, codes[0])
    for code_bits in range(1, <size_t>STEP_BITS + 1):
        half = 1 << (code_bits - 1)
        memcpy(work.steps + half, work.steps, half * sizeof(Step))
        memcpy(work.step_bits + half, work.step_bits, half)
        codes = work.step_codes + 2 * half
        for j in range(counts[code_bits]):
            store_step(work, codes[j])
        end = codes + counts[code_bits]
        for i in range(literals.ends[code_bits]):
            literal_bits = literals.symbols[i].code_bits
            if literals.symbols[i].value < END_OF_BLOCK:
                end = prepend_literal(work, literals.symbols[i], literals.codewords[i],
                                      work.step_codes + (1 << (code_bits - literal_bits)),
                                      counts[code_bits - literal_bits], end)
        counts[code_bits] = end - codes


cdef inline StepCode* prepend_literal(InflateScratch* work, Symbol literal, uint32_t codeword, const StepCode* suffixes,
                                      size_t count, StepCode* end) noexcept nogil:
    """Store the steps of `literal` and each suffix. Append those that can take another literal, and return `end`."""
    cdef uint64_t suffix, prefix = pack_step(literal.value, 1, 0, literal.code_bits, 0)
    cdef StepCode code
    cdef size_t i
    for i in range(count):
        suffix = suffixes[i].step.packed
        code.step.packed = prefix + suffix + 255 * (suffix & 0xffff)  # moves the suffix's literals up one byte
        code.codeword = codeword | suffixes[i].codeword << literal.code_bits
        code.total_bits = suffixes[i].total_bits + literal.code_bits
        store_step(work, code)
        end[0] = code
        end += suffixes[i].step.fields.literal_count + 1 < STEP_LITERALS
    return end


cdef inline void copy_chunk(uint8_t* destination, const uint8_t* source) noexcept nogil:
    cdef uint8_t chunk[COPY_BYTES]  # the two ranges may overlap
    memcpy(chunk, source, COPY_BYTES)
    memcpy(destination, chunk, COPY_BYTES)


cdef inline bint decode_step(BitReader* reader, const InflateScratch* work, size_t* index, uint8_t* out,
                             Py_ssize_t* offset) noexcept nogil:
    """Apply step `index` and update `index`, or return false if there is none or its source precedes `out`."""
    cdef const StepFields* step = &work.steps[index[0]].fields
    cdef size_t total_bits = work.step_bits[index[0]]
    cdef Py_ssize_t match_offset = offset[0] + step.literal_count, match_length = step.match_length
    cdef Py_ssize_t source = match_offset - step.distance - (peek_bits(reader, total_bits) >> step.code_bits)
    if total_bits == 0 or source < 0:
        return False
    memcpy(out + offset[0], step, 4)
    copy_chunk(out + match_offset, out + source)
    offset[0] = match_offset + match_length
    read_bits(reader, total_bits)
    index[0] = peek_bits(reader, STEP_BITS)
    return True


cdef inline void copy_match(uint8_t* destination, size_t distance, size_t length) noexcept nogil:
    """Write up to 31 bytes too many. A short period repeats from a register, as a reload would wait for the store."""
    cdef const uint8_t* source = destination - distance
    cdef const uint8_t* end = destination + length
    cdef uint8_t chunk[COPY_BYTES]
    cdef uint64_t pattern
    cdef size_t i
    if distance >= COPY_BYTES:
        while destination < end:
            copy_chunk(destination, source)
            copy_chunk(destination + COPY_BYTES, source + COPY_BYTES)
            destination += 2 * COPY_BYTES
            source += 2 * COPY_BYTES
    elif distance > 8:
        memcpy(chunk, source, COPY_BYTES)
        while destination < end:
            memcpy(destination, chunk, COPY_BYTES)
            destination += distance
    else:
        memcpy(&pattern, source, 8)
        pattern &= ~<uint64_t>0 >> (64 - 8 * distance)
        while distance <= 4:
            pattern |= pattern << 8 * distance
            distance *= 2
        while destination < end:
            for i in range(4):
                memcpy(destination, &pattern, 8)
                destination += distance


cdef Py_ssize_t decode_block(BitReader* shared_reader, const uint8_t* stream_end, const InflateScratch* work,
                             uint8_t* out, Py_ssize_t offset, Py_ssize_t size) noexcept nogil:
    """Return the output offset after the block, which may exceed `size`, or -1."""
    cdef BitReader reader = shared_reader[0]
    cdef const uint8_t* read_limit = stream_end + 8  # the reader is up to 8 bytes ahead
    cdef size_t index, value, distance
    refill_bits(&reader)
    # Two steps, or one match, consume at most 50 of 64 bits. So the next index does not depend on the next refill.
    index = peek_bits(&reader, STEP_BITS)
    while reader.next_byte <= read_limit and offset <= size:
        refill_bits(&reader)
        if decode_step(&reader, work, &index, out, &offset) and decode_step(&reader, work, &index, out, &offset):
            continue
        refill_bits(&reader)
        value = read_symbol(&reader, &work.literal_code, MAX_TABLE_BITS)
        if value < END_OF_BLOCK:
            out[offset] = value
            offset += 1
        elif value == END_OF_BLOCK:
            shared_reader[0] = reader
            return offset
        else:
            distance = read_symbol(&reader, &work.distance_code, DISTANCE_TABLE_BITS)
            if value == INVALID_VALUE or distance == INVALID_VALUE or distance > <size_t>offset:
                return -1
            copy_match(out + offset, distance, value - END_OF_BLOCK)
            offset += value - END_OF_BLOCK
        index = peek_bits(&reader, STEP_BITS)
    return -1
