"""TIFF predictors, and JPEG files with a precision other than 8 bits."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fastcxr import draw_phantom, read_image

pytestmark = pytest.mark.compatibility

PHANTOM = draw_phantom(0, size=64)


def encode_tiff(pixels, **options):
    tifffile.imwrite(buffer := io.BytesIO(), pixels, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", ["packbits", "lzw", "zlib", "lzma", "zstd"])
@pytest.mark.parametrize(
    ("dtype", "predictor"), [("u1", 2), ("u2", 2), ("i2", 2), ("u4", 2), ("f2", 3), ("f2", 34894), ("f4", 3)]
)
def test_read_image_reverses_tiff_predictor(compression, dtype, predictor):
    pixels = PHANTOM.astype(dtype)
    for layout in ({"rowsperstrip": 10}, {"tile": (32, 48)}, {"byteorder": ">"}):
        data = encode_tiff(pixels, compression=compression, predictor=predictor, **layout)
        assert_array_equal(read_image(data), read_image(encode_tiff(pixels)))


@pytest.mark.parametrize("compression", ["raw", "packbits", "tiff_lzw", "tiff_adobe_deflate"])
def test_read_image_ignores_predictor_that_writer_did_not_apply(compression):
    Image.fromarray(PHANTOM).save(buffer := io.BytesIO(), "TIFF", compression=compression, tiffinfo={317: 2})
    assert_allclose(read_image(buffer.getvalue()), PHANTOM / 255, atol=1e-6)


@pytest.mark.parametrize(("precision", "lossless"), [(12, False), (6, True), (10, True), (12, True), (16, True)])
def test_read_image_scales_jpeg_by_its_precision(precision, lossless):
    pixels = np.rint(PHANTOM / 255 * (2**precision - 1)).astype(np.uint8 if precision <= 8 else np.uint16)
    data = imagecodecs.jpeg8_encode(pixels, 100, lossless=lossless, bitspersample=precision)
    assert_allclose(read_image(data), pixels / (2**precision - 1), atol=1e-3)
