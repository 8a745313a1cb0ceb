"""Fits visual words on the strongest SURF descriptors of each class."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_consistent_length

from fastcxr._utils.messages import track_progress
from fastcxr._utils.typing import Indices
from fastcxr._utils.validation import validate_int, validate_positive_float
from fastcxr.base import encode_classes, make_generator
from fastcxr.exceptions import ParameterError
from fastcxr.features.codebook import Codebook
from fastcxr.kernels.internal import SURF_DESCRIPTOR_LENGTH, Grid, grid_surf
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads


class VocabularyParameters(Protocol):
    """The attributes of `BagOfFeatures` that control descriptor selection and clustering."""

    n_words: int
    step: int
    block_widths: int | Sequence[int]
    strongest: float
    max_descriptors: int | None
    max_iter: int
    tol: float
    random_state: int | np.random.RandomState | None
    device: str
    n_jobs: int | None

    @property
    def grid(self) -> Grid: ...


def fit_visual_words(
    parameters: VocabularyParameters, images: Sequence[NDArray[np.float32]], y: ArrayLike | None
) -> tuple[NDArray[np.float32], int]:
    """Return the visual words of `images`, and the number of descriptors that were clustered."""
    class_indices = np.zeros(len(images), dtype=np.intp) if y is None else encode_classes(y, min_class_count=1)[1]
    check_consistent_length(range(len(images)), class_indices)
    rng = make_generator(parameters.random_state)
    descriptors = select_strongest_descriptors(parameters, images, class_indices, rng)
    codebook = Codebook(
        parameters.n_words,
        max_iter=parameters.max_iter,
        tol=parameters.tol,
        random_state=int(rng.integers(2**31)),
        device=parameters.device,
        n_jobs=parameters.n_jobs,
    )
    return codebook.fit(descriptors).cluster_centers_, len(descriptors)


def _compute_selection_size(parameters: VocabularyParameters, class_descriptor_counts: Indices) -> tuple[int, float]:
    """Return the number of descriptors to select per class, and the fraction of all descriptors to sample."""
    class_count = len(class_descriptor_counts)
    strongest_fraction = validate_positive_float(parameters.strongest, "strongest", max_value=1)
    uncapped_count = round(strongest_fraction * int(class_descriptor_counts.min())) if class_count else 0
    selected_count = uncapped_count
    if parameters.max_descriptors is not None:
        max_descriptors = validate_int(parameters.max_descriptors, "max_descriptors")
        selected_count = min(uncapped_count, max_descriptors // max(1, class_count))
    if selected_count * class_count < validate_int(parameters.n_words, "n_words"):
        raise ParameterError(
            f"n_words={parameters.n_words} exceeds the number of selected descriptors, "
            f"{selected_count * class_count:,}. Use fewer words, more images, a smaller step, "
            "or a larger max_descriptors."
        )
    return selected_count, selected_count / uncapped_count


def select_strongest_descriptors(
    parameters: VocabularyParameters,
    images: Sequence[NDArray[np.float32]] | NDArray[np.float32],
    class_indices: Indices,
    rng: np.random.Generator,
) -> NDArray[np.float32]:
    """Return the highest-variance descriptors of `images`, the same number for each class, in class order."""
    descriptors_per_image = parameters.grid.count
    class_descriptor_counts = np.bincount(class_indices) * descriptors_per_image
    selected_count, sample_fraction = _compute_selection_size(parameters, class_descriptor_counts)
    thread_count = resolve_thread_count(parameters.n_jobs, "n_jobs")
    seed = int(rng.integers(2**63))
    samples_by_row: dict[int, NDArray[np.float32]] = {}

    def sample_descriptors(task: tuple[int, int]) -> None:
        row, sample_size = task
        descriptors = grid_surf(images[row], parameters.step, parameters.block_widths, n_threads=1)
        indices = np.random.default_rng([seed, row]).choice(descriptors_per_image, sample_size, replace=False)
        samples_by_row[row] = descriptors[indices]
        advance_progress(1)

    selected_by_class = []
    with track_progress("Sampling descriptors", len(images), "images") as advance_progress:
        for class_index in range(class_indices.max() + 1):
            rows = rng.permutation(np.flatnonzero(class_indices == class_index))
            cumulative_sizes = np.ceil(np.arange(len(rows) + 1) * descriptors_per_image * sample_fraction)
            sample_sizes = np.diff(cumulative_sizes).clip(max=descriptors_per_image).astype(int)
            # Process the images in batches, so that memory use stays proportional to `selected_count`.
            batch_size = max(8 * thread_count, 2 * selected_count // sample_sizes.max())
            selected = np.empty((0, SURF_DESCRIPTOR_LENGTH), dtype=np.float32)
            for start in range(0, len(rows), batch_size):
                batch = slice(start, start + batch_size)
                tasks = [(row, size) for row, size in zip(rows[batch], sample_sizes[batch], strict=True) if size]
                run_in_threads(sample_descriptors, tasks, thread_count)
                selected = np.concatenate([selected, *(samples_by_row.pop(row) for row, _ in tasks)])
                selected = selected[np.argsort(-selected.var(axis=1), kind="stable")[:selected_count]]
            selected_by_class.append(selected)
    return np.concatenate(selected_by_class)
