"""The inflate kernel against zlib, and the checksums of a PNG file around it."""

import struct
import zlib

import numpy as np
import pytest
from deflate_streams import check_inflate_against_zlib, corrupt_bytes, inflate_with_kernel, make_deflate_stream
from png_files import assemble_png, encode_chunk, encode_png, filter_scanlines

from fastcxr import ImageError, read_image

PIXELS = np.arange(6 * 7, dtype=np.uint8).reshape(6, 7, 1) * 5
FIXED_HEADER, LITERAL_A, LENGTH_3, END_OF_BLOCK = "1 10", "10010001", "0000001", "0000000"


def pack_bits(*fields):
    """Return the bytes of `fields`, which are strings of bits in stream order."""
    bits = [int(bit) for bit in "".join(fields).replace(" ", "")]
    return np.packbits(bits, bitorder="little").tobytes()


def format_dynamic_header(literal_lengths, distance_lengths):
    """Return the bits of a final block's header. Both arguments map a symbol to its code length."""
    lengths = [literal_lengths.get(symbol, 0) for symbol in range(286)]
    lengths += [distance_lengths.get(symbol, 0) for symbol in range(30)]
    counts, header_code = "10111 10111 1111", "000" * 3 + "001" * 16  # each of the lengths 0 to 15 has 4 bits
    return "1 01" + counts + header_code + "".join(f"{length:04b}" for length in lengths)


@pytest.mark.usefixtures("every_isa")
def test_inflate_matches_zlib_on_random_and_mutated_streams():
    rng, is_mutation_valid = np.random.default_rng(0), []
    for _ in range(40):
        stream, size = make_deflate_stream(rng)
        assert check_inflate_against_zlib(stream, size)
        is_mutation_valid += [check_inflate_against_zlib(corrupt_bytes(stream, rng), size) for _ in range(8)]
    assert set(is_mutation_valid) == {False, True}


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("size_error", [-5000, -300, -1, 1])
def test_inflate_rejects_other_output_size(size_error):
    for level in (0, 6):
        stream = zlib.compress(b"abc" * 2000, level, -zlib.MAX_WBITS)
        assert inflate_with_kernel(stream, 6000 + size_error) is None


@pytest.mark.usefixtures("every_isa")
def test_inflate_rejects_every_truncation():
    stream = zlib.compress(bytes(index**2 % 7 * index % 11 for index in range(600)), 6, -zlib.MAX_WBITS)
    assert not any(check_inflate_against_zlib(stream[:length], 600) for length in range(len(stream)))


SHORT_CODES = {97: 1, 256: 2, 257: 2}
LONGEST_CODES = {symbol: symbol + 1 for symbol in range(14)} | {97: 15, 256: 15}
CRAFTED_STREAMS = {  # streams that zlib's compressor never writes: bits, size and validity
    "distance at start": ([FIXED_HEADER, LITERAL_A, LENGTH_3, "00000", END_OF_BLOCK], 4, True),
    "distance before start": ([FIXED_HEADER, LITERAL_A, LENGTH_3, "00001", END_OF_BLOCK], 4, False),
    "far distance before start": ([FIXED_HEADER, LITERAL_A * 256, LENGTH_3, "10000 0000000", END_OF_BLOCK], 259, False),
    "distance 32768": ([FIXED_HEADER, LITERAL_A * 32768, LENGTH_3, "11101", "1" * 13, END_OF_BLOCK], 32771, True),
    "distance symbol 30": ([FIXED_HEADER, LITERAL_A * 66000, LENGTH_3, "11110", END_OF_BLOCK], 66003, False),
    "length symbol 286": ([FIXED_HEADER, LITERAL_A, "11000110", "00000", END_OF_BLOCK], 4, False),
    "reserved block type": (["1 11", END_OF_BLOCK], 0, False),
    "no distance code": ([format_dynamic_header(SHORT_CODES, {}), "0 0 10"], 2, True),
    "match without distance code": ([format_dynamic_header(SHORT_CODES, {}), "0 11 0 10"], 4, False),
    "one distance code": ([format_dynamic_header(SHORT_CODES, {0: 1}), "0 11 0 10"], 4, True),
    "unassigned distance code": ([format_dynamic_header(SHORT_CODES, {0: 1}), "0 11 1 10"], 4, False),
    "incomplete code": ([format_dynamic_header({97: 1, 256: 2}, {}), "0 10"], 1, False),
    "over-subscribed code": ([format_dynamic_header({97: 1, 98: 1, 256: 1}, {}), "0 1"], 1, False),
    "no end of block": ([format_dynamic_header({97: 1, 98: 1}, {}), "0 1"], 2, False),
    "codes of 15 bits": ([format_dynamic_header(LONGEST_CODES, {}), "1" * 14, "0", "1" * 15], 1, True),
}


@pytest.mark.parametrize("name", CRAFTED_STREAMS)
def test_inflate_matches_zlib_on_crafted_streams(name):
    fields, size, is_valid = CRAFTED_STREAMS[name]
    assert check_inflate_against_zlib(pack_bits(*fields), size) == is_valid


def test_read_image_rejects_png_with_any_flipped_bit():
    data = encode_png(PIXELS, chunk_size=9)
    np.testing.assert_array_equal(read_image(data), PIXELS[..., 0] / np.float32(255))
    for offset in range(len(data)):
        with pytest.raises(ImageError):
            read_image(data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :])


def test_read_image_rejects_png_truncated_at_any_byte():
    data = encode_png(PIXELS)
    for length in range(len(data)):
        with pytest.raises(ImageError):
            read_image(data[:length])


@pytest.mark.parametrize("offset", [0, 1, -4, -1])
def test_read_image_rejects_png_with_corrupt_zlib_header_or_checksum(offset):
    stream = bytearray(zlib.compress(filter_scanlines(PIXELS, 4)))
    stream[offset] ^= 1
    with pytest.raises(ImageError):
        read_image(assemble_png(PIXELS.shape, 8, bytes(stream)))


def test_read_image_rejects_png_chunk_longer_than_file():
    data = encode_png(PIXELS)
    with pytest.raises(ImageError):
        read_image(data[:33] + struct.pack(">I", 2**32 - 1) + data[37:])


def test_read_image_ignores_empty_png_chunks_and_trailing_bytes():
    data = assemble_png(PIXELS.shape, 8, zlib.compress(filter_scanlines(PIXELS, 4)) + b"extra", chunk_size=1)
    data = data[:33] + encode_chunk(b"tEXt", b"a\0b") + encode_chunk(b"IDAT", b"") + data[33:] + b"extra"
    np.testing.assert_array_equal(read_image(data), PIXELS[..., 0] / np.float32(255))
