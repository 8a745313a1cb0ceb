"""Accuracy, withholding and input handling of `measure_anatomy`."""

import math

import cv2
import numpy as np
import pytest
from dicom_files import make_radiograph, serialize_dicom
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import load_xray

from fastcxr import check_view, draw_phantom, find_lungs, measure_anatomy
from fastcxr.exceptions import ImageError, ParameterError

pytestmark = pytest.mark.native

PHANTOM = draw_phantom(3, size=200)


def hide_left_heart_border(image):
    """Return `image` with a uniform opacity over the lower two thirds of the patient's left lung."""
    region = np.zeros(image.shape, np.float32)
    region[70:170, 105:178] = 1
    alpha = cv2.GaussianBlur(region, (0, 0), 3)
    return image + alpha * (image[150:160, 140:150].max() - image.astype(np.float32))


def test_measure_anatomy_ratio_follows_phantom_heart_width():
    true_widths = [np.random.default_rng([0, patient]).random(4)[3] for patient in range(20)]
    ratios = [measure_anatomy(draw_phantom(patient, size=160)).cardiothoracic_ratio for patient in range(20)]
    assert np.corrcoef(true_widths, ratios)[0, 1] > 0.8
    assert 0.3 < min(ratios) < max(ratios) < 0.6


@pytest.mark.usefixtures("every_isa")
def test_measure_anatomy_lines_match_mask_and_ratio():
    anatomy = measure_anatomy(PHANTOM)
    columns = np.flatnonzero(anatomy.heart_mask.any(axis=0))
    assert anatomy.heart_mask.dtype == bool
    assert_allclose(anatomy.heart_line[:, 0], [columns[0], columns[-1] + 1], atol=1)
    assert_allclose(anatomy.thoracic_line[:, 0], anatomy.lungs.box[::2], atol=5)
    heart_vector, thoracic_vector = (line[1] - line[0] for line in (anatomy.heart_line, anatomy.thoracic_line))
    assert heart_vector[1] == thoracic_vector[1] == 0
    assert anatomy.cardiothoracic_ratio == pytest.approx(heart_vector[0] / thoracic_vector[0])
    assert len(repr(anatomy)) < 120
    assert not any(array.flags.writeable for array in (anatomy.heart_mask, anatomy.heart_outline))


@pytest.mark.parametrize(
    "image",
    [PHANTOM[:, 7:], np.pad(PHANTOM, ((10, 30), (150, 250))), PHANTOM[::8, ::8], PHANTOM * 1e3 - 5, PHANTOM * 0],
    ids=["plain", "margins", "tiny", "float", "constant"],
)
def test_measure_anatomy_agrees_with_find_lungs_and_check_view(image):
    anatomy, lungs = measure_anatomy(image), find_lungs(image)
    assert_array_equal(anatomy.lungs.outline, lungs.outline)
    assert_allclose(anatomy.lungs.affine, lungs.affine, atol=1e-9)
    assert (anatomy.lungs.confidence, anatomy.lungs.shape) == (lungs.confidence, lungs.shape)
    assert anatomy.view == check_view(image)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image.astype(np.uint16) * 13 + 100,
        lambda image: cv2.resize(image, (700, 555)),
        lambda image: np.pad(image, ((10, 30), (150, 250))),
        lambda image: image[25:],
    ],
    ids=["16 bits", "resized", "margins", "apices cut off"],
)
def test_measure_anatomy_ratio_is_invariant_to_presentation(transform):
    expected = measure_anatomy(PHANTOM).cardiothoracic_ratio
    assert measure_anatomy(transform(PHANTOM)).cardiothoracic_ratio == pytest.approx(expected, abs=0.025)


@pytest.mark.real_data_optional
def test_measure_anatomy_mirrors_outlines_of_mirrored_image():
    image = load_xray(5)
    anatomy, mirrored = measure_anatomy(image), measure_anatomy(image[:, ::-1])
    assert mirrored.cardiothoracic_ratio == pytest.approx(anatomy.cardiothoracic_ratio, abs=0.025)
    overlap = mirrored.heart_mask[:, ::-1] & anatomy.heart_mask
    assert overlap.sum() > 0.85 * anatomy.heart_mask.sum()
    for outline in (anatomy.heart_outline, mirrored.heart_outline):
        assert outline[0, 0] > outline[16, 0]
        assert outline[8, 1] > outline[24, 1]
    assert mirrored.thorax_outline[15, 0] < mirrored.thorax_outline[16, 0]


@pytest.mark.parametrize(
    ("image", "expected_status"),
    [
        (PHANTOM[::-1], "rejected_view"),
        (255 - PHANTOM, "rejected_view"),
        (np.zeros((64, 64)), "rejected_view"),
        (np.ones((1, 1)), "rejected_view"),
        (serialize_dicom(make_radiograph(PHANTOM, 8, ViewPosition="LL", PixelSpacing=[2, 2])), "rejected_view"),
        (PHANTOM[:, 42:], "cut_off"),
        (PHANTOM[:, :158], "cut_off"),
        (hide_left_heart_border(PHANTOM), "low_heart_confidence"),
    ],
    ids=["upside down", "inverted", "blank", "one pixel", "lateral", "left edge", "right edge", "hidden border"],
)
def test_measure_anatomy_withholds_measurements(image, expected_status):
    anatomy = measure_anatomy(image, pixel_spacing=2)
    assert (anatomy.status, anatomy.sure) == (expected_status, False)
    assert anatomy.heart_line is anatomy.thoracic_line is None
    assert np.isnan([anatomy.cardiothoracic_ratio, anatomy.heart_width, anatomy.thoracic_width_mm]).all()
    assert anatomy.heart_mask.shape == anatomy.lungs.shape
    assert expected_status in repr(anatomy)


def test_measure_anatomy_converts_widths_with_column_spacing():
    assert math.isnan(measure_anatomy(PHANTOM).heart_width_mm)
    dicom = serialize_dicom(make_radiograph(PHANTOM, 8, PixelSpacing=[1.8, 2.0]))
    anatomy = measure_anatomy(dicom)
    assert (anatomy.heart_width_mm, anatomy.thoracic_width_mm) == (2 * anatomy.heart_width, 2 * anatomy.thoracic_width)
    assert measure_anatomy(dicom, pixel_spacing=0.5).heart_width_mm == 0.5 * anatomy.heart_width


@pytest.mark.parametrize(
    "parameters",
    [{"pixel_spacing": value} for value in (0, -1, math.nan, math.inf, "1", (1, 1), True)]
    + [{"weights": name} for name in ("heart-0", "lungs-1", None, ["heart-1"])],
)
def test_measure_anatomy_rejects_invalid_parameters(parameters):
    with pytest.raises(ParameterError):
        measure_anatomy(PHANTOM, **parameters)


@pytest.mark.parametrize(("image", "expected_count"), [(PHANTOM, 5), (PHANTOM[::-1], 2)], ids=["measured", "withheld"])
def test_plot_draws_heart_and_lines_only_if_measured(image, expected_count):
    assert len(measure_anatomy(image).plot(image).axes[0].lines) == expected_count


def test_find_lungs_rejects_heart_weights():
    with pytest.raises(ParameterError):
        find_lungs(PHANTOM, weights="heart-1")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", np.longdouble])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_measure_anatomy_rejects_non_finite_pixels(dtype, value):
    image = PHANTOM.astype(dtype)
    image[-1, -1] = value
    for layout in (image, image.T):
        with pytest.raises(ImageError):
            measure_anatomy(layout)
