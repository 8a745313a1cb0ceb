"""Dispatches to the decoder for PNG, JPEG, TIFF, BMP, GIF or WebP, which is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastcxr.io.image.types import ReadOptions, translate_decoder_errors

if TYPE_CHECKING:
    from fastcxr.io.image.samples import Samples


def decode_raster(data: bytes, image_format: str, options: ReadOptions, as_grey: bool) -> Samples:
    """Return the samples of `data`. With `as_grey`, the decoder may convert colour to grey and drop alpha."""
    with translate_decoder_errors(image_format):
        if image_format == "PNG":
            from fastcxr.io.image.png import decode_png

            return decode_png(data, as_grey)
        if image_format == "JPEG":
            from fastcxr.io.image.jpeg import decode_jpeg

            return decode_jpeg(data, as_grey)
        if image_format == "TIFF":
            from fastcxr.io.image.tiff import decode_tiff

            return decode_tiff(data, options.bits)
        from fastcxr.io.image.pillow import decode_bmp, decode_gif, decode_webp

        if image_format == "GIF":
            return decode_gif(data)
        return decode_bmp(data, as_grey) if image_format == "BMP" else decode_webp(data)
