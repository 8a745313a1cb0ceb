"""The names and the pixels of the images that each image type derives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.kernels import internal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.pyradiomics.preprocessing import PreparedRegion
    from fastcxr.features.pyradiomics.settings import Settings

_MIN_LOG_SIDE_LENGTH = 4
_MAX_TABLE_LENGTH = 2**16


class DerivedImage(NamedTuple):
    """The part of a filtered image in the region's bounding box."""

    pixels: NDArray[Any]
    sorted_values: NDArray[np.floating] | None = None  # of the region, if they are known without sorting


def _compute_square(values: NDArray[np.float64], max_magnitude: float) -> NDArray[np.float64]:
    return np.square(1 / math.sqrt(max_magnitude) * values)


def _compute_square_root(values: NDArray[np.float64], max_magnitude: float) -> NDArray[np.float64]:
    return np.copysign(np.sqrt(np.abs(values) * max_magnitude), values)


def _compute_logarithm(values: NDArray[np.float64], max_magnitude: float) -> NDArray[np.float64]:
    return np.copysign(np.log(np.abs(values) + 1), values) * (max_magnitude / np.log(max_magnitude + 1))


def _compute_exponential(values: NDArray[np.float64], max_magnitude: float) -> NDArray[np.float64]:
    return np.exp(np.log(max_magnitude) / max_magnitude * values)


# Each maps the largest magnitude in the whole image to itself.
_INTENSITY_MAPS: dict[str, Callable[[NDArray[np.float64], float], NDArray[np.float64]]] = {
    "Square": _compute_square,
    "SquareRoot": _compute_square_root,
    "Logarithm": _compute_logarithm,
    "Exponential": _compute_exponential,
}


def list_filter_axes(settings: Settings, slice_axis: int | None) -> list[int | None]:
    """Return the axes that `force2D` leaves, last first: 0 for rows, 1 for columns, and None for `slice_axis`."""
    axes: list[int | None] = [0, 1]
    if slice_axis is not None:
        axes.insert(slice_axis, None)
    if settings.forces_2d and settings.forced_axis < len(axes):
        del axes[settings.forced_axis]
    return axes[::-1]


def list_image_names(image_type: str, settings: Settings, slice_axis: int | None) -> list[str]:
    """Return the prefixes of the feature names, one for each image that `ImageDeriver.iterate_images` yields."""
    if image_type == "LoG":
        return [f"log-sigma-{str(sigma).replace('.', '-')}-mm-3D" for sigma in _list_sigmas(settings, slice_axis)]
    if image_type == "Wavelet":
        approximation, *details = map("".join, product("LH", repeat=len(list_filter_axes(settings, slice_axis))))
        prefixes = ["wavelet", *(f"wavelet{level}" for level in range(2, settings.wavelet_level_count + 1))]
        return [*(f"{prefix}-{band}" for prefix in prefixes for band in details), f"{prefixes[-1]}-{approximation}"]
    return ["lbp-2D" if image_type == "LBP2D" else image_type.lower()]


def _list_sigmas(settings: Settings, slice_axis: int | None) -> list[float]:
    """A volume of one slice has none, because ITK's filter needs four pixels along every axis."""
    return list(dict.fromkeys(settings.sigmas)) if slice_axis is None else []


