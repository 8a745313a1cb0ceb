"""Decodes BMP, GIF, WebP and PNG of fewer than 8 bits, and extracts the samples of PIL images."""

from __future__ import annotations

import io
from importlib import import_module
from typing import TYPE_CHECKING, cast

import imagecodecs
import numpy as np
from PIL import Image

from fastcxr.exceptions import ImageError
from fastcxr.io.image.geometry import convert_density_to_aspect
from fastcxr.io.image.samples import Samples, parse_exif_orientation
from fastcxr.io.image.types import CorruptDataError, validate_frame_count, validate_image_size
from fastcxr.kernels.internal import MAX_PIXELS, to_grey

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_PLUGIN_NAMES = {"PNG": "Png", "BMP": "Bmp", "GIF": "Gif", "WebP": "WebP"}
_ALL_PALETTE_INDICES = {"P": bytes(range(256)), "PA": b"".join(bytes([index, 255]) for index in range(256))}
_MODE_CONVERSIONS = {"1": "L", "La": "LA", "RGBX": "RGB", "CMYK": "RGB", "YCbCr": "RGB", "HSV": "RGB", "LAB": "RGB"}


def open_image(data: bytes, image_format: str) -> ImageFile:
    """Parse and validate the header of `data`, without `Image.open`, whose size limit differs from MAX_PIXELS."""
    plugin_name = _PLUGIN_NAMES[image_format]
    image_class = getattr(import_module(f"PIL.{plugin_name}ImagePlugin"), f"{plugin_name}ImageFile")
    try:
        image: ImageFile = image_class(io.BytesIO(data))
    except Image.DecompressionBombError:  # some plugins raise this before the size is available
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise ImageError(f"The pixel count exceeds the limit of {limit:,}. Downscale the image.") from None
    validate_image_size(image.height, image.width)
    validate_frame_count(getattr(image, "n_frames", 1), image_format)
    return image


def decode_webp(data: bytes) -> Samples:
    header = open_image(data, "WebP")
    return Samples(imagecodecs.webp_decode(data), None, parse_exif_orientation(header.info.get("exif", b"")))


def decode_gif(data: bytes) -> Samples:
    """Return the samples of the GIF file `data`. Writers renumber a grey palette, so it is replaced by its values."""
    samples = extract_samples(open_image(data, "GIF"))
    if samples.palette is None:
        return samples
    used_colours = samples.palette[np.flatnonzero(np.bincount(samples.values.ravel()))]
    is_grey = (used_colours[:, :3] == used_colours[:, :1]).all() and (used_colours[:, 3] == 255).all()
    return Samples(samples.palette[:, 0][samples.values]) if is_grey and used_colours[:, 0].any() else samples


def decode_bmp(data: bytes, as_grey: bool) -> Samples:
    """Return the samples of the BMP file `data`. With `as_grey`, colour may already be converted to one channel."""
    image = open_image(data, "BMP")
    _, _, pixel_offset, decoder_arguments = image.tile[0]
    raw_mode, stride, row_step = cast("tuple[str, int, int]", decoder_arguments)
    if image.mode == "P":  # a BMP palette has no alpha, so the raw BGR entries can be used without conversion
        assert image.palette is not None
        entries = np.frombuffer(bytes(image.palette.palette), np.uint8).reshape(-1, len(image.palette.rawmode or ""))
        return Samples(np.atleast_3d(np.asarray(image)), entries[:, 2::-1], pixel_aspect=_get_pixel_aspect(image))
    if not (as_grey and raw_mode in ("BGR", "BGRA", "BGRX")):
        return extract_samples(image)
    # Use a view of the uncompressed pixels, which Pillow would copy three times.
    rows, columns, channels = image.height, image.width, len(raw_mode)
    required_size = pixel_offset + (rows - 1) * stride + columns * channels
    if required_size > len(data):
        raise CorruptDataError(f"The file has {len(data):,} bytes, but its header requires {required_size:,}")
    colours = np.ndarray((rows, columns, channels), np.uint8, data, pixel_offset, (stride, channels, 1))
    return Samples(to_grey(colours[::row_step], blue_first=True)[..., None], pixel_aspect=_get_pixel_aspect(image))


def extract_samples(image: Image.Image) -> Samples:
    """Load `image`, and return its samples as grey values, RGB or palette indices, with optional alpha."""
    validate_image_size(image.height, image.width)
    image.load()
    orientation = parse_exif_orientation(image.info.get("exif", b""))
    palette = None
    if image.mode in ("P", "PA"):
        # Pillow stores palette transparency in several ways. Converting all 256 indices to RGBA handles each.
        entries = image.crop((0, 0, 256, 1))
        entries.frombytes(_ALL_PALETTE_INDICES[image.mode])
        palette = np.asarray(entries.convert("RGBA"))[0]
    elif image.mode in _MODE_CONVERSIONS:
        image = image.convert(_MODE_CONVERSIONS[image.mode])
    return Samples(np.atleast_3d(np.asarray(image)), palette, orientation, pixel_aspect=_get_pixel_aspect(image))


def _get_pixel_aspect(image: Image.Image) -> float:
    # Pillow's key depends on the format, and on whether the file declares a unit.
    densities = (image.info[key] for key in ("jfif_density", "dpi", "aspect", "resolution") if key in image.info)
    return convert_density_to_aspect(*next(densities, (1, 1)))
