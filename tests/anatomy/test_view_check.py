"""The view check: what it accepts, rejects and reports."""

import numpy as np
import pytest
from dicom_files import make_radiograph, serialize_dicom
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fastcxr import ImageError, InputError, check_view, draw_phantom, find_lungs
from fastcxr.anatomy.cascade import WEIGHTS_DIRECTORY, load_cascade, load_layers
from fastcxr.anatomy.view import SCORE_COUNT, load_view_classifier
from fastcxr.kernels.internal import GEOMETRY_OUTLINE, Stage, make_source_image

PHANTOM = draw_phantom(3, opacity=0.7, size=160)


@pytest.mark.parametrize("size", [48, 64, 128, 200])
def test_check_view_accepts_phantoms(size):
    for patient in range(8):
        check = check_view(draw_phantom(patient, patient % 2, patient % 3 / 2, size, textured=patient > 5))
        assert (check.accepted, check.reason, check.mirrored, check.cut_off) == (True, "", False, ())
        assert check.confidence >= 0.5


@pytest.mark.parametrize(
    ("image", "expected_status"),
    [
        (PHANTOM[::-1], "upside_down"),
        (PHANTOM[::-1, ::-1], "upside_down"),
        (np.rot90(PHANTOM), "rotated"),
        (np.rot90(PHANTOM, 3), "rotated"),
        (255 - PHANTOM, "inverted"),
        (PHANTOM[:, :90].repeat(2, axis=1), "other_view"),
        (PHANTOM[115:].repeat(3, axis=0), "other_view"),
        (np.random.default_rng(0).random((80, 80)), "other_view"),
        (np.zeros((80, 80)), "other_view"),
        (PHANTOM[::8, ::8], "other_view"),
        (PHANTOM[:1, :1], "other_view"),
    ],
)
def test_check_view_rejects_with_cause(image, expected_status):
    check = check_view(image)
    assert (check.accepted, check.status, check.mirrored, check.cut_off) == (False, expected_status, False, ())
    assert check.confidence < 0.5
    assert check.reason


@pytest.mark.parametrize(("degrees", "expected_accepted"), [(-12, True), (12, True), (-35, False), (35, False)])
def test_check_view_limits_tilt(degrees, expected_accepted):
    assert check_view(Image.fromarray(PHANTOM).rotate(degrees, Image.BILINEAR)).accepted == expected_accepted


def test_check_view_reports_mirrored_image():
    check = check_view(PHANTOM[:, ::-1])
    assert (check.accepted, check.mirrored) == (True, True)


@pytest.mark.parametrize(
    ("edge", "region"),
    [("left", np.s_[:, 38:]), ("top", np.s_[42:]), ("right", np.s_[:, :122]), ("bottom", np.s_[:108])],
)
def test_check_view_reports_cut_off_edge(edge, region):
    assert check_view(PHANTOM[region]).cut_off == (edge,)


def test_check_view_ignores_uniform_margins():
    assert check_view(np.pad(PHANTOM, ((0, 0), (150, 10)), constant_values=255)).accepted


@pytest.mark.parametrize(
    ("tags", "expected_status"),
    [
        ({}, "frontal"),
        ({"Modality": "DX", "ViewPosition": "PA"}, "frontal"),
        ({"Modality": "OT", "ViewPosition": ""}, "frontal"),
        ({"Modality": "CT"}, "other_modality"),
        ({"Modality": "MR"}, "other_modality"),
        ({"Modality": "CR", "ViewPosition": "LL"}, "other_view"),
    ],
)
def test_check_view_reads_dicom_header(tags, expected_status):
    assert check_view(serialize_dicom(make_radiograph(PHANTOM, 8, **tags))).status == expected_status


def test_check_view_rejects_non_finite_pixels():
    with pytest.raises(ImageError):
        check_view(np.full((64, 64), np.nan))


@pytest.mark.usefixtures("every_isa")
def test_locate_and_classify_matches_float64_layers():
    cascade, classifier = load_cascade("lungs-1"), load_view_classifier()
    images = [PHANTOM, PHANTOM[::-1], PHANTOM.T, 255 - PHANTOM, PHANTOM[:, ::-1], PHANTOM // 2, PHANTOM.T[::-1]]
    sources = list(map(make_source_image, images))
    geometries, scores = cascade.finder.locate_and_classify(sources, classifier, SCORE_COUNT)
    assert_array_equal(geometries, cascade.finder.locate(sources))
    assert_array_equal(geometries[0, GEOMETRY_OUTLINE], find_lungs(PHANTOM).outline.ravel())
    with np.load(WEIGHTS_DIRECTORY / "view-1.npz") as arrays:
        feature_stage, layers = Stage(cascade.mean_outline, arrays["views"][0]), load_layers(arrays, 0)
    first, second, third = (layer.weights * layer.scales.astype(np.float64) for layer in layers)
    for image, source, geometry, row in zip(images, sources, geometries, scores, strict=True):
        inputs, _ = feature_stage.run(cascade.downsample_image(image), geometry[GEOMETRY_OUTLINE].reshape(-1, 2))
        hidden = np.maximum(inputs[: len(first)] @ first + layers[0].biases[0], 0)
        hidden = np.maximum(np.r_[hidden, inputs[len(first) :]] @ second + layers[1].biases[0], 0)
        assert_allclose(row, (hidden @ third + layers[2].biases[0])[:SCORE_COUNT], atol=1e-3)
        assert_array_equal(row, cascade.finder.locate_and_classify([source], classifier, SCORE_COUNT)[1][0])


@pytest.mark.parametrize("score_count", [0, 65])
def test_locate_and_classify_rejects_invalid_score_count(score_count):
    with pytest.raises(InputError):
        load_cascade("lungs-1").finder.locate_and_classify([], load_view_classifier(), score_count)
