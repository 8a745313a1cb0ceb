"""Decoding of PNG, JPEG, TIFF, BMP and WebP, from each type of source."""

import io
import struct
import subprocess
import sys
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from png_files import encode_png
from sample_data import DATA_DIRECTORY, load_xray

from fastcxr import HOG, ImageError, read_image
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image

pytestmark = pytest.mark.compatibility

GREY = load_xray(0, (90, 120))
GREY_16BIT = (GREY.astype(np.uint16) << 8) + np.arange(120, dtype=np.uint16)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def make_reversed_palette_image():
    image = Image.fromarray(255 - GREY).convert("P")
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    return image


@pytest.fixture
def write_file(tmp_path):
    def write_bytes(data, name="an image é.png"):  # the format is detected from the content, not the suffix
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write_bytes


LOSSLESS_FILES = {
    "png": encode_image(GREY, "PNG"),
    "rgb": encode_image(np.dstack([GREY] * 3), "PNG"),
    "rgba": encode_image(np.dstack([GREY] * 3 + [GREY[::-1]]), "PNG"),
    "grey and alpha": encode_image(np.dstack([GREY, GREY[::-1]]), "PNG"),
    "transparent grey": encode_image(GREY, "PNG", transparency=7),
    "palette": encode_image(make_reversed_palette_image(), "PNG"),
    "16 bits": encode_image(GREY.astype(np.uint16) * 257, "PNG"),
    "bmp": encode_image(GREY, "BMP"),
    "webp": encode_image(GREY, "WEBP", lossless=True),
    "tiff": encode_tiff(GREY),
    "big-endian tiff": encode_tiff(GREY.astype(np.uint16) * 257, byteorder=">", compression="zlib"),
    "rgb tiff": encode_tiff(np.dstack([GREY] * 3), photometric="rgb"),
    "white is zero": encode_tiff(255 - GREY, photometric="miniswhite"),
    "white is zero, 16 bits": encode_tiff((255 - GREY).astype(np.uint16) * 257, photometric="miniswhite"),
    "planar tiff": encode_tiff(np.stack([GREY * np.uint16(257)] * 3), photometric="rgb", planarconfig="separate"),
    "planar lzw": encode_tiff(np.stack([GREY] * 3), photometric="rgb", planarconfig="separate", compression="lzw"),
    "tiff of grey and alpha": encode_tiff(np.dstack([GREY, GREY[::-1]]), photometric="minisblack", extrasamples=[2]),
    "unassociated alpha": encode_tiff(np.dstack([GREY] * 3 + [GREY[::-1]]), photometric="rgb", extrasamples=[2]),
    "palette tiff": encode_image(make_reversed_palette_image(), "TIFF"),
    "cmyk tiff": encode_image(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
    "ycbcr tiff": encode_image(Image.fromarray(GREY).convert("YCbCr"), "TIFF"),
    "tiled tiff": encode_tiff(GREY, tile=(32, 48)),
    "bigtiff": encode_tiff(GREY, bigtiff=True),
    "rgba bmp": cv2.imencode(".bmp", np.dstack([GREY] * 3 + [GREY[::-1]]))[1].tobytes(),
    "rgb bmp": encode_image(np.dstack([GREY] * 3), "BMP"),
    **{name: encode_tiff(GREY, compression=name) for name in ("lzma", "zstd", "lzw", "packbits")},
}


@pytest.mark.parametrize("variant", LOSSLESS_FILES)
def test_read_image_is_identical_across_lossless_formats(variant, write_file):
    path = write_file(LOSSLESS_FILES[variant])
    image = read_image(path)
    assert image.dtype == np.float32
    assert_array_equal(image, GREY / np.float32(255))
    assert_array_equal(decode_image(path, ReadOptions()).pixels, GREY)
    assert_array_equal(HOG().transform([path]), HOG().transform([GREY]))


def test_read_image_computes_same_luma_across_formats(write_file):
    colour = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
    greys = [
        read_image(write_file(encode_image(colour, variant, lossless=True)))
        for variant in ("PNG", "BMP", "TIFF", "WEBP")
    ]
    assert_allclose(greys[0], colour @ [0.299, 0.587, 0.114] / 255, atol=0.51 / 255)
    assert all(np.array_equal(grey, greys[0]) for grey in greys)


@pytest.mark.parametrize(
    "data",
    [
        encode_image(GREY_16BIT, "PNG"),
        encode_tiff(GREY_16BIT),
        cv2.imencode(".png", np.dstack([GREY_16BIT] * 3))[1].tobytes(),
    ],
    ids=["png", "tiff", "rgb png"],
)
def test_read_image_preserves_16_bit_values(data, write_file):
    assert_array_equal(read_image(write_file(data)), GREY_16BIT / np.float32(65535))


def test_read_image_scales_by_bits_parameter(write_file):
    path = write_file(encode_image(GREY_16BIT >> 4, "PNG"))
    assert_array_equal(read_image(path), (GREY_16BIT >> 4) / np.float32(65535))
    assert_array_equal(read_image(path, bits=12), (GREY_16BIT >> 4) / np.float32(4095))
    assert decode_image(path, ReadOptions(bits=12)).decoding == "PNG, 12 bits"
    assert_allclose(HOG().transform([path]), HOG().transform([read_image(path, bits=12)]), atol=1e-4)
    with pytest.raises(ImageError, match="1023 for `bits=10`"):
        read_image(path, bits=10)


def test_read_image_scales_float_and_signed_tiff(write_file):
    for dtype in (np.float16, np.float64):
        assert_allclose(read_image(encode_tiff((GREY / 255).astype(dtype))), GREY / 255, atol=np.finfo(np.float16).eps)
    assert_array_equal(read_image(write_file(encode_tiff(GREY / np.float32(255)))), GREY / np.float32(255))
    assert_allclose(
        read_image(write_file(encode_tiff(GREY.astype(np.int16) - 99))), (GREY - GREY.min()) / np.ptp(GREY), atol=1e-7
    )
    with pytest.raises(ImageError, match="NaN"):
        read_image(write_file(encode_tiff(np.full((9, 9), np.nan, np.float32))))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_read_image_decodes_jpeg_colour_modes(mode, write_file):
    data = encode_image(Image.fromarray(GREY).convert(mode), "JPEG", quality=98, progressive=mode == "RGB")
    assert np.abs(read_image(write_file(data)) - GREY / 255).mean() < 0.01


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_decode_image_matches_opencv_for_jpeg(mode):
    channels = np.dstack([GREY, GREY[::-1], GREY[:, ::-1], GREY[::-1, ::-1]])[..., : len(mode)]
    data = encode_image(Image.frombytes(mode, GREY.shape[::-1], channels.tobytes()), "JPEG")
    assert_array_equal(decode_image(data, ReadOptions()).pixels, cv2.imdecode(np.frombuffer(data, np.uint8), 0))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "YCbCr"])