class ImageDeriver:
    """Computes the derived images of one region."""

    def __init__(self, region: PreparedRegion) -> None:
        self.pixels, self.grid, self.box = region.image.values, region.image.grid, region.box
        self.mask = np.ascontiguousarray(region.intensity_mask[region.box])

    def iterate_images(self, image_type: str, settings: Settings) -> Iterator[DerivedImage | None]:
        """Yield the images of `image_type`, or None for a LoG whose sigma is too large, which pyradiomics omits."""
        spacing = self.grid.plane_spacing
        if image_type == "Original":
            yield DerivedImage(self.pixels[self.box], self._sort_integer_values())
        elif image_type == "Wavelet":
            yield from self._iterate_wavelet_images(settings)
        elif image_type == "LoG":
            for sigma in _list_sigmas(settings, self.grid.slice_axis):
                min_shape = np.maximum(np.ceil(np.divide(sigma, spacing)) + 1, _MIN_LOG_SIDE_LENGTH)
                if np.less(self.pixels.shape, min_shape).any():
                    yield None
                else:
                    yield DerivedImage(internal.compute_laplacian_of_gaussian(self.pixels, self.box, sigma, spacing))
        elif image_type == "Gradient":
            spacing = spacing if settings.gradient_uses_spacing else (1, 1)
            yield DerivedImage(internal.compute_gradient_magnitude(self.pixels, self.box, spacing))
        elif image_type == "LBP2D":
            yield self._compute_lbp_image(settings)
        else:
            yield self._map_intensities(image_type)

    @cached_property
    def _value_range(self) -> tuple[float, float]:
        return self.pixels.min().item(), self.pixels.max().item()

    @cached_property
    def _table_indices(self) -> NDArray[np.intp]:
        return np.subtract(self.pixels[self.box], int(self._value_range[0]), dtype=np.intp)

    @cached_property
    def _histogram(self) -> tuple[NDArray[np.float64], NDArray[np.intp]] | None:
        """Each integer in the image's range and its count in the region, or None if a table would not save time."""
        low, high = self._value_range
        if not np.can_cast(self.pixels.dtype, np.intp) or high - low >= min(_MAX_TABLE_LENGTH, self.mask.size):
            return None
        values = np.arange(low, high + 1).astype(np.float64)
        return values, np.bincount(self._table_indices[self.mask], minlength=len(values))

    def _sort_integer_values(self) -> NDArray[np.floating] | None:
        if self._histogram is None:
            return None
        values, counts = self._histogram
        is_exact_in_float32 = np.can_cast(self.pixels.dtype, np.float32)
        return np.repeat(values.astype(np.float32) if is_exact_in_float32 else values.astype(np.float64), counts)

    def _map_intensities(self, image_type: str) -> DerivedImage:
        max_magnitude = float(max(map(abs, self._value_range)))
        if not max_magnitude:
            raise ImageError(f"All pixels are 0, so the image type {image_type} is undefined. Exclude the image.")
        if self._histogram is None:
            return DerivedImage(_INTENSITY_MAPS[image_type](self.pixels[self.box].astype(np.float64), max_magnitude))
        values, counts = self._histogram
        table = _INTENSITY_MAPS[image_type](values, max_magnitude)
        order = table.argsort()
        return DerivedImage(table.take(self._table_indices, mode="wrap"), table[order].repeat(counts[order]))

    def _iterate_wavelet_images(self, settings: Settings) -> Iterator[DerivedImage]:
        filters = _load_wavelet_filters(settings.wavelet, np.float32 if self.pixels.dtype == np.float32 else np.float64)
        axes = list_filter_axes(settings, self.grid.slice_axis)
        level_count = settings.wavelet_start + settings.wavelet_level_count
        for level, bands in enumerate(
            internal.iterate_wavelet_bands(self.pixels, self.box, filters, axes, level_count)
        ):
            if level >= settings.wavelet_start:
                yield from map(DerivedImage, bands[1:])
        yield DerivedImage(bands[0])

    def _compute_lbp_image(self, settings: Settings) -> DerivedImage:
        slice_axis, parameters = (
            self.grid.slice_axis,
            (settings.lbp_point_count, settings.lbp_radius, settings.lbp_method),
        )
        if slice_axis not in (None, settings.forced_axis):
            raise ImageError(
                f"LBP2D needs force2Ddimension={slice_axis}, the axis along which the image has one slice."
            )
        if slice_axis == 2:  # pyradiomics swaps that axis with the first, which transposes the slice
            codes = internal.compute_exact_lbp(self.pixels.T, (self.box[1], self.box[0]), *parameters).T
        else:
            codes = internal.compute_exact_lbp(self.pixels, self.box, *parameters)
        # The codes of a slice of float32 are binned in that precision.
        return DerivedImage(
            codes.astype(np.float32) if slice_axis is not None and self.pixels.dtype == np.float32 else codes
        )


@lru_cache(maxsize=16)
def _load_wavelet_filters(name: str, dtype: type[np.floating]) -> NDArray[np.floating]:
    """Return the low-pass and the high-pass taps. They are measured, as those of float32 are not simply rounded."""
    import pywt

    tap_count = pywt.Wavelet(name).dec_len
    impulse = np.zeros(2 * tap_count, dtype)
    impulse[tap_count // 2] = 1
    return np.array(pywt.swt(impulse, name, 1)[0])[:, :tap_count]
