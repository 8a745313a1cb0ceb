"""`PyRadiomics` against pyradiomics itself."""

import cv2
import numpy as np
import pytest
from dicom_files import make_radiograph, save_dicom
from pyradiomics_cases import find_differences, make_itk_image, make_labels, make_random_case, run_pyradiomics
from sample_data import load_xray

from fastcxr import PyRadiomics

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore")]

SHAPE = (45, 52)
IMAGE, LABELS = load_xray(1, SHAPE) // 4 * 3, make_labels(SHAPE)
SLICE_PARAMETERS = {
    "setting": {"force2D": True, "resampledPixelSpacing": [0.4, 0.4, 0], "binWidth": 20.0},
    "imageType": {"Original": {}, "Wavelet": {}, "LoG": {"sigma": [1.0]}},
}


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.release) for seed in range(40, 60))]
)
def test_execute_matches_pyradiomics_on_random_parameters(seed):
    parameters, image, mask = make_random_case(seed)
    expected = run_pyradiomics(parameters, image, mask)
    assert find_differences(PyRadiomics(parameters).execute(image, mask), expected) == {}


@pytest.mark.parametrize("suffix", ["png", "dcm", "nrrd", "nii.gz", "mha"])
def test_execute_matches_pyradiomics_on_files(suffix, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    image_path, mask_path = str(tmp_path / f"image.{suffix}"), str(tmp_path / f"mask.{suffix.replace('dcm', 'nrrd')}")
    if suffix == "png":
        cv2.imwrite(image_path, IMAGE)
        cv2.imwrite(mask_path, np.dstack([LABELS * 0, LABELS * 0, LABELS]))  # red
    else:
        if suffix == "dcm":
            tags = {"ImagerPixelSpacing": [0.2, 0.25], "WindowCenter": 300, "WindowWidth": 200}
            save_dicom(make_radiograph(IMAGE * np.uint16(3), 10, "MONOCHROME1", **tags), image_path)
        else:
            image = make_itk_image(IMAGE[None], [0.25, 0.3, 2], [7, -3, 5])
            image.SetDirection([1, 0, 0, 0, 0, 1, 0, -1, 0])
            sitk.WriteImage(image, image_path)
        mask = sitk.GetImageFromArray(LABELS[None])
        mask.CopyInformation(sitk.ReadImage(image_path))
        sitk.WriteImage(mask, mask_path)
    parameters = {"imageType": {"LBP2D": {}}} if suffix == "png" else SLICE_PARAMETERS
    expected = run_pyradiomics(parameters, image_path, mask_path, label=2)
    assert find_differences(PyRadiomics(parameters).execute(image_path, mask_path, label=2), expected) == {}


@pytest.mark.parametrize("settings", [{"correctMask": True}, {"resampledPixelSpacing": [0.9, 0.9]}])
def test_execute_resamples_cropped_mirrored_mask_like_pyradiomics(settings):
    image = make_itk_image(IMAGE, [0.5, 0.5], [10, 20])
    mask = make_itk_image(LABELS[:20, :24].copy(), [0.8, 0.7], [31.1, 22.2])
    mask.SetDirection([-1, 0, 0, 1])
    parameters = {"setting": settings}
    expected = run_pyradiomics(parameters, image, mask)
    assert find_differences(PyRadiomics(parameters).execute(image, mask), expected) == {}


def test_configuration_methods_match_pyradiomics():
    featureextractor = pytest.importorskip("radiomics.featureextractor")
    image, mask = (make_itk_image(values[None], [0.5, 0.6, 3]) for values in (IMAGE, LABELS))
    results = []
    for extractor_type in (PyRadiomics, featureextractor.RadiomicsFeatureExtractor):
        extractor = extractor_type(binWidth=10.0, force2D=True)
        extractor.enableAllImageTypes()
        extractor.enableImageTypeByName("LBP3D", False)
        extractor.enableImageTypeByName("Square", customArgs={"binCount": 5})
        extractor.disableAllFeatures()
        extractor.enableFeatureClassByName("ngtdm")
        extractor.enableFeaturesByName(firstorder=["StandardDeviation", "Mean"], glcm=["Homogeneity1", "Idm"])
        extractor.enableFeaturesByName(shape2D=["SphericalDisproportion"], shape=["Compactness1", "Compactness2"])
        extractor.settings["normalize"] = True
        results.append((extractor.execute(image, mask), extractor.settings, list(extractor.enabledImagetypes)))
    assert find_differences(results[0][0], results[1][0]) == {}
    assert results[0][1:] == results[1][1:]
