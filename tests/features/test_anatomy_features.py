"""The values of `AnatomyFeatures`, and their use in stores and models."""

import cv2
import numpy as np
import pytest
from dicom_files import make_radiograph, serialize_dicom
from numpy.testing import assert_allclose, assert_array_equal
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr import AnatomyFeatures, draw_phantom, measure_anatomy
from fastcxr.exceptions import ImageError, ParameterError

PHANTOM = draw_phantom(3, size=200)
CUT_OFF_PHANTOM = PHANTOM[:, 42:]


@pytest.mark.parametrize("image", [PHANTOM, np.pad(PHANTOM, ((0, 0), (150, 250)))], ids=["plain", "margins"])
def test_transform_matches_measure_anatomy(image):
    features, anatomy = AnatomyFeatures(), measure_anatomy(image)
    values = dict(zip(features.get_feature_names_out(), features.transform([image])[0], strict=True))
    width = anatomy.thoracic_width
    assert values["cardiothoracic_ratio"] == pytest.approx(anatomy.cardiothoracic_ratio)
    heart_centre, thorax_centre = np.array([anatomy.heart_line, anatomy.thoracic_line])[..., 0].mean(axis=1)
    assert values["heart_offset"] == pytest.approx((heart_centre - thorax_centre) / width)
    for name, mask in (("heart", anatomy.heart_mask), ("left_lung", anatomy.lungs.mask == 2)):
        assert values[f"{name}_area_ratio"] == pytest.approx(mask.sum() / width**2, rel=0.02)
    assert values["is_measured"] == 1


def test_transform_gives_zeros_for_withheld_ratio():
    assert not AnatomyFeatures().transform([CUT_OFF_PHANTOM, PHANTOM[::-1]]).any()


def test_transform_requires_spacing_for_millimetres():
    dicom = serialize_dicom(make_radiograph(PHANTOM, 8, PixelSpacing=[2, 2]))
    anatomy, [values] = measure_anatomy(dicom), AnatomyFeatures(millimetres=True).transform([dicom])
    assert_allclose(values[-3:], [anatomy.heart_width_mm, anatomy.thoracic_width_mm, 1], rtol=1e-6)
    with pytest.raises(ImageError):
        AnatomyFeatures(millimetres=True).transform([PHANTOM])


@pytest.mark.parametrize("parameters", [{"size": 200}, {"align": None}, {"weights": "lungs-1"}])
def test_fit_rejects_invalid_parameters(parameters):
    with pytest.raises(ParameterError):
        AnatomyFeatures(**parameters).fit([PHANTOM])


def test_saved_model_withholds_prediction_with_ratio(tmp_path):
    images = [draw_phantom(patient, size=160) for patient in range(20)]
    labels = ["large" if np.random.default_rng([0, patient]).random(4)[3] > 0.5 else "small" for patient in range(20)]
    fastcxr.save_model(fastcxr.make_recipe("aligned", features="anatomy").fit(images, labels), tmp_path / "model.fcxr")
    model = fastcxr.load_model(tmp_path / "model.fcxr")
    assert np.mean(model.predict(images) == labels) >= 0.8
    assert np.isnan(model.predict_proba([PHANTOM, CUT_OFF_PHANTOM])).any(axis=1).tolist() == [False, True]


def test_load_model_reads_released_file():
    features = fastcxr.load_model(FORMATS_DIRECTORY / "v3" / "anatomy.model")
    assert (type(features), features.weights, features.align) == (AnatomyFeatures, "heart-1", "lungs-1")
    assert_array_equal(features.transform([PHANTOM]), AnatomyFeatures("heart-1").transform([PHANTOM]))


def test_extract_stores_anatomy(run, tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate([PHANTOM, CUT_OFF_PHANTOM]):
        cv2.imwrite(str(tmp_path / f"images/{index}.png"), image)
    run("extract", tmp_path / "images", "--features", "anatomy", "-j", 1, "-o", tmp_path / "anatomy.zarr")
    store = fastcxr.open_features(tmp_path / "anatomy.zarr")
    assert_array_equal(store.features[:], AnatomyFeatures().transform([PHANTOM, CUT_OFF_PHANTOM]))
