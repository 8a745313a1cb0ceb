"""Bag-of-visual-words features from dense SURF descriptors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.registration import register_description
from fastcxr._utils.validation import validate_choice, validate_int
from fastcxr.features.base import Feature
from fastcxr.kernels.device import DeviceArray
from fastcxr.kernels.internal import (
    BLOCK_WIDTHS,
    SURF_DESCRIPTOR_LENGTH,
    Grid,
    Vocabulary,
    encode_histograms_on_gpu,
    encode_vlad_on_gpu,
    make_grid,
    sum_by_word,
    validate_words,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from fastcxr._utils.typing import Floats

_CPU_SECONDS_PER_DESCRIPTOR, _CPU_SECONDS_PER_DISTANCE = 5e-8, 4e-10  # with AVX2


@register_description(
    "dense SURF descriptors, encoded as a {encoding} over {n_words} visual words",
    references=("surf", "ashour"),
)
class BagOfFeatures(Feature):
    """Fits a codebook of visual words on grid SURF descriptors, and encodes each image with it.

    `fit` selects the strongest descriptors, the same number from each class, and clusters them. Labels are optional;
    since they affect the codebook, fit it inside each training fold.

    Parameters
    ----------
    n_words : int
        The number of visual words in the codebook.
    encoding : {"histogram", "pyramid", "vlad"}
        Counts of the nearest words; those counts in each cell of a spatial pyramid; or the signed square root of
        each word's summed residuals (64 values per word). All are L2-normalised.
    pyramid_levels : int
        The number of subdivisions for "pyramid": 2 gives 1 + 4 + 16 cells.
    step, block_widths
        As for `fastcxr.kernels.grid_surf`.
    strongest : float in (0, 1]
        The number of descriptors selected from each class, as a fraction of the descriptor count of the smallest
        class. The strength of a descriptor is the variance of its 64 values.
    max_descriptors : int or None
        The maximum number of descriptors to cluster. Above it, the strongest are selected from a random sample.
    max_iter, tol
        As for `Codebook`.
    size, align, read_options, device, n_jobs
        As for `HOG`.
    random_state : int, RandomState or None
        The seed for the descriptor sample and the initial words.

    Attributes
    ----------
    words_ : float32 ndarray of shape (n_words, 64)
    n_descriptors_ : int
        The number of descriptors that were clustered.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Notes
    -----
    Departures from the references: descriptors are upright and lie on a grid, with no detector. Borders are replicated,
    whereas MATLAB and OpenCV shrink each window. The codebook is fitted on at most `max_descriptors` descriptors.

    References
    ----------
    .. [1] Ashour AS, Eissa MM, Wahba MA, et al. Ensemble-based bag of features for automated classification of normal
       and COVID-19 CXR images. Biomed Signal Process Control 2021;68:102656.
    .. [2] Bay H, Ess A, Tuytelaars T, Van Gool L. Speeded-up robust features (SURF). Comput Vis Image Underst
       2008;110:346-359.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.BagOfFeatures(n_words=20, size=128).fit_transform(images).shape
    (4, 20)
    """

    name = "bof"
    learns_labels = False  # labels only balance the descriptor counts of the classes
    learned = ("words_", "n_descriptors_")
    any_size = False

    n_words: int = 200
    _: KW_ONLY
    encoding: str = "histogram"
    pyramid_levels: int = 2
    step: int = 8
    block_widths: int | Sequence[int] = BLOCK_WIDTHS
    strongest: float = 0.8
    max_descriptors: int | None = 100_000
    max_iter: int = 100
    tol: float = 1e-4
    random_state: int | np.random.RandomState | None = 0
    device: str = "cpu"

    @property
    def suits(self) -> tuple[str, str]:  # type: ignore[override]
        return ("none", "subspace-discriminant") if self._encoding == "histogram" else ("dcv", "svm")

    def check(self) -> None:
        super().check()
        validate_int(self.pyramid_levels, "pyramid_levels", min_value=0, max_value=5)
        self.feature_names()  # validates n_words and encoding

    def learn(self, images: Sequence[NDArray[np.float32]], y: ArrayLike | None) -> None:
        from fastcxr.features.vocabulary import fit_visual_words

        self.words_, self.n_descriptors_ = fit_visual_words(self, images, y)

    @cached_property
    def _encoding(self) -> str:
        return validate_choice(self.encoding, "encoding", ("histogram", "pyramid", "vlad"))

    @property
    def _word_count(self) -> int:
        return len(self.words_) if self.is_fitted else validate_int(self.n_words, "n_words")

    @cached_property
    def grid(self) -> Grid:
        return make_grid(self.shape, self.step, self.block_widths)

    @property
    def min_shape(self) -> tuple[int, int]:
        return self.grid.min_side_length, self.grid.min_side_length

    @property
    def _max_level(self) -> int:
        return self.pyramid_levels if self._encoding == "pyramid" else 0

    def feature_names(self) -> list[str]:
        words = range(self._word_count)
        if self._encoding == "vlad":
            return [f"vlad_word{word}_{index}" for word in words for index in range(SURF_DESCRIPTOR_LENGTH)]
        if self._encoding == "histogram":
            return [f"bof_word{word}" for word in words]
        cells = [(level, y, x) for level in range(self._max_level + 1) for y, x in np.ndindex(2**level, 2**level)]
        return [f"bof_level{level}_y{y}_x{x}_word{word}" for level, y, x in cells for word in words]

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float64]:
        word_count, cell_count = self._word_count, 4**self._max_level
        counts = np.zeros(cell_count * word_count)
        descriptor_sums = np.zeros(self.words_.shape)
        for tile, descriptors in self.grid.iter_tile_descriptors(image):
            descriptors = descriptors.reshape(-1, SURF_DESCRIPTOR_LENGTH)
            labels = np.empty(len(descriptors), dtype=np.int32)
            self._vocabulary.assign(descriptors, labels)
            if self._encoding == "vlad":
                descriptor_sums += sum_by_word(descriptors, labels, word_count, 1)
            bins = labels + self._cell_offsets[tile.xs, tile.ys].ravel() if cell_count > 1 else labels
            counts += np.bincount(bins, minlength=len(counts))
        return self._encode_counts(counts[None], descriptor_sums[None])[0]

    def locate_contributions(self, image: NDArray[np.float32], weights: Floats, baseline: Floats) -> Floats:
        """Return the contribution of each grid point, which for "vlad" is that of its descriptors' residuals.

        Each column is a rescaled sum over descriptors, so a descriptor gets the column's value in proportion to its
        term. The baseline has no location, and is divided equally among the grid points.
        """
        is_vlad = self._encoding == "vlad"
        layout = self.grid.layout  # scales, x, y
        grid_descriptors = np.empty((*layout, SURF_DESCRIPTOR_LENGTH), dtype=np.float32)
        for tile, tile_descriptors in self.grid.iter_tile_descriptors(image):
            grid_descriptors[tile.scale, tile.xs, tile.ys] = tile_descriptors
        descriptors = grid_descriptors.reshape(-1, SURF_DESCRIPTOR_LENGTH)
        labels = np.empty(len(descriptors), dtype=np.int32)
        self._vocabulary.assign(descriptors, labels)

        if is_vlad:
            columns = labels[:, None] * SURF_DESCRIPTOR_LENGTH + np.arange(SURF_DESCRIPTOR_LENGTH)
            terms = descriptors - self.words_[labels]
        else:
            columns = self._get_pyramid_columns(labels.reshape(layout))
            terms = np.ones(columns.shape, dtype=np.float32)
        sums = np.bincount(columns.ravel(), terms.ravel(), minlength=len(weights))
        weighted_values = weights * self.describe(image)
        gains = np.divide(weighted_values, sums, out=np.zeros(len(sums)), where=sums != 0)
        contributions = (gains[columns] * terms).sum(axis=1).reshape(layout).sum(axis=0).T
        return np.asarray(contributions - weights @ baseline / contributions.size)

    def _get_pyramid_columns(self, labels: NDArray[np.int32]) -> NDArray[np.intp]:
        """Return the column of each descriptor at each pyramid level. `labels` has the shape `grid.layout`."""
        cell_rows, cell_columns = np.divmod(self._cell_offsets // self._word_count, 2**self._max_level)
        columns, first_cell = [], 0
        for level in range(self._max_level + 1):
            pool_size = 2 ** (self._max_level - level)
            cells = first_cell + cell_rows // pool_size * 2**level + cell_columns // pool_size
            columns.append((cells * self._word_count + labels).ravel())
            first_cell += 4**level
        return np.stack(columns, axis=1)

    def estimate_cpu_seconds(self) -> float:
        return self.grid.count * (_CPU_SECONDS_PER_DESCRIPTOR + _CPU_SECONDS_PER_DISTANCE * self._word_count)

    def compute_features_on_gpu(self, stack: DeviceArray) -> DeviceArray:
        words = validate_words(self.words_, SURF_DESCRIPTOR_LENGTH)
        if self._encoding == "vlad":
            return encode_vlad_on_gpu(stack, self.grid, words)
        return encode_histograms_on_gpu(stack, self.grid, words, self._cell_offsets, self._level_weights)

    def _encode_counts(self, counts: NDArray[np.float64], descriptor_sums: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return one L2-normalised row per image from `counts`, indexed by finest cell and word.

        Only the encoding "vlad" uses `descriptor_sums`, the sum of the descriptors assigned to each word.
        """
        if self._encoding == "vlad":
            residuals = (descriptor_sums - counts[..., None] * self.words_).reshape(len(counts), -1)
            encoded = np.sign(residuals) * np.sqrt(np.abs(residuals))
        else:
            levels = [self._pool_pyramid_level(counts, level) for level in range(self._max_level + 1)]
            encoded = np.concatenate(levels, axis=1)
        return encoded / (np.sqrt((encoded * encoded).sum(axis=1, keepdims=True)) + 2.0**-23)

    def _pool_pyramid_level(self, counts: NDArray[np.float64], level: int) -> NDArray[np.float64]:
        """Sum `counts` over the cells of `level`, and apply the weight of that level."""
        grid_size, pool_size = 2**level, 2 ** (self._max_level - level)
        pooled = counts.reshape(len(counts), grid_size, pool_size, grid_size, pool_size, -1).sum(axis=(2, 4))
        return pooled.reshape(len(counts), -1) * self._level_weights[level]

    @cached_property
    def _level_weights(self) -> list[float]:
        """Lazebnik's weights: levels 0 and 1 have the same weight, which doubles at each finer level."""
        return [2.0 ** max(level, 1) for level in range(self._max_level + 1)]

    @cached_property
    def _cell_offsets(self) -> NDArray[np.intp]:
        """The index of the first histogram bin of the finest cell that contains each grid point (x, y)."""
        grid_size = 2**self._max_level
        cell_rows = np.array(self.grid.ys) * grid_size // self.shape[0]
        cell_columns = np.array(self.grid.xs) * grid_size // self.shape[1]
        return (cell_rows * grid_size + cell_columns[:, None]) * self._word_count

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(validate_words(self.words_, SURF_DESCRIPTOR_LENGTH))
