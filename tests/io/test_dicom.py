"""DICOM decoding: display transforms, transfer syntaxes and invalid files."""

import subprocess
import sys
from importlib.util import find_spec

import imagecodecs
import numpy as np
import pytest
from dicom_files import make_lut_item, make_radiograph, save_dicom, serialize_dicom, set_compressed_pixels
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import Dataset, dcmread, encaps, uid
from pydicom.pixels import apply_modality_lut, apply_windowing
from release_cases import mark_release
from sample_data import DATA_DIRECTORY, load_xray

from fastcxr import HOG, ImageError, read_image
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image

pytestmark = pytest.mark.compatibility

STORED = load_xray(0, (64, 80)).astype(np.uint16) * 12 + np.arange(80, dtype=np.uint16) + 200


@pytest.fixture
def path(tmp_path):
    return tmp_path / "IM0001"


@pytest.fixture
def save_and_read(path):
    return lambda dataset, **options: read_image(save_dicom(dataset, path), **options)


def apply_linear_window(values, centre, width):
    return np.clip((values - (centre - 0.5)) / (width - 1) + 0.5, 0, 1)


def test_read_image_scales_by_bits_stored(save_and_read):
    assert_array_equal(save_and_read(make_radiograph(STORED)), STORED / np.float32(4095))


def test_read_image_ignores_bits_above_bits_stored(save_and_read):
    dataset = make_radiograph(STORED)
    dataset.PixelData = (STORED | 0x8000).tobytes()
    assert_array_equal(save_and_read(dataset), STORED / np.float32(4095))


@pytest.mark.parametrize("slope", [2.5, -2.5])
def test_read_image_applies_rescale_before_window(save_and_read, slope):
    centre = 2000 * slope - 9000
    dataset = make_radiograph(STORED, RescaleSlope=slope, RescaleIntercept=-9000, WindowCenter=centre, WindowWidth=4000)
    assert_allclose(save_and_read(dataset), apply_linear_window(STORED * slope - 9000, centre, 4000), atol=2e-5)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_read_image_matches_pydicom_window_functions(save_and_read, function):
    dataset = make_radiograph(STORED, WindowCenter=1800.5, WindowWidth=1500, VOILUTFunction=function)
    assert_allclose(save_and_read(dataset), apply_windowing(STORED, dataset) / 4095, atol=2e-5)


@pytest.mark.parametrize("tags", [{}, {"PresentationLUTShape": "INVERSE"}])
def test_read_image_inverts_monochrome1_once_after_window(save_and_read, tags):
    dataset = make_radiograph(STORED, photometric="MONOCHROME1", WindowCenter=1000, WindowWidth=1600, **tags)
    assert_allclose(save_and_read(dataset), 1 - apply_linear_window(STORED, 1000, 1600), atol=1e-6)


def test_transform_is_invariant_to_photometric_inversion(path):
    inverted_path = save_dicom(make_radiograph(4095 - STORED, photometric="MONOCHROME1"), path)
    assert_array_equal(HOG().transform([inverted_path]), HOG().transform([STORED]))


def test_decode_image_applies_and_records_voi_option(path):
    curve = np.sqrt(np.linspace(0, 1, 4096)) * 65535 // 1
    save_dicom(
        make_radiograph(
            STORED, WindowCenter=[1000, 2000], WindowWidth=[900, 3000], VOILUTSequence=[make_lut_item(0, curve)]
        ),
        path,
    )
    for options, expected, rule in [
        ({}, curve[STORED] / 65535, "VOI table 0"),
        ({"voi": "window"}, apply_linear_window(STORED, 1000, 900), "window 0"),
        ({"voi": "window", "window": 1}, apply_linear_window(STORED, 2000, 3000), "window 1"),
        ({"voi": "none"}, STORED / 4095, "stored range"),
    ]:
        assert_allclose(read_image(path, **options), expected, atol=1e-6)
        assert decode_image(path, ReadOptions(**options)).decoding == f"DICOM, 12 bits, {rule}"


