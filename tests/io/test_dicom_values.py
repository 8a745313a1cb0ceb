"""DICOM files whose stream, polarity, orientation or numeric attributes need more than the default decoding."""

import imagecodecs
import numpy as np
import pytest
from dicom_files import make_radiograph, serialize_dicom, set_compressed_pixels
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

from fastcxr import ImageError, draw_phantom, read_image

PHANTOM = draw_phantom(0, size=96)[:, 8:88]
PIXELS = np.rint(PHANTOM / 255 * 4095).astype(np.uint16)
SATURATED = np.rint(np.clip((PHANTOM - 50.0) / 120, 0, 1) * 4095).astype(np.int16)


def encode_j2k(values, **options):
    return uid.JPEG2000, imagecodecs.jpeg2k_encode(values, codecformat="J2K", **options)


LOSSY_ENCODERS = {
    "j2k": lambda values: encode_j2k(values, level=70, reversible=False),
    "j2k-reversible": lambda values: encode_j2k(values, level=70, reversible=True),
    "htj2k": lambda values: (uid.HTJ2K, imagecodecs.htj2k_encode(values, 0.0005, reversible=False)),
    "jpeg-ls": lambda values: (uid.JPEGLSNearLossless, imagecodecs.jpegls_encode(values, level=3)),
}
LOSSLESS_ENCODERS = {
    "j2k": encode_j2k,
    "jpeg-ls": lambda values: (uid.JPEGLSLossless, imagecodecs.jpegls_encode(values, out=4 * values.nbytes)),
    "jpeg": lambda values: (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=16)),
}


def read_stream(syntax, stream, **attributes):
    return read_image(serialize_dicom(set_compressed_pixels(make_radiograph(PIXELS, **attributes), syntax, stream)))


@pytest.mark.parametrize("codec", LOSSY_ENCODERS)
def test_read_image_saturates_lossy_overshoot(codec):
    assert_allclose(read_stream(*LOSSY_ENCODERS[codec](SATURATED.view(np.uint16))), SATURATED / 4095, atol=0.05)


@pytest.mark.parametrize("is_header_signed", [0, 1])
def test_read_image_saturates_signed_lossy_stream(is_header_signed):
    stream = LOSSY_ENCODERS["j2k"](SATURATED - np.int16(2048 * is_header_signed))
    assert_allclose(read_stream(*stream, PixelRepresentation=is_header_signed), SATURATED / 4095, atol=0.05)


def test_read_image_saturates_isolated_lossy_pixels():
    values = np.zeros_like(PIXELS)
    values[::4, ::4] = 4095
    assert_allclose(read_stream(*LOSSY_ENCODERS["jpeg-ls"](values)), values / 4095, atol=0.01)


@pytest.mark.parametrize("codec", [*LOSSLESS_ENCODERS, None])
def test_read_image_saturates_overshoot_after_transcoding(codec):
    values = SATURATED.view(np.uint16) + 3
    if codec:
        actual = read_stream(*LOSSLESS_ENCODERS[codec](values))
    else:
        actual = read_image(
            serialize_dicom(make_radiograph(PIXELS, PixelData=values.tobytes(), LossyImageCompression="01"))
        )
    assert_allclose(actual, np.minimum(values, 4095) / 4095, atol=1e-6)


@pytest.mark.parametrize("codec", LOSSLESS_ENCODERS)
def test_read_image_uses_stream_range_if_bits_stored_is_too_small(codec):
    assert_allclose(read_stream(*LOSSLESS_ENCODERS[codec](PIXELS * 4)), PIXELS * 4 / 16383, atol=1e-6)


@pytest.mark.parametrize("codec", LOSSLESS_ENCODERS)
def test_read_image_masks_overlay_bit(codec):
    values = PIXELS.copy()
    values[20:40, 20:40] |= 4096
    assert_allclose(read_stream(*LOSSLESS_ENCODERS[codec](values)), PIXELS / 4095, atol=1e-6)


