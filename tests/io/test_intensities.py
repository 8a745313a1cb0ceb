"""Unscaled intensities and pixel spacing, with SimpleITK as the oracle."""

import gzip
import tracemalloc

import nibabel
import nrrd
import numpy as np
import pytest
from dicom_files import make_radiograph, save_dicom, serialize_dicom
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import uid

import fastcxr
from fastcxr.io.image.geometry import apply_orientation
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.intensities import read_intensities
from fastcxr.io.reader import decode_image

PIXELS = np.random.default_rng(0).integers(0, 4096, (5, 7), dtype=np.uint16)
VOLUME_SUFFIXES = ["nrrd", "nhdr", "nii", "nii.gz", "mha", "mhd"]
BOTH_SPACINGS = {"PixelSpacing": [0.1, 0.2], "ImagerPixelSpacing": [0.3, 0.4]}


@pytest.fixture
def sitk():
    return pytest.importorskip("SimpleITK")


def decode_spacing(source):
    return decode_image(source, ReadOptions()).spacing


def assert_matches_simpleitk(sitk, path):
    expected, actual = sitk.ReadImage(path), read_intensities(path)
    expected_values = np.squeeze(sitk.GetArrayFromImage(expected))
    assert_allclose(actual.values, expected_values, rtol=1e-7)
    assert actual.values.dtype == expected_values.dtype
    assert actual.itk_size == expected.GetSize()
    assert_allclose(actual.itk_spacing, expected.GetSpacing(), rtol=1e-6)


@pytest.mark.extras
@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": 100, "WindowWidth": 50, "PatientOrientation": ["R", "F"], "PixelSpacing": [0.1, 0.2]},
        {"photometric": "MONOCHROME1", "RescaleSlope": 2, "RescaleIntercept": -5, **BOTH_SPACINGS},
        {"RescaleSlope": 0.3, "RescaleIntercept": -5, "SpacingBetweenSlices": 4},
        {"photometric": "MONOCHROME1", "bits": 16, "PixelRepresentation": 1},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, **BOTH_SPACINGS},
    ],
)
def test_read_intensities_matches_simpleitk_on_dicom(sitk, tmp_path, tags):
    assert_matches_simpleitk(sitk, save_dicom(make_radiograph(PIXELS, **tags), tmp_path / "image.dcm"))


@pytest.mark.extras
@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_read_intensities_matches_simpleitk_on_raster(sitk, tmp_path, suffix):
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(PIXELS.astype(np.uint8) if suffix == "jpg" else PIXELS).save(path, dpi=(100, 200))
    assert_matches_simpleitk(sitk, path)
    assert read_intensities(path).spacing is decode_spacing(path) is None


@pytest.mark.extras
@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_read_intensities_matches_simpleitk_on_single_slice(sitk, tmp_path, suffix):
    cases = [((5, 7), np.int16, True), ((1, 5, 7), np.float32, False), ((5, 1, 7), np.uint16, True)]
    for index, (shape, dtype, is_compressed) in enumerate(cases):
        image = sitk.GetImageFromArray(PIXELS.reshape(shape).astype(dtype))
        image.SetSpacing([0.25, 0.5, 2][: len(shape)])
        sitk.WriteImage(image, path := tmp_path / f"{index}.{suffix}", is_compressed)
        assert_matches_simpleitk(sitk, path)
        assert read_intensities(path).orientation == 1
        assert decode_spacing(path) == (2 if shape[1] == 1 else 0.5, 0.25)


@pytest.mark.extras
@pytest.mark.parametrize("suffix", ["nrrd", "nii.gz", "mha"])
def test_read_intensities_gives_orientation_of_reoriented_slice(sitk, tmp_path, suffix):
    image = sitk.GetImageFromArray(PIXELS[None])
    image.SetSpacing([0.25, 0.5, 1])
    image.SetOrigin([3, 4, 5])
    coronal = sitk.Image(image)
    coronal.SetDirection([1, 0, 0, 0, 0, 1, 0, -1, 0])
    codes = ["LPS", "RPS", "LAS", "RAS", "PLS", "PRS", "ALI", "ARS"]
    variants = [sitk.DICOMOrient(image, code) for code in codes]
    variants += [sitk.DICOMOrient(coronal, code) for code in ("LIP", "RSA", "SLP", "RAS")]
    for variant in variants:
        sitk.WriteImage(variant, path := tmp_path / f"image.{suffix}")
        intensities = read_intensities(path)
        assert_array_equal(apply_orientation(intensities.values, intensities.orientation), PIXELS)
        assert decode_spacing(path) == (0.5, 0.25)


@pytest.mark.compatibility
def test_read_intensities_reads_nibabel_and_pynrrd_files(tmp_path):
    for image_class in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        image = image_class(PIXELS.T, np.eye(4))
        image.header.set_slope_inter(2, -5)
        intensities = read_intensities(gzip.compress(image.to_bytes()))
        assert_array_equal(intensities.values, 2.0 * PIXELS - 5)
        assert (intensities.spacing, intensities.orientation) == (None, 1)
    for encoding in ("raw", "ascii", "gzip", "bzip2"):
        nrrd.write(path := str(tmp_path / "image.nrrd"), PIXELS.T, {"encoding": encoding, "spacings": [0.25, 0.5]})
        assert_array_equal(read_intensities(path).values, PIXELS)
        assert decode_spacing(path) == (0.5, 0.25)


def encode_headers(sizes):
    text = " ".join(map(str, sizes))
    nifti = nibabel.Nifti1Header()
    nifti.set_data_shape(sizes)
    return [
        f"NRRD0004\ntype: uchar\ndimension: {len(sizes)}\nsizes: {text}\nencoding: raw\n\n".encode(),
        f"NDims = {len(sizes)}\nDimSize = {text}\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n".encode(),
        gzip.compress(nifti.binaryblock),
    ]


@pytest.mark.parametrize(
    ("sizes", "message"), [((512, 512, 300), "3-D volume"), ((30000, 30000), "limit"), ((5, 7), "truncated")]
)
def test_read_intensities_rejects_header_before_allocating(sizes, message):
    read_intensities(encode_headers((5, 7))[0] + bytes(35))  # imports the reader
    for header in encode_headers(sizes):
        tracemalloc.start()
        with pytest.raises(fastcxr.ImageError, match=message):
            read_intensities(header)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 2**25


@pytest.mark.parametrize("name", ["missing.raw", "../image.raw"])
def test_read_intensities_rejects_data_file_outside_directory(tmp_path, name):
    (tmp_path / "image.raw").write_bytes(bytes(35))
    (path := tmp_path / "headers" / "image.mhd").parent.mkdir()
    path.write_bytes(encode_headers((5, 7))[1].replace(b"LOCAL", name.encode()))
    with pytest.raises(fastcxr.ImageError, match="data file"):
        read_intensities(path)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (BOTH_SPACINGS, (0.1, 0.2)),
        ({**BOTH_SPACINGS, "PixelSpacing": [0, 0]}, (0.3, 0.4)),
        ({"ImagerPixelSpacing": [0.3, 0.4], "PatientOrientation": ["F", "R"]}, (0.4, 0.3)),
        ({"PixelAspectRatio": [1, 2]}, None),
    ],
)
def test_decode_image_returns_dicom_spacing(tmp_path, tags, expected):
    dataset = make_radiograph(PIXELS, **tags)
    assert decode_spacing(save_dicom(dataset, tmp_path / "image.dcm")) == expected
    assert decode_spacing(serialize_dicom(dataset)) == expected
