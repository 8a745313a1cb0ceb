"""The short path for plain JPEG files either declines a file, or agrees with the general decoder."""

import io

import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from fastcxr import draw_phantom
from fastcxr.io.image.plain_jpeg import decode_plain_jpeg
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_source

pytestmark = pytest.mark.native
pytest.importorskip("simplejpeg")

ROTATED_EXIF = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"


def encode_jpeg(mode="L", **options):
    Image.fromarray(draw_phantom(size=64)[:41]).convert(mode).save(buffer := io.BytesIO(), "JPEG", **options)
    return buffer.getvalue()


def assert_equals_general_decoder(image, data):
    samples, image_format = decode_source(data, ReadOptions(), as_grey=True)
    expected = samples.to_image(image_format, None, True)
    assert_array_equal(image.pixels, expected.pixels, strict=True)
    assert image[1:] == expected[1:]


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"dpi": (300, 300), "comment": "text"}])
def test_decode_plain_jpeg_equals_general_decoder(mode, options):
    data = encode_jpeg(mode, **options)
    assert_equals_general_decoder(decode_plain_jpeg(data), data)


def test_decode_plain_jpeg_declines_other_files():
    data = encode_jpeg()
    frame_offset = data.index(b"\xff\xc0")
    oversized = data[: frame_offset + 5] + b"\xff\x00" * 2 + data[frame_offset + 9 :]
    others = [encode_jpeg("CMYK"), encode_jpeg(dpi=(100, 200)), encode_jpeg(exif=ROTATED_EXIF), oversized]
    truncated = [data[:length] + b"\xff\xd9" for length in range(0, len(data) - 20, 7)]
    assert not any(map(decode_plain_jpeg, [*others, *truncated, data[:-2], data[:128] + b"DICM" + data[132:], b""]))


def test_decode_plain_jpeg_agrees_on_mutated_headers(rng):
    data, accepted_count = encode_jpeg(), 0
    for _ in range(600):
        mutated = bytearray(data)
        mutated[rng.integers(data.index(b"\xff\xda") + 10)] = rng.integers(256)
        if image := decode_plain_jpeg(bytes(mutated)):
            assert_equals_general_decoder(image, bytes(mutated))
            accepted_count += 1
    assert accepted_count > 50
