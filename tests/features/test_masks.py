import io

import numpy as np
import pytest
import tifffile
from dicom_files import make_radiograph, serialize_dicom
from matplotlib.image import imsave
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import ndimage

from fastcxr import ImageError
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.masks import decode_mask

Y, X = np.ogrid[:128, :120]
LABELS = sum(n * (np.hypot((X - x) / 17, (Y - 65) / 40) < 1) for n, x in ((1, 36), (2, 84))).astype(np.uint8)
LUNGS = LABELS > 0
WHITE = LUNGS * np.uint8(255)
NOISE = np.random.default_rng(0).integers(256, size=(*LUNGS.shape, 3), dtype=np.uint8)


def write_to_bytes(write, *arguments, **options):
    buffer = io.BytesIO()
    write(buffer, *arguments, **options)
    return buffer.getvalue()


def encode_image(pixels, image_format="PNG", palette=None, **options):
    image = Image.fromarray(np.asarray(pixels, getattr(pixels, "dtype", np.uint8)))
    if palette:
        image.putpalette(palette)
    return write_to_bytes(image.save, image_format, **options)


def colour_labels(*colours):
    return np.array(colours, np.uint8)[np.minimum(LABELS, len(colours) - 1)]


def load_mask(source, label=None, **options):
    return decode_mask(source, ReadOptions(**options), label, 1, 1).foreground


def make_mask_with_margin():
    pixels = colour_labels((0, 0, 0, 255), (255, 255, 255, 255))
    pixels[:9] = pixels[:, :9] = (255, 255, 255, 0)
    return pixels


