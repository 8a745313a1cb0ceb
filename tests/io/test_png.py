"""Compares the PNG decoder with Pillow and OpenCV, on files with explicitly chosen row filters."""

import io
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import fuzz_png
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from png_files import assemble_png, encode_chunk, encode_png, filter_scanlines

from fastcxr import ImageError
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image, decode_source
from fastcxr.kernels._decode import to_float, to_grey

pytestmark = [pytest.mark.native, pytest.mark.compatibility]

every_isa = pytest.mark.usefixtures("every_isa")
SMALL_SAMPLES = np.arange(35, dtype=np.uint8).reshape(5, 7, 1)


def decode_samples(data):
    return decode_source(data, ReadOptions(), as_grey=False)[0].values


def decode_grey(data):
    return decode_image(data, ReadOptions()).pixels


def compute_opencv_luma(samples):
    return samples[..., 0] if samples.shape[2] < 3 else cv2.cvtColor(samples[..., :3].copy(), cv2.COLOR_RGB2GRAY)


@every_isa
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_decode_png_matches_pillow_for_all_filters_at_boundary_sizes(dtype, channels, rng):
    side_lengths = [1, 2, 3, 15, 16, 17, 31, 33, 63, 64, 65, 129]
    shapes = [*zip(side_lengths, side_lengths[::-1], strict=True), (1, 1), (130, 130), *rng.integers(1, 150, (10, 2))]
    for index, shape in enumerate(shapes):
        samples = rng.integers(np.iinfo(dtype).max + 1, size=(*shape, channels), dtype=dtype)
        for filters in (index % 5, rng.integers(5, size=len(samples))):
            data = encode_png(samples, filters, interlaced=index % 4 == 3, chunk_size=rng.integers(50, 9000))
            actual, reference = decode_samples(data), np.atleast_3d(Image.open(io.BytesIO(data)))
            assert_array_equal(actual, samples)
            if (
                reference.dtype != dtype
            ):  # Pillow keeps the high bytes of 16-bit colour, and expands grey with alpha to RGBA
                actual, reference = actual >> 8, reference[..., [0, 3]] if channels == 2 else reference
            assert_array_equal(actual, reference)
            assert_array_equal(
                decode_source(data, ReadOptions(), as_grey=True)[0].values[..., 0], compute_opencv_luma(samples)
            )


@every_isa
def test_decode_png_handles_all_sizes_up_to_two_row_blocks(rng):
    samples = rng.integers(256, size=(140, 140, 1), dtype=np.uint8)
    for side_length in range(1, 141):
        for crop in (samples[:side_length, :5], samples[:18, :side_length]):
            assert_array_equal(decode_samples(encode_png(crop, rng.integers(5, size=len(crop)))), crop)


@every_isa
@pytest.mark.parametrize("levels", [range(6), range(250, 256), [0, 1, 85, 127, 128, 170, 254, 255]])
def test_decode_png_handles_predictor_ties_and_overflow(levels, rng):
    samples = rng.choice(np.array(levels, np.uint8), (100, 300, 1))
    for filters in (3, 4):
        assert_array_equal(decode_samples(encode_png(samples, filters)), samples)


@every_isa
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [3, 4])
def test_to_grey_and_to_float_match_reference_exactly(dtype, channels, rng):
    white = np.iinfo(dtype).max
    samples = rng.integers(white + 1, size=(301, 203, channels), dtype=dtype)
    samples[0], samples[1] = 0, white
    grey = to_grey(samples)
    assert_array_equal(grey, (samples[..., :3] @ np.array([9798, 19235, 3735]) + 2**14) >> 15)
    assert_array_equal(grey, compute_opencv_luma(samples))
    assert_array_equal(to_float(grey, white), grey / np.float32(white))


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_decode_png_applies_palette_of_any_bit_depth(bits, rng):
    image, buffer = Image.fromarray(rng.integers(2**bits, size=(9, 13), dtype=np.uint8)), io.BytesIO()
    image.putpalette(rng.bytes(3 * 2**bits))
    image.save(buffer, "PNG", bits=bits, transparency=1)
    assert_array_equal(decode_grey(buffer.getvalue()), compute_opencv_luma(np.asarray(image.convert("RGB"))))


def test_decode_png_rejects_flipped_bit_or_truncation_at_any_offset():
    data = encode_png(SMALL_SAMPLES, chunk_size=9)
    data = data[:33] + encode_chunk(b"tEXt", b"Title\0scan") + data[33:]
    assert_array_equal(decode_samples(data + b"bytes after the end"), SMALL_SAMPLES)
    for offset in range(len(data)):
        for corrupt in (data[:offset], data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]):
            with pytest.raises(ImageError):
                decode_grey(corrupt)


SCANLINES = filter_scanlines(SMALL_SAMPLES, 1)
STREAM = zlib.compress(SCANLINES)


@every_isa
@pytest.mark.parametrize(
    "stream",
    [
        STREAM[:-1] + bytes([STREAM[-1] ^ 1]),
        zlib.compress(SCANLINES[:-1]),
        zlib.compress(SCANLINES + bytes(10**6)),
        zlib.compress(SCANLINES[:-8] + b"\5" + SCANLINES[-7:]),
        b"",
    ],
    ids=["adler", "short", "long", "filter 5", "none"],
)
def test_decode_png_rejects_corrupt_stream_with_valid_crcs(stream):
    with pytest.raises(ImageError, match="corrupt"):
        decode_grey(assemble_png(SMALL_SAMPLES.shape, 8, stream))


def test_decode_png_validates_size_before_allocating(monkeypatch):
    monkeypatch.setattr(np, "empty", None)
    with pytest.raises(ImageError, match="1,152,012,000 bytes"):
        decode_grey(assemble_png((12_000, 12_000, 4), 16, STREAM))
    with pytest.raises(ImageError, match=r"2,000,000 .* 1,000,000"):
        decode_grey(assemble_png((1, 2_000_000, 4), 16, STREAM))


def test_decode_png_is_thread_safe(rng):
    images = rng.integers(256, size=(24, 200, 210), dtype=np.uint8)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(decode_grey, [encode_png(image) for image in images])), images)


@pytest.mark.slow
def test_decode_png_passes_short_fuzz_run():
    results = {fuzz_png.run_fuzz_case(seed) for seed in range(200)}
    assert len(results) == 2  # some mutated files are decoded, and others are rejected
