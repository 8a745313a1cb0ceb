"""The spacing and direction that `PyRadiomics` reads from files, and the region that it uses without a mask."""

import nibabel
import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from pyradiomics_cases import find_differences, make_itk_image, make_labels, run_pyradiomics
from sample_data import load_xray

from fastcxr import ImageError, ParameterError, PyRadiomics
from fastcxr.features.pyradiomics.extraction import log_warning
from fastcxr.io.intensities import read_intensities

IMAGE, LABELS = load_xray(1, (45, 52)) // 4 * 3, make_labels((45, 52))
PARAMETERS = {"featureClass": {"firstorder": ["Mean", "TotalEnergy"], "shape2D": ["Elongation"]}}


def save_placeholder_nifti(values, path, spacing=(1, 1, 1)):
    nibabel.save(nibabel.Nifti1Image(values.T[..., None], np.diag([*spacing, 1.0])), path)
    return str(path)


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")  # of pyradiomics' dependencies
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_execute_uses_spacing_that_itk_wrote(suffix, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    paths = str(tmp_path / f"image.{suffix}"), str(tmp_path / f"mask.{suffix}")
    for values, path in zip((IMAGE * np.uint16(9), LABELS), paths, strict=True):
        sitk.WriteImage(make_itk_image(values, [0.7, 1.3]), path)
    assert read_intensities(paths[0]).itk_spacing == sitk.ReadImage(paths[0]).GetSpacing()
    assert find_differences(PyRadiomics(PARAMETERS).execute(*paths), run_pyradiomics(PARAMETERS, *paths)) == {}


@pytest.mark.parametrize(
    ("scale", "expected"),
    [(b"\x012.5E-1\x002", (0.25, 2)), (b"\x010\x002", (1, 1)), (b"\x01nan\x002", (1, 1)), (b"\x012", (1, 1))],
)
def test_read_intensities_uses_only_valid_png_scale(scale, expected, tmp_path):
    with open(tmp_path / "image.png", "wb") as file:
        Image.fromarray(IMAGE).save(file, "PNG")
        file.seek(-12, 1)  # before the IEND chunk
        PngImagePlugin.putchunk(file, b"sCAL", scale)
        PngImagePlugin.putchunk(file, b"IEND")
    assert read_intensities(tmp_path / "image.png").itk_spacing == expected


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")  # of pyradiomics' dependencies
@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, 0.25, 2)])
@pytest.mark.parametrize("is_reoriented", [False, True])
def test_execute_aligns_itk_mask_with_placeholder_nifti(spacing, is_reoriented, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    image_path = save_placeholder_nifti(IMAGE, tmp_path / "image.nii", spacing)
    mask = sitk.ReadImage(save_placeholder_nifti(LABELS, tmp_path / "mask.nii", spacing))
    if is_reoriented:
        mask = sitk.DICOMOrient(mask, "LPS")
        with pytest.raises(ImageError, match="correctMask"):
            PyRadiomics(PARAMETERS).execute(image_path, mask)
    parameters = PARAMETERS | {"setting": {"correctMask": is_reoriented}}
    expected = run_pyradiomics(parameters, image_path, mask)
    assert find_differences(PyRadiomics(parameters).execute(image_path, mask), expected) == {}


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, 0.25, 2)])
def test_execute_aligns_placeholder_nifti_with_array_by_index(spacing, tmp_path):
    image_path = save_placeholder_nifti(IMAGE, tmp_path / "image.nii", spacing)
    mask_path = save_placeholder_nifti(LABELS, tmp_path / "mask.nii", spacing)
    for pair in ((image_path, LABELS), (IMAGE, mask_path), (image_path, mask_path)):
        actual = PyRadiomics(PARAMETERS).execute(*pair)["original_firstorder_Mean"]
        assert actual == pytest.approx(IMAGE[LABELS == 1].mean())


@pytest.mark.parametrize("mask", [None, "lungs"])
def test_fit_rejects_label_without_mask_column(mask):
    with pytest.raises(ParameterError, match="label=2"):
        PyRadiomics(mask=mask, label=2).fit([IMAGE])


def test_execute_rejects_label_without_mask():
    with pytest.raises(ParameterError, match="label=2"):
        PyRadiomics().execute(IMAGE, label=2)


def test_fit_warns_if_region_is_whole_image(caplog):
    log_warning.cache_clear()
    PyRadiomics(PARAMETERS, mask="lungs").fit([IMAGE])
    assert "mask_column" not in caplog.text
    PyRadiomics(PARAMETERS).fit([IMAGE])
    assert "mask_column" in caplog.text