LABEL_MASKS = {
    "labels": encode_image(LABELS),
    "16-bit labels": encode_image(LABELS.astype(np.uint16)),
    "32-bit labels": write_to_bytes(tifffile.imwrite, LABELS.astype(np.int32)),
    "labels as RGB": encode_image(np.dstack([LABELS] * 3)),
    "palette": encode_image(LABELS, palette=[0, 0, 0, 128, 0, 0, 0, 0, 128]),
    "palette on white": encode_image(LABELS, palette=[255, 255, 255, 255, 0, 0, 0, 0, 255], bits=8),
    "transparent index": encode_image(LABELS, palette=[255, 255, 255, 0, 0, 0, 0, 0, 0], transparency=0),
    "palette without colours": encode_image(LABELS, palette=[0] * 9),
    "dicom": serialize_dicom(make_radiograph(LABELS, 8, WindowCenter=128, WindowWidth=256)),
    "array": LABELS,
    "pillow": Image.fromarray(LABELS),
}
LOSSLESS_MASKS = LABEL_MASKS | {
    "white": encode_image(WHITE),
    "one bit": encode_image(LUNGS),
    "two greys": encode_image(colour_labels(0, 60, 255)),
    "a hundred labels": encode_image((LUNGS * (1 + Y // 8 * 8 + X // 15)).astype(np.uint16) - LUNGS * np.uint16(24)),
    "black on white": encode_image(~WHITE),
    "one bit, black on white": encode_image(~LUNGS),
    "greys on white": encode_image(colour_labels(255, 0, 120)),
    "imsave, black on white": write_to_bytes(imsave, LUNGS, cmap="binary"),
    "on grey": encode_image(colour_labels(40, 220)),
    "floats": write_to_bytes(tifffile.imwrite, LUNGS.astype(np.float32)),
    "white is zero": write_to_bytes(tifffile.imwrite, ~WHITE, photometric="miniswhite"),
    "imsave": write_to_bytes(imsave, LUNGS),
    "imsave of labels": write_to_bytes(imsave, LABELS),
    "imsave in grey": write_to_bytes(imsave, LUNGS, cmap="gray"),
    "imsave in jet": write_to_bytes(imsave, LABELS, cmap="jet"),
    "white first in the palette": encode_image(~LUNGS * np.uint8(1), palette=[255, 255, 255, 0, 0, 0]),
    "faint blue": encode_image(colour_labels((0, 0, 0), (0, 0, 1))),
    "alpha over black": encode_image(np.dstack([0 * NOISE, WHITE])),
    "alpha over white": encode_image(np.dstack([WHITE | 255, WHITE])),
    "alpha over an image": encode_image(np.dstack([NOISE, WHITE])),
    "translucent paint": encode_image(colour_labels((0, 0, 0, 0), (255, 0, 0, 100), (0, 255, 0, 100))),
    "transparent margin": encode_image(make_mask_with_margin()),
    "webp": encode_image(WHITE, "WEBP", lossless=True),
    "bmp": encode_image(WHITE, "BMP"),
}
LOSSY_MASKS = {
    "jpeg": encode_image(WHITE, "JPEG", quality=90),
    "jpeg, black on white": encode_image(~WHITE, "JPEG", quality=75),
    "array of probabilities": 0.9 * LUNGS + NOISE[..., 0] / 2560,
    "low-quality jpeg": encode_image(WHITE, "JPEG", quality=30),
    "jpeg of two greys": encode_image(colour_labels(0, 128, 255), "JPEG", quality=90),
    "imsave as jpeg": write_to_bytes(imsave, LUNGS, format="jpeg"),
    "jpeg saved again as png": encode_image(np.asarray(Image.open(io.BytesIO(encode_image(WHITE, "JPEG"))))),
    "lossy webp": encode_image(WHITE, "WEBP"),
    "soft edges": encode_image(ndimage.gaussian_filter(WHITE, 2)),
    "probabilities": write_to_bytes(tifffile.imwrite, (0.9 * LUNGS + NOISE[..., 0] / 2560).astype(np.float32)),
}


@pytest.mark.parametrize("mask_name", LOSSLESS_MASKS)
def test_decode_mask_returns_visible_region(mask_name):
    mask = load_mask(LOSSLESS_MASKS[mask_name])
    assert mask.dtype == bool
    assert_array_equal(mask, LUNGS)


@pytest.mark.parametrize("mask_name", LOSSY_MASKS)
def test_decode_mask_excludes_ringing_and_soft_edges(mask_name):
    is_mismatch = load_mask(LOSSY_MASKS[mask_name]) != LUNGS
    assert is_mismatch.sum() < 0.02 * LUNGS.sum()
    assert not (is_mismatch & (ndimage.binary_dilation(LUNGS, iterations=2) == ndimage.binary_erosion(LUNGS))).any()


@pytest.mark.parametrize("mask_name", LABEL_MASKS)
def test_decode_mask_selects_label(mask_name):
    assert_array_equal(load_mask(LABEL_MASKS[mask_name], 2), LABELS == 2)


def test_decode_mask_accepts_constant_masks():
    assert load_mask(encode_image(WHITE | 255)).all()
    assert not load_mask(encode_image(WHITE * 0)).any()
    assert not load_mask(write_to_bytes(imsave, WHITE * 0)).any()


def test_decode_mask_does_not_invert_region_on_partial_border():
    nearly_all = np.broadcast_to(X > 5, LUNGS.shape)
    assert_array_equal(load_mask(encode_image(nearly_all * np.uint8(255))), nearly_all)


def test_decode_mask_selects_nonzero_values_of_integer_array():
    assert_array_equal(load_mask(LUNGS * (2.0 * NOISE[..., 0] - 101)), LUNGS)
    assert_array_equal(load_mask(~WHITE), ~LUNGS)


def test_decode_mask_applies_exif_orientation():
    exif = Image.Exif()
    exif[274] = 6
    data = encode_image(np.rot90(WHITE), exif=exif)
    assert_array_equal(load_mask(data), LUNGS)
    assert_array_equal(load_mask(data, exif=False), np.rot90(LUNGS))


@pytest.mark.parametrize(
    ("source", "label", "message"),
    [
        (LABEL_MASKS["labels"], 3, r"3.*0, 1, 2"),
        (LOSSLESS_MASKS["imsave of labels"], 1, "RGB colours"),
        (LOSSY_MASKS["jpeg"], 255, "JPEG"),
        (encode_image(LABELS, "JPEG"), None, "JPEG"),
        (np.where(LUNGS, 1, np.nan), None, "NaN"),
    ],
    ids=["absent", "colours", "jpeg", "jpeg of labels", "nan"],
)
def test_decode_mask_rejects_ambiguous_input(source, label, message):
    with pytest.raises(ImageError, match=message):
        load_mask(source, label)
