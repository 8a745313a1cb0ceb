"""The parameters, inputs and workflows of `PyRadiomics`. These tests need neither pyradiomics nor SimpleITK."""

import json
import pickle

import cv2
import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from numpy.testing import assert_allclose, assert_array_equal
from pyradiomics_cases import make_labels
from sample_data import load_xray
from sklearn.base import clone

import fastcxr
from fastcxr import ImageError, ParameterError, PyRadiomics, Radiomics, kernels
from fastcxr.features.pyradiomics.parameters import format_document, load_document

IMAGE, LABELS = load_xray(1, (48, 56)), make_labels((48, 56))
PARAMETER_TEXT = """
imageType: {Wavelet: {}, Original: }
featureClass: {shape2D: [PixelSurface], firstorder: [Mean, Entropy], glcm: [Idm]}
setting: {binWidth: 1e1, geometryTolerance: 1e-4}
"""


def compute_features(extractor, *arguments, **keywords):
    result = extractor.execute(*arguments, **keywords)
    return {name: float(value) for name, value in result.items() if not name.startswith("diagnostics_")}


@pytest.fixture
def parameter_path(tmp_path):
    (tmp_path / "parameters.yaml").write_text(PARAMETER_TEXT)
    return tmp_path / "parameters.yaml"


@pytest.fixture
def dicom_path(tmp_path):
    tags = {"ImagerPixelSpacing": [0.2, 0.5], "WindowCenter": 99, "WindowWidth": 50}
    return save_dicom(make_radiograph(IMAGE * np.uint16(4), **tags), tmp_path / "image.dcm")


def test_execute_returns_diagnostics_then_kernel_values():
    result = PyRadiomics().execute(IMAGE, LABELS)
    assert tuple(result)[22:] == kernels.RADIOMICS_NAMES
    assert_allclose(list(result.values())[22:], kernels.radiomics(IMAGE, LABELS == 1, bin_width=25), rtol=1e-12)
    assert result["diagnostics_Mask-original_VoxelNum"] == np.sum(LABELS == 1)


def test_execute_gives_same_values_for_every_source_type(tmp_path):
    extractor, inside = PyRadiomics(), LABELS == 1
    expected = compute_features(extractor, IMAGE, LABELS)
    cv2.imwrite(str(tmp_path / "image.png"), np.dstack([IMAGE] * 3))
    cv2.imwrite(str(tmp_path / "mask.png"), inside * np.uint8(255))
    assert compute_features(extractor, tmp_path / "image.png", tmp_path / "mask.png") == expected
    assert compute_features(extractor, IMAGE.astype(">i4"), inside * 255.0, label=np.uint8(255)) == expected
    assert compute_features(extractor, np.asfortranarray(IMAGE), inside[None]) == expected
    assert compute_features(extractor, IMAGE, LABELS, label=2) == compute_features(extractor, IMAGE, LABELS == 2)


def test_execute_uses_dicom_intensities_and_spacing(dicom_path):
    features = compute_features(PyRadiomics({}, force2D=True), dicom_path, LABELS)
    assert features["original_firstorder_Mean"] == pytest.approx(4 * IMAGE[LABELS == 1].mean())
    assert features["original_shape2D_PixelSurface"] == pytest.approx(0.1 * np.sum(LABELS == 1))


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"setting": {"binwidth": 5}}, "binwidth"),
        ({"setting": {"binWidth": -1}}, "binWidth"),
        ({"setting": {"normalize": "no"}}, "normalize"),
        ({"setting": {"interpolator": "sitkGaussian"}}, "sitkGaussian"),
        ({"setting": {"lbp2DMethod": "var"}}, "var"),
        ({"setting": {"wavelet": "morl"}}, "morl"),
        ({"setting": {"distances": 2}}, "distances"),
        ({"settings": {}}, "settings"),
        ({"voxelSetting": {"kernelRadius": 1}}, "voxelSetting"),
        ({"imageType": {"LBP3D": {}}}, "LBP3D"),
        ({"imageType": ["Original"]}, "imageType"),
        ({"imageType": {"Square": {"normalize": True}}}, "normalize"),
        ({"featureClass": {"gldzm": None}}, "gldzm"),
        ({"featureClass": {"glcm": ["Energy"]}}, "Energy"),
        ({"featureClass": {"glcm": [["Idm"]]}}, "Idm"),
        ("missing.yaml", "missing.yaml"),
    ],
)
def test_constructor_rejects_unsupported_parameter_by_name(parameters, name):
    with pytest.raises(ParameterError, match=name):
        PyRadiomics(parameters)


