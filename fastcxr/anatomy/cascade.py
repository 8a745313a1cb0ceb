"""Loads regression cascades from weights files. scripts/train_lungs.py and scripts/train_heart.py write these files."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.exceptions import ParameterError
from fastcxr.kernels import resize
from fastcxr.kernels.internal import DenseLayer, LungFinder, Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
MIN_SIDE_LENGTH = 32  # a smaller image has a confidence of 0


class Cascade:
    """Regression stages that refine a lung outline, followed by a stage that estimates its confidence.

    Parameters
    ----------
    arrays : mapping of str to ndarray
        `side` is the side length of the downsampled image, `start` the initial outline in that image, and `mean` the
        mean outline in the aligned frame. `views` has one row per stage. Layer arrays have keys such as "2.0.weights".
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.side_length = int(arrays["side"])
        self.mean_outline = arrays["mean"]
        *regression_stages, confidence_stage = load_stages(arrays)
        self.finder = LungFinder(
            regression_stages, confidence_stage, arrays["start"], self.side_length, MIN_SIDE_LENGTH
        )

    def downsample_image(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Return `pixels` resized to the input size of the cascade and rescaled to [0, 1]."""
        return resize(pixels, self.side_length, stretch=True, n_threads=1)


def load_stages(arrays: Mapping[str, NDArray[Any]]) -> list[Stage]:
    return [Stage(arrays["mean"], view, load_layers(arrays, index)) for index, view in enumerate(arrays["views"])]


def load_layers(arrays: Mapping[str, NDArray[Any]], stage_index: int) -> list[DenseLayer]:
    layer_indices = takewhile(lambda index: f"{stage_index}.{index}.weights" in arrays, count())
    return [
        DenseLayer(*(arrays[f"{stage_index}.{layer_index}.{field}"] for field in DenseLayer._fields))
        for layer_index in layer_indices
    ]


@cache
def load_cascade(name: str) -> Cascade:
    """Return the cascade in the packaged weights file `name`, such as "lungs-1"."""
    return Cascade(load_weights(name, "lung"))


def load_weights(name: str, organ: str) -> dict[str, NDArray[Any]]:
    """Return the arrays of the packaged weights file `name`, which must begin with `organ`."""
    available_names = sorted(path.stem for path in WEIGHTS_DIRECTORY.glob(f"{organ}*.npz"))
    if name not in available_names:
        raise ParameterError(
            f"Unknown {organ} finder weights {name!r}: this version has {', '.join(available_names)}. If a newer "
            "version created the model or store, upgrade fastcxr."
        )
    with np.load(WEIGHTS_DIRECTORY / f"{name}.npz") as arrays:
        return dict(arrays)
