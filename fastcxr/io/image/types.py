"""The decoded image, its read options and per-image record, and the validation that all decoders share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.validation import validate_choice, validate_int
from fastcxr.exceptions import ImageError, InputError
from fastcxr.io.image.geometry import PixelSpacing, apply_orientation, is_transposed, orient_spacing
from fastcxr.io.image.view_check import ViewCheck, ViewStatus
from fastcxr.kernels.internal import check_pixel_count, to_float

if TYPE_CHECKING:
    from numpy.typing import NDArray

VOI_CHOICES = ("auto", "window", "none")
# Appended to the file stat that a store records for each image. Change it whenever some file decodes differently:
# resuming or updating an older store then compares fingerprints, and recomputes the rows that differ.
DECODER_REVISION = " d2"


class CorruptDataError(Exception):
    """A decoder detected corrupt data. The message must not contain patient identifiers."""


@contextmanager
def translate_decoder_errors(image_format: str) -> Iterator[None]:
    """Re-raise decoder exceptions as ImageError, omitting third-party text, which may contain patient identifiers."""
    try:
        yield
    except (ImageError, MemoryError, ImportError, NameError):
        raise
    except NotImplementedError as error:
        raise ImageError(
            f"The {image_format} encoding is not supported. Save the image uncompressed, or as PNG."
        ) from error
    except Exception as error:
        cause = error if isinstance(error, CorruptDataError) else type(error).__name__
        raise ImageError(
            f"The {image_format} data is truncated or corrupt ({cause}). Copy the file again from its source."
        ) from error


def validate_image_size(rows: int, columns: int) -> None:
    try:
        check_pixel_count(rows, columns)
    except InputError as error:
        raise ImageError(str(error)) from None


def validate_frame_count(frame_count: int, image_format: str) -> None:
    if frame_count > 1:
        raise ImageError(
            f"The {image_format} file contains {frame_count} frames, but only single-frame files are supported. "
            "Save one frame as a separate file."
        )


@dataclass(frozen=True)
class ReadOptions:
    """The decoding parameters, which `read_image` documents."""

    bits: int | None = None
    exif: bool = True
    voi: str = "auto"
    window: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "voi", validate_choice(self.voi, "voi", VOI_CHOICES))
        validate_int(self.window, "window", min_value=0)
        if self.bits is not None:
            validate_int(self.bits, "bits", min_value=8, max_value=16)


class DecodedImage(NamedTuple):
    """A greyscale image in its smallest sufficient dtype, with values from 0 to `white` and bone bright."""

    pixels: NDArray[Any]
    white: float
    decoding: str  # the format, and the rules that were applied
    pixel_aspect: float = 1.0  # a pixel's height divided by its width
    patient_orientation: int | None = None  # the EXIF code that was applied for DICOM's PatientOrientation
    has_ignored_display: bool = False  # a DICOM window or lookup table was ignored, as it removes the contrast
    spacing: PixelSpacing | None = None  # None if the file declares no physical spacing
    declared_view: ViewStatus | None = None  # set if a DICOM header rules out a frontal radiograph
    exif_orientation: int = 1  # the code that was applied for a raster file's tag, which some libraries ignore

    def apply_geometry(self, orientation: int, pixel_aspect: float, spacing: PixelSpacing | None) -> DecodedImage:
        """Apply an EXIF `orientation` to the stored pixels, which have the given `pixel_aspect` and `spacing`."""
        spacing = orient_spacing(spacing, orientation)
        pixels = np.ascontiguousarray(apply_orientation(self.pixels, orientation))
        pixel_aspect = 1 / pixel_aspect if is_transposed(orientation) else pixel_aspect
        decoding = self.decoding + ("" if pixel_aspect == 1 else f", pixel aspect {pixel_aspect:.3g}")
        return self._replace(pixels=pixels, decoding=decoding, pixel_aspect=pixel_aspect, spacing=spacing)

    def to_float(self) -> NDArray[np.float32]:
        return to_float(self.pixels, self.white)

    def reduce_bit_depth(self) -> DecodedImage:
        """Convert an 8-bit image that was scaled to 16 bits back to uint8, so that both have the same features."""
        pixels = self.pixels
        if pixels.dtype != np.uint16 or self.white != 65535 or (pixels[len(pixels) // 2] % 257).any():
            return self
        pixels_8bit = pixels.astype(np.uint8)
        return self._replace(pixels=pixels_8bit, white=255) if (pixels_8bit == pixels >> 8).all() else self


class ImageStatus(Enum):
    """Whether an image has features. Code branches on this, never on the text of `ImageRecord.error`."""

    OK = auto()
    PENDING = auto()  # its chunk of the store is not written yet
    MISSING_FILE = auto()
    FAILED = auto()  # unreadable, corrupt, rejected by a feature, or crashed its worker


class ImageRecord(NamedTuple):
    """The processing status and metadata of one image."""

    error: str = ""  # the reason that the image has no features
    fingerprint: str = ""
    decoding: str = ""
    rows: int = 0
    columns: int = 0
    is_constant: bool = False  # all pixels have the same value
    file_stat: str = ""  # the file's size and modification time; empty if it could not be read
    lung_confidence: float | None = None  # None if lung detection did not run
    status: ImageStatus = ImageStatus.OK
    has_ignored_display: bool = False  # see DecodedImage
    view_check: ViewCheck | None = None  # None if lung detection did not run, or the store predates the check
    has_withheld_features: bool = False  # the values of a feature with a validity column are placeholders

    @classmethod
    def from_error(cls, error: str, file_stat: str = "") -> ImageRecord:
        return cls(error, file_stat=file_stat, status=ImageStatus.FAILED)

    @classmethod
    def from_missing_file(cls) -> ImageRecord:
        error = f"The file does not exist. Correct its path, or pass its directory as {format_parameter('root')}."
        return cls(error, status=ImageStatus.MISSING_FILE)

    @classmethod
    def from_pending(cls) -> ImageRecord:
        return cls("not extracted yet", status=ImageStatus.PENDING)


def compute_fingerprint(pixels: NDArray[Any], pixel_aspect: float = 1.0) -> str:
    """Return a hash of `pixels` and `pixel_aspect` that is independent of the platform and the file format."""
    digest = xxhash.xxh3_128(f"{pixels.shape}".encode())
    digest.update(np.ascontiguousarray(pixels).data)
    if pixel_aspect != 1:
        digest.update(f"{pixel_aspect:.3g}".encode())
    return digest.hexdigest()