@pytest.mark.parametrize("text", ["", "- 1", "a: [", "setting: &a {label: *a}", "setting: {label: 1, label: 2}"])
def test_constructor_rejects_invalid_file(text, tmp_path):
    (tmp_path / "invalid.yaml").write_text(text)
    with pytest.raises(ParameterError, match=r"invalid\.yaml"):
        PyRadiomics(tmp_path / "invalid.yaml")


@pytest.mark.parametrize(
    ("image", "mask", "settings", "cause"),
    [
        (np.stack([IMAGE] * 2), None, {}, "3-D volume"),
        (IMAGE, LABELS.T, {"correctMask": True}, "shape"),
        (IMAGE, LABELS * 0, {}, "empty"),
        (IMAGE, (LABELS == 2) * 2, {}, "label 1"),
        (IMAGE, cv2.GaussianBlur((LABELS == 1) * np.uint8(255), (7, 7), 0), {}, "soft edge"),
        (IMAGE, LABELS, {"resegmentRange": [999]}, "resegmentRange"),
        (IMAGE, LABELS, {"minimumROISize": 9999}, "minimumROISize"),
        (IMAGE, LABELS, {"binWidth": 1e-3}, "binWidth"),
        (IMAGE, LABELS, {"resampledPixelSpacing": [1e-5, 1e-5]}, "resampledPixelSpacing"),
        (IMAGE, LABELS, {"distances": [90]}, "distances"),
        (IMAGE * np.nan, LABELS, {}, "NaN"),
        (IMAGE * 0, LABELS, {"normalize": True}, "constant"),
        ("missing.png", LABELS, {}, "missing.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_execute_rejects_unusable_input(image, mask, settings, cause):
    with pytest.raises(ImageError, match=cause):
        PyRadiomics(**settings).execute(image, mask)


def test_execute_rejects_voxel_mode():
    with pytest.raises(ParameterError, match="voxelBased"):
        PyRadiomics().execute(IMAGE, LABELS, voxelBased=True)


def test_execute_requires_mask_if_transform_would_use_one():
    with pytest.raises(ParameterError, match="mask_column"):
        PyRadiomics(mask="lungs").execute(IMAGE)


def test_execute_supports_thousands_of_levels(rng):
    image = rng.integers(3000, size=(20, 21)).astype(np.uint16)
    features = compute_features(PyRadiomics({"featureClass": {"firstorder": ["Uniformity"]}}, binWidth=2), image)
    fractions = np.bincount(image.ravel() // 2) / image.size
    assert features == {"original_firstorder_Uniformity": pytest.approx(fractions @ fractions)}


def test_configuration_survives_copies_and_leaves_argument_unchanged(parameter_path, tmp_path):
    parameters = {"featureClass": {"shape2D": ["Perimeter"], "glcm": None}}
    extractor = PyRadiomics(parameters, binWidth=5)
    extractor.disableAllImageTypes()
    assert parameters == {"featureClass": {"shape2D": ["Perimeter"], "glcm": None}}
    fastcxr.save_model(extractor, tmp_path / "model")
    for restored in (clone(extractor), pickle.loads(pickle.dumps(extractor)), fastcxr.load_model(tmp_path / "model")):
        assert list(restored.get_feature_names_out()) == ["original_shape2D_Perimeter"]
        assert restored.settings["binWidth"] == 5


def test_transform_matches_execute_after_file_is_deleted(parameter_path, tmp_path):
    extractor = PyRadiomics(parameter_path, mask_column="mask", n_jobs=2)
    parameter_path.unlink()
    (tmp_path / "parameters.json").write_text(json.dumps(extractor.parameters))
    expected = compute_features(PyRadiomics(tmp_path / "parameters.json"), IMAGE, LABELS)
    table = pd.DataFrame({"path": [IMAGE] * 3, "mask": [LABELS, LABELS == 1, (LABELS == 1) * 255]})
    actual = clone(extractor).set_output(transform="pandas").transform(table)
    assert list(actual) == list(expected)
    assert_allclose(actual, [list(expected.values())] * 3, rtol=1e-6)


def test_fit_selects_columns_of_dicom(dicom_path, parameter_path):
    extractor = PyRadiomics(parameter_path, force2D=True)
    with pytest.raises(ImageError, match="dimensions"):
        extractor.transform([dicom_path])
    expected = compute_features(extractor, dicom_path)
    assert_allclose(extractor.fit_transform([dicom_path])[0], list(expected.values()), rtol=1e-6)
    assert list(extractor.get_feature_names_out()) == list(expected)
    assert extractor.resolve_parameters().dimensions == 3


def test_format_document_lists_selection_and_changed_settings(parameter_path):
    text = format_document(load_document(parameter_path))
    assert all(part in text for part in ("firstorder [Mean, Entropy]", "Wavelet and Original", "binWidth = 10.0"))
    assert "padDistance" not in text


def test_transform_uses_lung_mask(parameter_path):
    image = load_xray(0, 128)
    expected = compute_features(PyRadiomics(parameter_path), image, fastcxr.find_lungs(image).mask > 0)
    assert_allclose(PyRadiomics(parameter_path, mask="lungs").transform([image])[0], list(expected.values()), rtol=1e-6)


@pytest.mark.parametrize("parameters", [{"size": 64}, {"align": "lungs"}, {"dimensions": 4}])
def test_fit_rejects_image_parameters(parameters):
    with pytest.raises(ParameterError, match=next(iter(parameters))):
        PyRadiomics(**parameters).fit([IMAGE])


@pytest.mark.slow
def test_store_and_model_do_not_need_parameter_file(run, study, parameter_path, tmp_path):
    store_path, model_path = tmp_path / "store", tmp_path / "model"
    options = ("--features", "pyradiomics", "--set", f"parameters={parameter_path}")
    run("extract", study, "-o", store_path, *options)
    paths = fastcxr.load_dataset(study).paths[:2]
    expected = PyRadiomics(parameter_path).transform(paths)
    assert_array_equal(fastcxr.open_features(store_path).features[:2], expected)

    parameter_path.write_text(PARAMETER_TEXT.replace("Wavelet: {}, Original: ", "Original: , Wavelet: {}"))
    assert "imageType" in run("extract", study, "-o", store_path, *options, status=2).output
    parameter_path.unlink()
    run("train", store_path, "-o", model_path, "--features", "pyradiomics", "--positive", "opacity")
    assert_array_equal(fastcxr.load_model(model_path)[0].transform(paths), expected)


def test_radiomics_bin_width_applies_to_file_intensities(dicom_path):
    actual = Radiomics(bin_width=25, size=None).transform([dicom_path])[0]
    assert_allclose(actual, kernels.radiomics(IMAGE * np.uint16(4), bin_width=25), rtol=1e-6)
    with pytest.raises(ImageError, match="bin_width"):
        Radiomics(bin_width=0.01).transform([dicom_path])


def test_radiomics_measures_shape_in_millimetres(dicom_path):
    radiomics = Radiomics(mask_column="mask", shape_unit="mm", size=32)
    actual = radiomics.transform(pd.DataFrame({"path": [dicom_path], "mask": [LABELS]}))[0]
    assert_allclose(actual[:9], kernels.shape_features(LABELS, (0.2, 0.5)), rtol=1e-6)
    assert actual[7] == pytest.approx(0.1 * np.count_nonzero(LABELS))
    with pytest.raises(ImageError, match="pixel spacing"):
        radiomics.transform(pd.DataFrame({"path": [IMAGE], "mask": [LABELS]}))
