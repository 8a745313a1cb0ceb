"""Converts an image source to a `PreparedImage`: decoding, lung alignment, resizing and intensity rescaling."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import xxhash

from fastcxr import kernels
from fastcxr._utils.optional_types import is_instance
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import StrPath
from fastcxr.anatomy.finder import (
    DEFAULT_WEIGHTS,
    NON_FINITE_PIXELS_MESSAGE,
    Lungs,
    compute_lung_geometries,
    fill_polygons,
    validate_pixel_values,
    warp_affine,
)
from fastcxr.anatomy.view import LUNG_WEIGHTS, locate_lungs_and_check_views
from fastcxr.exceptions import ImageError, InputError, ParameterError
from fastcxr.io import filesystem
from fastcxr.io.image.geometry import PixelSpacing
from fastcxr.io.image.types import DECODER_REVISION, DecodedImage, ReadOptions
from fastcxr.io.image.view_check import ViewCheck
from fastcxr.io.mask_matching import read_matching_mask
from fastcxr.io.reader import decode_image
from fastcxr.io.run_length import is_run_length_text, make_missing_convention_error, split_mask_column
from fastcxr.io.sources import is_file_object, is_path, is_pillow_image
from fastcxr.io.volume.decoder import find_detached_data_path
from fastcxr.kernels.device import DeviceArray
from fastcxr.kernels.internal import STATUS_OK, NativePipeline, SourceImage, make_source_image

if TYPE_CHECKING:
    from numpy.typing import NDArray


Shape = tuple[int, int]
MaskKey = tuple[str, int | None]  # the mask column, and the label value to select from its files
UNDECODED_MASK = -1  # as the label of a MaskKey: the feature decodes the mask itself, from `PreparedImage.source`
# One image: a path, bytes, a binary file, a PIL image, an array, a `SourceWithMasks` or a `PreparedImage`.
Source: TypeAlias = Any
# The `X` of a transformer: an iterable of sources, a NumPy, CuPy or PyTorch stack, or a DataFrame with "path".
ImageCollection: TypeAlias = Any


class View(NamedTuple):
    """The target shape and alignment of one resampled version of an image."""

    shape: Shape | None  # None keeps the native shape
    aligned: bool = False


class SourceWithMasks(NamedTuple):
    """The source of an image, and the sources of its masks by column name."""

    image: Source
    masks: Mapping[str, Source]


class DecodedSource(NamedTuple):
    """A decoded image at its native size, and its masks."""

    image: DecodedImage
    masks: Mapping[MaskKey, NDArray[np.bool_]]
    source: Source


class PreparedImage(NamedTuple):
    """A decoded image with its masks, its lung outline, and one resampled array per requested `View`."""

    pixels: NDArray[Any]
    decoding: str
    prepared: Mapping[View, NDArray[np.float32]]
    masks: Mapping[MaskKey, NDArray[np.bool_]]
    lungs: Lungs | None = None
    pixel_aspect: float = 1.0  # a pixel's height divided by its width
    patient_orientation: int | None = None  # see DecodedImage
    has_ignored_display: bool = False
    spacing: PixelSpacing | None = None  # of `pixels`, in millimetres
    view_check: ViewCheck | None = None
    source: Source = None  # for the features that need the file's own intensities
    exif_orientation: int = 1  # see DecodedImage

    def resample_to_view(self, values: NDArray[Any], view: View, stretch: bool = False) -> NDArray[np.float32]:
        """Resample `values`, an array that covers the whole image at any resolution, to `view`."""
        shape = view.shape or self.pixels.shape
        if not (view.aligned and self.lungs):
            return kernels.resize(values, shape, stretch=stretch, n_threads=1)
        affine = self.lungs.affine
        if values.shape != self.pixels.shape:
            affine = affine * np.divide(values.shape, self.pixels.shape)[::-1, None]
        return warp_affine(values, affine, shape, stretch=stretch)

    def compute_lung_mask(self, view: View) -> NDArray[np.uint8]:
        """Return the lung label mask in `view`: 1 for the patient's right lung, and 2 for the left."""
        assert self.lungs is not None
        shape = view.shape or self.pixels.shape
        unit_outline = self.lungs.aligned_outline if view.aligned else self.lungs.outline / self.pixels.shape[::-1]
        return fill_polygons(unit_outline * shape[::-1], shape)


