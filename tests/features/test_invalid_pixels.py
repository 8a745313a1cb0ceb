"""An invalid pixel is an error wherever it lies, including outside the lung frame."""

import numpy as np
import pytest

import fastcxr

pytestmark = pytest.mark.parametrize("value", [np.nan, -np.inf, 1e12])


def make_image(corner_value):
    image = fastcxr.draw_phantom().astype(np.float32)
    image[0, 0] = corner_value
    return image


@pytest.mark.parametrize("feature", [fastcxr.AlignedFeatures(), fastcxr.HOG(align="lungs"), fastcxr.ChestEmbedding()])
def test_transform_rejects_invalid_pixel_outside_the_lung_frame(feature, value):
    with pytest.raises(fastcxr.ImageError, match="NaN"):
        feature.transform([make_image(0), make_image(value)])


def test_find_lungs_rejects_invalid_pixel(value):
    with pytest.raises(fastcxr.ImageError, match="NaN"):
        fastcxr.find_lungs(make_image(value))
