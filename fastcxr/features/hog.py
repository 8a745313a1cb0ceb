"""Histograms of oriented gradients."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY
from functools import cached_property
from itertools import product
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from fastcxr import kernels
from fastcxr._utils.registration import register_description
from fastcxr._utils.typing import Floats
from fastcxr._utils.validation import validate_int_pair
from fastcxr.exceptions import InputError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.contributions import split_cells
from fastcxr.features.preprocessing import Source
from fastcxr.kernels.device import DeviceArray
from fastcxr.kernels.internal import NativeFeature, compute_stretched_hog, make_hog_feature
from fastcxr.kernels.threads import resolve_thread_count

_KERNEL_DTYPES = (np.uint8, np.uint16, np.float32, np.float64)  # any other dtype would need a copy of the whole stack
_CPU_SECONDS_PER_PIXEL = 1e-9  # with AVX2


@register_description(
    "histograms of oriented gradients, with {bins} bins in cells of {cell_size} pixels",
    references=("hog",),
)
class HOG(Feature):
    """Histograms of oriented gradients, from files, bytes, PIL images, a stack, or a list of arrays of mixed sizes.

    Parameters
    ----------
    cell_size, block_size, block_stride, bins, signed, norm, convention
        As for `fastcxr.kernels.hog`.
    size : int, (rows, columns) or None
        Every image is resized to this shape, then min-max scaled to [0, 1]. None keeps the native size, which must
        then be the same for all images.
    align : "lungs", optional
        Warp each image so that its lung outline matches the mean outline, instead of only resizing it.
    read_options : dict, optional
        Keyword arguments of `fastcxr.read_image`.
    device : {"cpu", "cuda"}
        "cuda" needs the extra `gpu`. Input that is already on a GPU is processed there, and gives CuPy arrays.
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process, and never changes the result.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Notes
    -----
    Departures from the references: Gil et al. never released their HoG, so the defaults reconstruct it: votes are
    interpolated between bins and cells, with Gaussian weights. Their formula for the feature count has no blocks,
    which corresponds to `block_size=1`.

    References
    ----------
    .. [1] Dalal N, Triggs B. Histograms of oriented gradients for human detection. Proc CVPR 2005;1:886-893.
    .. [2] Gil D, Díaz-Chito K, Sánchez C, Hernández-Sabaté A. Early screening of SARS-CoV-2 by intelligent analysis of
       X-ray images. arXiv:2005.13928, 2020.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.HOG(cell_size=16).fit_transform(images).shape
    (4, 20736)
    """

    name = "hog"
    suits = ("dcv", "svm")
    any_size = False

    cell_size: IntOrPair = 16
    _: KW_ONLY
    block_size: IntOrPair = 2
    block_stride: IntOrPair | None = None
    bins: int = 9
    signed: bool = False
    norm: str = "L2-Hys"
    convention: str = "dalal-triggs"
    device: str = "cpu"

    def check(self) -> None:
        super().check()
        self.describe(np.empty((0, *self.shape), dtype=np.float32))  # the kernel validates its parameters

    @property
    def min_shape(self) -> tuple[int, int]:
        cell_height, cell_width = validate_int_pair(self.cell_size, "cell_size")
        block_rows, block_columns = validate_int_pair(self.block_size, "block_size")
        return cell_height * block_rows, cell_width * block_columns

    @property
    def n_features(self) -> int:
        return math.prod(self._compute_output_shape())

    def feature_names(self) -> list[str]:
        outer, inner = "yx" if self.convention.lower() == "skimage" else "xy"
        return [
            f"hog_block_{outer}{block_i}_{inner}{block_j}_cell_{outer}{cell_i}_{inner}{cell_j}_bin{bin_index}"
            for block_i, block_j, cell_i, cell_j, bin_index in product(*map(range, self._compute_output_shape()))
        ]

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        options = self._get_kernel_options()
        return kernels.hog(
            image, self.cell_size, self.convention, block_stride=self.block_stride, **options, n_threads=1
        )

    def get_recorded_parameters(self) -> dict[str, Any]:
        parameters = super().get_recorded_parameters()
        if self.block_stride is None:  # so that the record equals that of a store from before this parameter
            del parameters["block_stride"]
        return parameters

    def get_native_feature(self) -> NativeFeature | None:
        return super().get_native_feature() if self.block_stride is None else None

    @cached_property
    def native_feature(self) -> NativeFeature:
        return make_hog_feature(self.shape, self.cell_size, self.convention, **self._get_kernel_options())

    def _get_kernel_options(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "bins": self.bins, "signed": self.signed, "norm": self.norm}

    def locate_contributions(self, image: NDArray[np.float32], weights: Floats, baseline: Floats) -> Floats:
        """Return the contribution of each pixel of `image`. A cell's total is divided equally among its pixels."""
        blocks = (weights * (self.describe(image) - baseline)).reshape(self._compute_output_shape()).sum(axis=-1)
        if self.convention.lower() != "skimage":
            blocks = blocks.transpose(1, 0, 3, 2)
        cell = validate_int_pair(self.cell_size, "cell_size")
        stride = cell if self.block_stride is None else validate_int_pair(self.block_stride, "block_stride")
        # Cells and strides are whole numbers of units.
        unit = math.gcd(cell[0], stride[0]), math.gcd(cell[1], stride[1])
        cell_units, step = np.floor_divide(cell, unit), np.floor_divide(stride, unit)
        span, block_units = np.subtract(blocks.shape[:2], 1) * step + 1, blocks.shape[2:] * cell_units
        units = np.zeros(span + block_units - 1)
        for y, x in np.ndindex(*block_units):
            cells = blocks[:, :, y // cell_units[0], x // cell_units[1]]
            units[y : y + span[0] : step[0], x : x + span[1] : step[1]] += cells / cell_units.prod()
        pixels = split_cells(units, unit)
        # Leftover pixels at the right and bottom belong to no cell.
        return np.pad(pixels, [(0, image.shape[axis] - pixels.shape[axis]) for axis in (0, 1)])

    def estimate_cpu_seconds(self) -> float:
        return _CPU_SECONDS_PER_PIXEL * math.prod(self.shape)

    def compute_features_on_gpu(self, stack: DeviceArray) -> DeviceArray:
        return self.describe(stack)

    def _transform_sources(self, sources: Sequence[Source]) -> NDArray[np.float32]:
        """Pass a stack that needs no resizing to the kernel in one call. The result equals `BatchExtractor`'s."""
        stack: object = sources
        if self.block_stride is None and self._is_kernel_ready_stack(stack):
            self.get_read_options()  # unused for arrays, but invalid options are still rejected
            parameters = self.cell_size, self.block_size, self.bins, self.convention, self.signed, self.norm
            with suppress(InputError):  # BatchExtractor then reports the cause and the failed images
                return compute_stretched_hog(stack, parameters, resolve_thread_count(self.n_jobs, "n_jobs"))
        return super()._transform_sources(sources)

    def _is_kernel_ready_stack(self, sources: object) -> TypeGuard[NDArray[Any]]:
        """Return whether the CPU kernel can process `sources` without resizing, alignment or copying."""
        if type(self) is not HOG or self.device != "cpu" or self.view.aligned or type(sources) is not np.ndarray:
            return False
        return sources.shape[1:] == self.shape and sources.flags.c_contiguous and sources.dtype in _KERNEL_DTYPES

    def _compute_output_shape(self) -> tuple[int, ...]:
        return kernels.hog_shape(
            self.shape,
            self.cell_size,
            self.convention,
            block_size=self.block_size,
            block_stride=self.block_stride,
            bins=self.bins,
        )