@dataclass(frozen=True)
class ImageLoader:
    """Decodes an image once and computes the `views`, `masks` and lung outline that its extractors need."""

    options: ReadOptions
    views: Collection[View] = ()
    min_shape: Shape = (1, 1)
    masks: Collection[MaskKey] = ()
    lung_weights: str | None = None  # None skips the lung finder

    def build_sources(self, paths: Sequence[Source], find_files: Callable[[str], Sequence[str]]) -> Sequence[Source]:
        """Return `paths`, paired with their mask files if any are needed. `find_files` resolves a mask column."""
        if not self.masks:
            return paths
        mask_files = {}
        for mask_column, _ in sorted(self.masks, key=str):
            column, convention = split_mask_column(mask_column)
            mask_files[column] = find_files(column)
            if not convention and any(map(is_run_length_text, mask_files[column])):
                raise make_missing_convention_error(column)
        return [
            SourceWithMasks(path, {column: files[row] for column, files in mask_files.items()})
            for row, path in enumerate(paths)
        ]

    def load_image(self, source: Source) -> PreparedImage:
        """Decode and resample `source`. An ImageError states only the cause, and the caller adds the image name."""
        if isinstance(source, PreparedImage):
            return source
        decoded, views = self.decode_source(source), list(dict.fromkeys(self.views))
        native_images = [make_source_image(decoded.image.pixels, decoded.image.pixel_aspect)]
        geometries, [view_check] = self.locate_lungs([decoded.image], native_images)
        [status], [view_arrays] = NativePipeline([], views).run(native_images, geometries)
        if status != STATUS_OK:
            raise ImageError(NON_FINITE_PIXELS_MESSAGE)
        geometry = None if geometries is None else geometries[0]
        return make_prepared_image(decoded, dict(zip(views, view_arrays, strict=True)), geometry, view_check)

    def locate_lungs(
        self, images: Sequence[DecodedImage], native_images: list[SourceImage]
    ) -> tuple[NDArray[np.float64] | None, Sequence[ViewCheck | None]]:
        """Return the lung geometry and the view check of each of `images`. They are None without `lung_weights`."""
        if not self.lung_weights:
            return None, [None] * len(images)
        geometries, view_checks = locate_lungs_and_check_views(images, native_images)
        if self.lung_weights != LUNG_WEIGHTS:
            geometries = compute_lung_geometries(images, native_images, self.lung_weights)
        return geometries, view_checks

    def decode_source(self, source: Source) -> DecodedSource:
        """Decode the image and the masks of `source`, and validate their shapes."""
        image_source, mask_sources = source if isinstance(source, SourceWithMasks) else (source, {})
        decoded = decode_image(image_source, self.options)
        height, width = decoded.pixels.shape
        min_height, min_width = self.min_shape
        if height < min_height or width < min_width:
            hint = f" For small images, use {format_parameter('recipe', 'hog-dcv')} with a smaller cell_size."
            raise ImageError(
                f"The image is too small: it has {height} × {width} pixels, and these features need at least "
                f"{min_height} × {min_width}. Use a larger greyscale version, or exclude it."
                f"{hint if any(view.aligned for view in self.views) else ''}"
            )
        if self.lung_weights:  # an aligned view does not sample every pixel
            validate_pixel_values(decoded.pixels)
        masks, spacing = {}, decoded.spacing
        for mask_column, label in sorted(self.masks, key=str):
            if label == UNDECODED_MASK:
                continue
            mask_source = mask_sources.get(split_mask_column(mask_column)[0])
            mask = read_matching_mask(mask_source, decoded, self.options, mask_column, label)
            masks[mask_column, label] = make_read_only_view(mask.foreground)
            spacing = spacing or mask.spacing
        return DecodedSource(decoded._replace(spacing=spacing) if masks else decoded, masks, source)


def make_prepared_image(
    source: DecodedSource,
    views: Mapping[View, NDArray[np.float32]],
    geometry: NDArray[np.float64] | None,
    view_check: ViewCheck | None,
) -> PreparedImage:
    """Combine `source` with its `views`, which become read-only, and its lung `geometry` and `view_check`."""
    image = source.image
    for pixels in views.values():
        pixels.setflags(write=False)
    return PreparedImage(
        make_read_only_view(image.pixels),
        image.decoding,
        views,
        source.masks,
        None if geometry is None else Lungs.from_geometry(geometry, image),
        image.pixel_aspect,
        image.patient_orientation,
        image.has_ignored_display,
        image.spacing,
        view_check=view_check,
        source=source.source,
        exif_orientation=image.exif_orientation,
    )