def test_read_image_applies_exif_orientation(image_format, orientation):
    image = Image.fromarray(GREY)
    image.getexif()[0x0112] = orientation
    upright, exif = np.asarray(ImageOps.exif_transpose(image)), image.getexif()
    if image_format == "YCbCr":
        image, image_format = image.convert("YCbCr"), "TIFF"
    data = encode_image(
        image, image_format, exif=exif, lossless=True, **{"quality": 100} if image_format == "JPEG" else {}
    )
    loaded = Image.open(io.BytesIO(data))
    if image.mode == "L":
        loaded.load()
    for source in (data, loaded):
        assert_allclose(read_image(source), upright / 255, atol=0.01)
    assert_allclose(read_image(data, exif=False), GREY / 255, atol=0.01)


def test_read_image_ignores_tiff_thumbnail():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as file:
        file.write(GREY[::8, ::8], subfiletype=1)
        file.write(GREY, compression="lzw")
    assert_array_equal(read_image(buffer), GREY / np.float32(255))


@pytest.mark.parametrize("compression", ["zlib", "lzw", "packbits", "zstd", "lzma", "jpeg"])
def test_read_image_rejects_tiff_with_zeroed_strips(compression):
    data = encode_tiff(load_xray(), compression=compression, rowsperstrip=64)
    with pytest.raises(ImageError, match="corrupt"):
        read_image(data[: len(data) // 3].ljust(len(data), b"\0"))


def test_read_image_reports_valid_unsupported_tiff_as_unsupported():
    for data in (encode_tiff(np.dstack([GREY] * 3), photometric="cielab"), encode_tiff(GREY.astype(np.complex64))):
        with pytest.raises(ImageError, match="not supported"):
            read_image(data)


@pytest.mark.parametrize(
    "variant", ["png", "palette", "16 bits", "rgba", "grey and alpha", "tiff", "palette tiff", "webp"]
)
def test_read_image_is_identical_across_source_types(variant, write_file):
    data = LOSSLESS_FILES[variant]
    with open(write_file(data), "rb") as file, Image.open(write_file(data, "copy")) as opened:
        file.seek(5)
        loaded = Image.open(io.BytesIO(data)).copy()
        for source in 2 * (data, bytearray(data), memoryview(data), io.BytesIO(data), file, opened, loaded):
            assert_array_equal(read_image(source), GREY / np.float32(255))
        assert file.tell() == 5


def test_read_image_preserves_16_bit_colour_of_unloaded_pil_image():
    assert_array_equal(
        read_image(Image.open(io.BytesIO(encode_png(np.dstack([GREY_16BIT] * 3))))), GREY_16BIT / np.float32(65535)
    )


def test_decode_image_reads_tar_members_concurrently(write_file, tmp_path):
    with tarfile.open(tmp_path / "images.tar.gz", "w:gz") as archive:
        for index in range(40):
            archive.add(write_file(encode_image(GREY + index, "PNG")), str(index))
    with tarfile.open(tmp_path / "images.tar.gz") as archive, ThreadPoolExecutor(4) as pool:
        images = pool.map(decode_image, [archive.extractfile(member) for member in archive], [ReadOptions()] * 40)
        assert_array_equal([image.pixels for image in images], [GREY + index for index in range(40)])


def test_decode_image_preserves_array_values():
    for array in (GREY_16BIT, GREY - 500.0, GREY[None], np.ma.array(GREY), GREY.tolist(), GREY * np.uint16(257)):
        image = decode_image(array, ReadOptions(bits=10))
        assert image.decoding == "array"
        assert_array_equal(image.pixels, np.squeeze(array))


def test_read_image_rejects_invalid_sources(write_file):
    with (
        open(write_file(LOSSLESS_FILES["png"]), "rb") as closed,
        Image.open(write_file(LOSSLESS_FILES["png"], "copy")) as unread,
    ):
        pass
    for source, message in [
        (np.dstack([GREY] * 3), r"\(90, 120, 3\)"),
        (GREY[..., None], r"\(90, 120, 1\)"),
        (np.ma.masked_less(GREY, 100), "masked"),
        (None, "NoneType"),
        (io.StringIO("image"), "mode 'rb'"),
        (closed, r"an image é\.png: .*is closed"),
        (unread, "closed before it was read"),
        (b"image.png", "<bytes>: .*not a PNG"),
    ]:
        with pytest.raises(ImageError, match=message):
            read_image(source)


def test_read_image_imports_only_required_decoders(write_file):
    code = "import sys, fastcxr; [fastcxr.read_image(path) for path in sys.argv[1:]]; print(*sys.modules)"
    files = write_file(LOSSLESS_FILES["rgb"]), write_file(encode_image(GREY, "JPEG"), "image.jpg")
    loaded = subprocess.check_output([sys.executable, "-c", code, *files], text=True).split()
    assert not set(loaded) & {"cv2", "PIL", "tifffile", "pydicom", "scipy", "sklearn"}


def test_read_image_decodes_12_bit_jpeg():
    data = imagecodecs.jpeg8_encode(GREY_16BIT >> 4, 100, bitspersample=12)
    assert_allclose(read_image(data, bits=12), (GREY_16BIT >> 4) / 4095, atol=1e-3)


@pytest.mark.parametrize("kept_fraction", [0.02, 0.5, 0.97])
@pytest.mark.parametrize(
    "variant", ["png", "rgb", "16 bits", "bmp", "rgb bmp", "lzw", "webp", "tiff", "jpeg", "progressive"]
)
def test_read_image_rejects_truncated_file(variant, kept_fraction, write_file):
    data = LOSSLESS_FILES.get(variant) or encode_image(GREY, "JPEG", progressive=variant == "progressive")
    with pytest.raises(ImageError, match=r"an image é\.png: .*truncated"):
        read_image(write_file(data[: max(20, int(len(data) * kept_fraction))]))


def test_decode_image_rejects_png_with_flipped_bit(write_file):
    data = bytearray(encode_image(GREY, "PNG", compress_level=0))
    data[len(data) // 2] ^= 1
    with pytest.raises(ImageError, match="corrupt"):
        decode_image(write_file(data), ReadOptions())


def test_read_image_rejects_missing_jpeg_data_but_accepts_extraneous_bytes(write_file):
    data = encode_image(load_xray(), "JPEG")
    with pytest.raises(ImageError, match="truncated"):
        read_image(write_file(data[: len(data) // 2] + b"\xff\xd9"))
    for extra_bytes in (b"", b"extra bytes"):  # libjpeg reports only its first warning
        padded = data[:20] + extra_bytes + data[20:]
        assert_array_equal(read_image(padded), read_image(data))
        with pytest.raises(ImageError, match="corrupt"):
            read_image(padded[:1000] + padded[2000:])
    assert_array_equal(read_image(write_file(data[:-2] + b"spare bytes here\xff\xd9")), read_image(write_file(data)))


def test_read_image_rejects_non_image_and_multi_frame_files(write_file, tmp_path):
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - GREY)]}
    for data, message in [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a PNG, JPEG"),
        (encode_image(GREY, "TIFF", **frames), "2 frames"),
        (encode_tiff(np.stack([GREY] * 5), photometric="minisblack", planarconfig="separate"), "5 frames"),
        (encode_image(GREY, "PNG", **frames), "animation"),
    ]:
        with pytest.raises(ImageError, match=message):
            read_image(write_file(data))
    with pytest.raises(ImageError, match="is a directory"):
        read_image(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        read_image(tmp_path / "absent.png")


def encode_with_declared_size(side_length, image_format):
    """Return a small file whose header declares a width and height of `side_length` pixels."""
    data, (rows, columns) = encode_image(GREY, image_format, lossless=True), GREY.shape
    if image_format == "PNG":
        header = b"IHDR" + struct.pack(">IIBBBBB", side_length, side_length, 8, 0, 0, 0, 0)
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    pack_size = {
        "JPEG": lambda rows, columns: struct.pack(">HH", rows, columns),
        "BMP": lambda rows, columns: struct.pack("<II", columns, rows),
        "TIFF": lambda rows, columns: struct.pack("<IHHII", columns, 257, 4, 1, rows),
        "WebP": lambda rows, columns: struct.pack("<BI", 0x2F, columns - 1 | rows - 1 << 14),
    }[image_format]
    return data.replace(pack_size(rows, columns), pack_size(side_length, side_length), 1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_length", [13_000, 16_000])  # below and above Pillow's limit
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP", "TIFF", "WebP"])
def test_read_image_rejects_declared_size_above_limit(write_file, image_format, side_length):
    with pytest.raises(ImageError, match="150,000,000"):
        read_image(write_file(encode_with_declared_size(side_length, image_format)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("image_format", "side_length"), [("PNG", 60_000), ("JPEG", 60_000), ("TIFF", 60_000)])
def test_read_image_reports_declared_size_above_limit(write_file, image_format, side_length):
    with pytest.raises(ImageError, match=f"{side_length:,} × {side_length:,}"):
        read_image(write_file(encode_with_declared_size(side_length, image_format)))


@pytest.mark.real_data
def test_read_image_matches_pillow_for_published_files():
    for path in [
        *(DATA_DIRECTORY / "originals" / "cohen").iterdir(),
        *(DATA_DIRECTORY / "originals" / "nih").iterdir(),
    ]:
        with Image.open(path) as image:
            assert np.abs(read_image(path) * 255 - image.convert("L")).mean() < 0.5, path.name


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize("columns", [1, 2, 3, 67])
def test_read_image_decodes_padded_bmp_in_both_row_orders(mode, columns):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, columns, 3), dtype=np.uint8)).convert(mode)
    expected, bottom_up = read_image(encode_image(image, "PNG")), encode_image(image, "BMP")
    assert_array_equal(read_image(bottom_up), expected)
    assert_array_equal(read_image(bottom_up[:22] + struct.pack("<i", -5) + bottom_up[26:]), expected[::-1])


@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 32}, {"tile": (32, 32)}])
@pytest.mark.parametrize("colour_space", ["grey", "rgb", "ycbcr"])
def test_read_image_matches_tifffile_for_jpeg_compression(colour_space, layout):
    pixels = GREY if colour_space == "grey" else np.dstack([GREY, GREY[::-1], GREY // 2])
    options = (
        {} if colour_space == "grey" else {"photometric": "rgb", "compressionargs": {"outcolorspace": colour_space}}
    )
    files = [
        encode_tiff(pixels, compression="jpeg", **options, **layout),
        encode_image(pixels, "TIFF", compression="jpeg"),
    ]
    for data in files:
        assert_array_equal(read_image(data), read_image(encode_image(tifffile.imread(io.BytesIO(data)), "PNG")))