@pytest.mark.parametrize("precision", [12, 16])
@pytest.mark.parametrize("is_stream_signed", [0, 1])
def test_read_image_does_not_wrap_if_pixel_representation_is_wrong(precision, is_stream_signed):
    values = PIXELS.astype(np.int16) - 2048 if is_stream_signed else PIXELS
    actual = read_stream(*encode_j2k(values, bitspersample=precision), PixelRepresentation=1 - is_stream_signed)
    assert_allclose(actual, PIXELS / 4095, atol=1e-6)


def test_read_image_follows_header_if_stream_sign_is_wrong():
    sign_extended = (PIXELS << 4).view(np.int16) >> 4
    assert_allclose(read_stream(*encode_j2k(sign_extended, bitspersample=12)), PIXELS / 4095, atol=1e-6)


STORED_LAYOUTS = {
    "L\\F": PIXELS,
    "R\\F": PIXELS[:, ::-1],
    "L\\H": PIXELS[::-1],
    "R\\H": PIXELS[::-1, ::-1],
    "F\\L": PIXELS.T,
    "F\\R": PIXELS[:, ::-1].T,
    "H\\L": PIXELS[::-1].T,
    "H\\R": PIXELS[::-1, ::-1].T,
    "RP\\FA": PIXELS[:, ::-1],
    "A\\F": PIXELS,
    "P\\F": PIXELS,
    "A\\H": PIXELS[::-1, ::-1],
    "F\\P": np.rot90(PIXELS),
    "L\\P": PIXELS,
    "R": PIXELS,
    "": PIXELS,
}


@pytest.mark.parametrize("orientation", STORED_LAYOUTS)
def test_read_image_applies_patient_orientation(orientation):
    stored = np.ascontiguousarray(STORED_LAYOUTS[orientation])
    data = serialize_dicom(make_radiograph(stored, PatientOrientation=orientation))
    assert_array_equal(read_image(data), PIXELS / np.float32(4095))
    assert_array_equal(read_image(data, exif=False), stored / np.float32(4095))


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "intent", [{"PresentationIntentType": "FOR PROCESSING"}, {"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}]
)
def test_read_image_makes_bone_bright_for_processing(photometric, sign, intent):
    stored = 4095 - PIXELS if sign == 1 else PIXELS
    dataset = make_radiograph(stored, 12, photometric, PixelIntensityRelationshipSign=sign, **intent)
    assert_allclose(read_image(serialize_dicom(dataset)), PIXELS / 4095, atol=1e-6)


def test_read_image_ignores_intensity_sign_for_presentation():
    dataset = make_radiograph(PIXELS, PresentationIntentType="FOR PRESENTATION", PixelIntensityRelationshipSign=1)
    assert_allclose(read_image(serialize_dicom(dataset)), PIXELS / 4095, atol=1e-6)


DECIMALS = {"WindowCenter": "2047.5", "WindowWidth": "3000.5", "RescaleSlope": "1.25", "RescaleIntercept": "-10.75"}


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("value", DECIMALS.values())
def test_read_image_parses_decimal_comma(syntax, value):
    dataset = make_radiograph(PIXELS, **DECIMALS)
    dataset.file_meta.TransferSyntaxUID = syntax
    data = serialize_dicom(dataset)
    assert_array_equal(read_image(data.replace(value.encode(), value.replace(".", ",").encode(), 1)), read_image(data))


def test_read_image_skips_non_numeric_window():
    data = serialize_dicom(make_radiograph(PIXELS, WindowCenter="1000.5", WindowWidth="500"))
    assert_allclose(read_image(data.replace(b"1000.5", b"AUTO  ", 1)), PIXELS / 4095, atol=1e-6)


def test_read_image_names_non_numeric_rescale():
    with pytest.raises(ImageError, match="RescaleSlope"):
        read_image(serialize_dicom(make_radiograph(PIXELS, **DECIMALS)).replace(b"1.25", b"NONE", 1))