@dataclass(frozen=True)
class LazySequence(Sequence[Any]):
    """A sequence that computes `load_item(keys[index])` on each access."""

    load_item: Callable[[Any], Any]
    keys: Sequence[Any] | NDArray[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        return self.load_item(self.keys[index])


def make_read_only_view(image: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view of `image`, which extractors can share. `image` itself stays writable."""
    view = image.view()
    view.flags.writeable = False
    return view


def resolve_lung_weights(value: object, parameter_name: str) -> str | None:
    """Return the weights name for a `value` of `align` or `mask`. "lungs" selects `DEFAULT_WEIGHTS`."""
    if value is None or (name := str(value).lower()) == "none":
        return None
    if not name.startswith("lungs"):
        raise ParameterError(f"{parameter_name} must be 'lungs' or None, not {value!r}.")
    return DEFAULT_WEIGHTS if name == "lungs" else name


@runtime_checkable
class _NDimensional(Protocol):
    @property
    def ndim(self) -> int: ...


@runtime_checkable
class _LabelledArray(Protocol):
    """A pandas or xarray container, which is indexed by label and not by position."""

    def to_numpy(self) -> NDArray[Any]: ...


def to_source_sequence(X: ImageCollection) -> Sequence[Source]:
    """Validate the transformer input `X`, and return it as a sequence of sources indexed by position."""
    if is_path(X) or isinstance(X, bytes) or is_file_object(X) or is_pillow_image(X):
        raise InputError(
            f"X must be a collection of images, not a single {type(X).__name__}. Put the image in a list, or pass "
            "load_dataset(...).paths."
        )
    if is_dataframe(X) and "path" in X and X.shape[1] > 1:
        return [SourceWithMasks(row["path"], row) for row in X.to_dict("records")]
    if not isinstance(X, _NDimensional):
        return X if isinstance(X, Sequence) else list(X)

    images: ImageCollection = X.to_numpy() if isinstance(X, _LabelledArray) else X
    images = drop_channel_axis(images.detach() if is_instance(images, "torch", "Tensor") else images)
    if images.ndim == 2 and images.shape[1] == 1 and _has_source_dtype(images):
        images = images[:, 0]
    is_source_vector = images.ndim == 1 and (_has_source_dtype(images) or not len(images))
    if images.ndim != 3 and not is_source_vector:
        raise InputError(
            "X must contain paths, or be a greyscale stack of shape (images, rows, columns) or "
            f"(images, 1, rows, columns), not an array of shape {tuple(images.shape)}. Put a single image in a list, "
            "and convert colour to greyscale."
        )
    return images


def drop_channel_axis(stack: DeviceArray) -> DeviceArray:
    """Return `stack` without its channel axis if its shape is (images, 1, rows, columns)."""
    return stack[:, 0] if stack.ndim == 4 and stack.shape[1] == 1 else stack


def _has_source_dtype(array: DeviceArray) -> bool:
    """Return whether `array` has an object or string dtype, and so contains sources instead of pixels."""
    return getattr(array.dtype, "kind", "f") in "OUT"


def is_dataframe(X: object) -> bool:
    """Return whether `X` is a pandas DataFrame, without importing pandas."""
    return is_instance(X, "pandas", "DataFrame")


def get_image_source(source: Source) -> Source:
    """Return `source` without its masks."""
    return source.image if isinstance(source, SourceWithMasks) else source


def read_source_stats(source: Source) -> str:
    """Return the file stats of the image and the masks of `source`, separated by "|"."""
    image_stat = _read_file_stat(image) if is_path(image := get_image_source(source)) else ""
    stats = [image_stat and image_stat + DECODER_REVISION]
    # The other values of a DataFrame's row may be links, which must cause no request.
    if isinstance(source, SourceWithMasks) and "path" not in source.masks:
        stats += map(_read_mask_stat, source.masks.values())
    return "|".join(stats)


def _read_mask_stat(source: Source) -> str:
    if is_run_length_text(source):
        return xxhash.xxh3_64_hexdigest(source.encode())
    return _read_file_stat(source) if is_path(source) else ""


def _read_file_stat(path: StrPath) -> str:
    """Return the file stat of `path`, followed by that of the data file if `path` is a detached header."""
    file_stat = filesystem.get_file_stat(path)
    if file_stat and (data_path := find_detached_data_path(path)):
        return f"{file_stat} {filesystem.get_file_stat(data_path)}"
    return file_stat


def are_files_unchanged_or_missing(stored_stats: str, current_stats: str) -> bool:
    """Return whether each file that still exists has the same stat in both results of `read_source_stats`."""
    stat_pairs = zip_longest(stored_stats.split("|"), current_stats.split("|"))
    return all(current in ("", stored) for stored, current in stat_pairs)
