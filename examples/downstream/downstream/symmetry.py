"""A custom feature. An entry point in pyproject.toml registers it with fastcxr by name."""

import numpy as np

import fastcxr


class Symmetry(fastcxr.Feature):
    """The mean intensity of each horizontal band, and its mean absolute difference from its mirror image."""

    name = "symmetry"

    bands: int = 8

    def feature_names(self):
        return [f"band{band}_{value}" for band in range(self.bands) for value in ("brightness", "asymmetry")]

    def describe(self, image):
        bands = np.array_split(image, self.bands)
        return [value for band in bands for value in (band.mean(), np.abs(band - band[:, ::-1]).mean())]