def test_read_image_applies_modality_lut(save_and_read):
    dataset = make_radiograph(STORED, ModalityLUTSequence=[make_lut_item(0, np.arange(4096) ** 2 // 256)])
    assert_allclose(save_and_read(dataset), apply_modality_lut(STORED, dataset) / (4095**2 // 256), atol=1e-6)


@pytest.mark.parametrize("tags", [{}, {"WindowCenter": "", "WindowWidth": ""}, {"WindowCenter": 5, "WindowWidth": 0}])
def test_decode_image_records_fallback_without_valid_window(path, tags):
    image = decode_image(save_dicom(make_radiograph(STORED, **tags), path), ReadOptions())
    assert_array_equal(image.to_float(), STORED / np.float32(4095))
    assert "no usable window" in image.decoding


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("limit", [None, 4090])
def test_read_image_zeroes_padding_and_excludes_it_from_range(save_and_read, photometric, limit):
    pixels = STORED.copy()
    pixels[:8], pixels[:4] = limit or 4095, 4095
    dataset = make_radiograph(pixels, photometric=photometric)
    dataset.add_new("PixelPaddingValue", "US", 4095)
    if limit:
        dataset.add_new("PixelPaddingRangeLimit", "US", limit)
    image, unpadded = save_and_read(dataset), (STORED[8:] - STORED[8:].min()) / np.ptp(STORED[8:])
    assert_array_equal(image[:8], 0)
    assert_allclose(image[8:], unpadded if photometric == "MONOCHROME2" else 1 - unpadded, atol=1e-6)


def test_read_image_does_not_wrap_signed_pixels(save_and_read):
    assert_array_equal(save_and_read(make_radiograph(STORED.astype(np.int16) - 2048)), STORED / np.float32(4095))


_COMPRESSION_SCRIPT = """
import sys, gdcm
reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
reader.SetFileName(sys.argv[1]); assert reader.Read()
change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, sys.argv[2])))
change.SetInput(reader.GetImage()); assert change.Change()
writer.SetFileName(sys.argv[1]); writer.SetFile(reader.GetFile()); writer.SetImage(change.GetOutput())
assert writer.Write()
"""


@pytest.mark.parametrize("syntax", ["RLELossless", "JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless"])
def test_read_image_decodes_gdcm_compression(path, syntax):
    if not find_spec("gdcm"):
        pytest.skip("GDCM is not installed")
    subprocess.run(
        [sys.executable, "-c", _COMPRESSION_SCRIPT, save_dicom(make_radiograph(STORED), path), syntax], check=True
    )
    assert dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert_array_equal(read_image(path), STORED / np.float32(4095))


def encode_rle(cells, bits):
    dataset = make_radiograph(cells, 8 * cells.itemsize)
    dataset.compress(uid.RLELossless)
    return next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))


ENCODERS = {
    "rle": (uid.RLELossless, encode_rle),
    "jpeg lossless": (
        uid.JPEGLosslessSV1,
        lambda cells, bits: imagecodecs.jpeg8_encode(cells, lossless=True, predictor=1, bitspersample=bits),
    ),
    "jpeg-ls": (uid.JPEGLSLossless, lambda cells, bits: imagecodecs.jpegls_encode(cells, out=4 * cells.nbytes)),
    "jpeg 2000": (
        uid.JPEG2000Lossless,
        lambda cells, bits: imagecodecs.jpeg2k_encode(cells, codecformat="j2k", bitspersample=bits),
    ),
    "htj2k": (uid.HTJ2KLossless, lambda cells, bits: imagecodecs.htj2k_encode(cells, reversible=True)),
}
LOSSY_ENCODERS = {
    "baseline": (uid.JPEGBaseline8Bit, lambda cells, bits: imagecodecs.jpeg8_encode(cells, 100)),
    "extended": (uid.JPEGExtended12Bit, lambda cells, bits: imagecodecs.jpeg8_encode(cells, 100, bitspersample=12)),
}


def encode_dicom(codec, cells, precision, bits=12, modify_stream=bytes, **tags):
    dataset = make_radiograph(cells, 8 * cells.itemsize, **{"BitsStored": bits, "HighBit": bits - 1} | tags)
    if codec is None:
        return serialize_dicom(dataset)
    syntax, encode = (ENCODERS | LOSSY_ENCODERS)[codec]
    return serialize_dicom(set_compressed_pixels(dataset, syntax, modify_stream(encode(cells, precision))))


@pytest.mark.parametrize("codec", [None, *ENCODERS])
@pytest.mark.parametrize("signed", [0, 1])
@pytest.mark.parametrize("high_bit", [11, 13, 15])
def test_read_image_masks_unused_bits(codec, signed, high_bit, rng):
    shift = high_bit - 11
    unused = rng.integers(65536, size=STORED.shape, dtype=np.uint16) & ~np.uint16(4095 << shift)
    cells = (STORED ^ 2048 * signed) << shift | unused
    data = encode_dicom(codec, cells, 16, HighBit=high_bit, PixelRepresentation=signed)
    assert_array_equal(read_image(data), STORED / np.float32(4095))


@pytest.mark.parametrize("codec", ["jpeg lossless", "jpeg 2000"])
def test_read_image_accepts_stream_of_stored_bits_only(codec):
    assert_array_equal(read_image(encode_dicom(codec, STORED, 12, HighBit=15)), STORED / np.float32(4095))
    signed = encode_dicom(codec, STORED ^ 2048, 12, bits=16, PixelRepresentation=1)
    assert_array_equal(decode_image(signed, ReadOptions()).pixels, STORED - 2048 + 32768)


@pytest.mark.parametrize("codec", ENCODERS)
def test_read_image_scales_7_bit_stream(codec):
    cells = (STORED >> 5).astype(np.uint8)
    assert_array_equal(read_image(encode_dicom(codec, cells, 7, bits=7)), cells / np.float32(127))


def test_read_image_decodes_lossy_jpeg():
    assert_allclose(read_image(encode_dicom("extended", STORED, 12)), STORED / 4095, atol=1e-3)
    assert_allclose(read_image(encode_dicom("baseline", load_xray(), 8, bits=8)), load_xray() / 255, atol=0.01)
    bright = np.minimum(STORED, 1023)  # rounding overshoots the tenth bit
    assert_allclose(read_image(encode_dicom("extended", bright, 12, bits=10)), bright / 1023, atol=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "is_stream_modified"),
    [
        # The JPEG-LS decoder takes seconds to reject an incomplete stream.
        mark_release(codec, True) if is_modified and codec == "jpeg-ls" else (codec, is_modified)
        for codec in ENCODERS | LOSSY_ENCODERS
        for is_modified in (False, True)
    ],
)
def test_read_image_rejects_corrupt_or_inconsistent_stream(codec, is_stream_modified):
    cells_8bit = (STORED >> 4).astype(np.uint8)
    cells, bits = (cells_8bit, 8) if codec == "baseline" else (STORED, 12)
    faults = [
        {"Rows": 65},
        {"Rows": 6400},
        {"Columns": 79},
        {"bits": 12, "BitsAllocated": 16} if codec == "baseline" else {"bits": 8, "BitsAllocated": 8},
    ]
    if codec != "rle":  # an RLE stream declares no shape
        faults.append({"Rows": 80, "Columns": 64})
    if is_stream_modified:
        faults = [
            {"modify_stream": lambda stream: stream[: len(stream) // 2]},
            {"modify_stream": lambda stream: stream[: len(stream) // 3] + stream[len(stream) // 2 :]},
        ]
    for fault in faults:
        with pytest.raises(ImageError, match="corrupt"):
            read_image(encode_dicom(codec, cells, bits, **{"bits": bits} | fault))


def test_read_image_limits_inflated_size(monkeypatch):
    dataset = make_radiograph(STORED)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert_array_equal(read_image(serialize_dicom(dataset)), STORED / np.float32(4095))
    monkeypatch.setattr("fastcxr.io.dicom.decoder.MAX_FILE_BYTES", STORED.nbytes)
    with pytest.raises(ImageError, match=r"inflated size.*2 GiB"):
        read_image(serialize_dicom(dataset))


def test_read_image_names_unsupported_transfer_syntax():
    with pytest.raises(ImageError, match="MPEG2"):
        read_image(serialize_dicom(set_compressed_pixels(make_radiograph(STORED), uid.MPEG2MPML, b"video")))


CURVE = (np.arange(4096) / 4095) ** 0.7


def make_item(**tags):
    dataset = Dataset()
    for name, value in tags.items():
        setattr(dataset, name, value)
    return dataset


@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence", "PresentationLUTSequence"])
@pytest.mark.parametrize(
    ("bits", "packing"), [(8, "packed"), (8, "words"), (8, "numbers"), (9, "words"), (12, "numbers")]
)
def test_read_image_applies_lut_of_any_bit_depth_and_packing(save_and_read, sequence, bits, packing):
    entries = np.rint(CURVE * (2**bits - 1)).astype(np.uint16)
    lut = make_lut_item(0, entries, bits)
    if packing != "words":
        lut.add_new(
            "LUTData", *("US", entries.tolist()) if packing == "numbers" else ("OW", entries.astype("u1").tobytes())
        )
    assert_allclose(
        save_and_read(make_radiograph(STORED, **{sequence: [lut]})), entries[STORED] / (2**bits - 1), atol=1e-6
    )


def test_read_image_interprets_lut_entry_count_0_as_65536(save_and_read):
    lut = make_lut_item(0, np.arange(65536) // 2, 15)
    assert_allclose(
        save_and_read(make_radiograph(STORED * 16, 16, VOILUTSequence=[lut])), STORED * 8 / 32767, atol=1e-6
    )


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(("signed", "intercept", "first"), [(0, -1024, -500), (1, -1024, -500), (1, 40_000, 40_500)])
def test_read_image_infers_sign_of_first_lut_input(save_and_read, syntax, signed, intercept, first):
    entries, lut = np.arange(2000) * 30, make_lut_item(0, np.arange(2000) * 30)
    lut.add_new("LUTDescriptor", "SS" if first < 0 else "US", [2000, first, 16])
    stored = STORED.astype("i2" if signed else "u2")
    dataset = make_radiograph(stored, 16, RescaleSlope=1, RescaleIntercept=intercept, VOILUTSequence=[lut])
    dataset.file_meta.TransferSyntaxUID = syntax
    assert_allclose(
        save_and_read(dataset), entries[np.clip(STORED.astype(int) + intercept - first, 0, 1999)] / 65535, atol=1e-6
    )


@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence", "PresentationLUTSequence"])
@pytest.mark.parametrize("empty", [[], [Dataset()], [make_lut_item(0, [])]], ids=["sequence", "item", "data"])
def test_read_image_uses_window_if_lut_is_empty(save_and_read, sequence, empty):
    dataset = make_radiograph(STORED, WindowCenter=2000, WindowWidth=3000, **{sequence: empty})
    assert_allclose(save_and_read(dataset), apply_linear_window(STORED, 2000, 3000), atol=1e-6)


@pytest.mark.parametrize(
    ("photometric", "is_decreasing", "inverted"),
    [
        ("MONOCHROME2", False, False),
        ("MONOCHROME2", True, True),
        ("MONOCHROME1", False, True),
        ("MONOCHROME1", True, True),
    ],
)
def test_read_image_applies_presentation_lut_and_inverts_at_most_once(
    save_and_read, photometric, is_decreasing, inverted
):
    entries = np.rint(4095 * np.linspace(0, 1, 256) ** 2)
    lut = make_lut_item(0, 4095 - entries if is_decreasing else entries, 12)
    dataset = make_radiograph(
        STORED, 12, photometric, WindowCenter=2000, WindowWidth=3000, PresentationLUTSequence=[lut]
    )
    expected = entries[np.rint(255 * apply_linear_window(STORED, 2000, 3000)).astype(int)] / 4095
    assert_allclose(save_and_read(dataset), 1 - expected if inverted else expected, atol=1e-6)


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_read_image_applies_transforms_from_functional_groups(save_and_read, groups):
    transforms = make_item(
        FrameVOILUTSequence=[make_item(WindowCenter=3000, WindowWidth=5000)],
        PixelValueTransformationSequence=[make_item(RescaleSlope=2, RescaleIntercept=-1000)],
    )
    dataset = make_radiograph(STORED, NumberOfFrames=1, **{groups: [transforms]})
    assert_allclose(save_and_read(dataset), apply_linear_window(2.0 * STORED - 1000, 3000, 5000), atol=2e-5)


@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": 30_000, "WindowWidth": 1000},
        {"WindowCenter": 128, "WindowWidth": 2 * int(np.percentile(STORED, 1)) - 256},
        {"WindowCenter": 2000, "WindowWidth": 3},
        {"WindowCenter": 2000, "WindowWidth": 1e9},
        {"WindowCenter": -9000, "WindowWidth": 100, "VOILUTFunction": "SIGMOID"},
        {"VOILUTSequence": [make_lut_item(5000, np.arange(256))]},
        {"ModalityLUTSequence": [make_lut_item(0, np.zeros(4096))]},
        {"PresentationLUTSequence": [make_lut_item(0, np.zeros(256))]},
    ],
)
def test_decode_image_ignores_and_records_display_without_contrast(tags):
    image = decode_image(serialize_dicom(make_radiograph(STORED, **tags)), ReadOptions())
    assert "would hide the picture" in image.decoding
    assert_array_equal(image.to_float(), STORED / np.float32(4095))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"WindowCenter": 30_000, "WindowWidth": 1000}, "stored range (window 0 would hide the picture)"),
        ({"ModalityLUTSequence": [make_lut_item(0, [0, 0])]}, "unscaled values (stored range would hide the picture)"),
        (
            {"VOILUTSequence": [make_lut_item(0, [0, 0])]},
            "stored range (no usable window) (VOI table 0 would hide the picture)",
        ),
    ],
)
def test_decode_image_keeps_stored_description_of_ignored_display(tags, expected):
    assert (
        decode_image(serialize_dicom(make_radiograph(STORED, **tags)), ReadOptions()).decoding
        == f"DICOM, 12 bits, {expected}"
    )


def test_read_image_ignores_padding_range_that_includes_all_pixels(save_and_read):
    dataset = make_radiograph(STORED)
    dataset.add_new("PixelPaddingValue", "US", 0)
    dataset.add_new("PixelPaddingRangeLimit", "US", 4095)
    assert_array_equal(save_and_read(dataset), STORED / np.float32(4095))


@pytest.mark.parametrize("implicit_vr", [False, True])
def test_read_image_accepts_missing_preamble_and_file_meta(path, implicit_vr):
    dataset = make_radiograph(STORED)
    del dataset.file_meta
    dataset.save_as(path, implicit_vr=implicit_vr, little_endian=True)
    assert_array_equal(read_image(path), STORED / np.float32(4095))


def test_read_image_converts_rgb_to_grey(save_and_read):
    grey = load_xray(0, 64)
    assert_array_equal(save_and_read(make_radiograph(np.dstack([grey] * 3), 8, "RGB")), grey / np.float32(255))


def test_read_image_rejects_unsupported_or_truncated_dicom(save_and_read, path):
    with pytest.raises(ImageError, match="2 frames"):
        save_and_read(make_radiograph(np.stack([STORED] * 2)))
    report = make_radiograph(STORED, SOPClassUID=uid.BasicTextSRStorage)
    del report.PixelData
    with pytest.raises(ImageError, match="Basic Text SR Storage"):
        save_and_read(report)
    with pytest.raises(ImageError, match="60,000 × 60,000"):
        save_and_read(make_radiograph(STORED, Rows=60_000, Columns=60_000))
    path.write_bytes(save_dicom(make_radiograph(STORED), path).read_bytes()[:-500])
    with pytest.raises(ImageError, match="truncated") as exc_info:
        read_image(path)
    assert "dentifying" not in str(exc_info.value)


@pytest.mark.real_data
def test_read_image_renders_bone_bright_in_published_files():
    images = {path.name: read_image(path) for path in (DATA_DIRECTORY / "originals" / "dicom").iterdir()}
    assert len(images) == 8
    retagged, original = images.pop("Fake_MONOHR1.dcm"), images[min(images)]
    assert_allclose(retagged, 1 - original, atol=1e-6)
    for name, image in images.items():
        rows, columns = image.shape
        band = image[rows * 3 // 10 : rows // 2]
        spine, lung = band[:, columns * 9 // 20 : columns * 11 // 20], band[:, columns // 4 : columns // 3]
        assert spine.mean() > lung.mean() + 0.1, name


@pytest.mark.parametrize(
    "tags", [{"Columns": 79}, {"Columns": 70}, {"Rows": 40}, {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7}]
)
def test_read_image_rejects_excess_pixel_data(save_and_read, tags):
    with pytest.raises(ImageError, match="PixelData has 10,240 bytes"):
        save_and_read(make_radiograph(STORED, **tags))


@pytest.mark.parametrize("padding", [b"ab", bytes(128), bytes(512)])
def test_read_image_ignores_trailing_padding_bytes(save_and_read, padding):
    dataset = make_radiograph(STORED)
    dataset.PixelData += padding
    assert_array_equal(save_and_read(dataset), save_and_read(make_radiograph(STORED)))


def test_decode_image_ignores_window_that_clips_over_80_percent():
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for width, is_ignored in [(400, True), (700, True), (1000, False)]:
        image = decode_image(
            serialize_dicom(make_radiograph(ramp, WindowCenter=width // 2, WindowWidth=width)), ReadOptions()
        )
        assert ("would hide" in image.decoding) == is_ignored
