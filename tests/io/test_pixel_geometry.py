"""Non-square pixels and reoriented images, in features, masks and stores."""

import io

import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom, serialize_dicom
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastcxr
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image
from fastcxr.report.lungs import LungMaskWriter

PHANTOM = fastcxr.draw_phantom(0, size=128)
WIDENED = PHANTOM.repeat(2, axis=1)  # each pixel is twice as high as it is wide
_Y, _X = np.ogrid[:128, :128]
MASK = ((_Y - 60) / 50) ** 2 + ((_X - 40) / 20) ** 2 < 1


def encode_dicom(pixels, **attributes):
    return serialize_dicom(make_radiograph(np.ascontiguousarray(pixels), 8, **attributes))


def encode_raster(pixels, image_format, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def compute_radiomics(image, mask):
    transformer = fastcxr.Radiomics(mask_column="mask", size=128)
    features = transformer.transform(pd.DataFrame({"path": [image], "mask": [mask]}))[0]
    return pd.Series(features, transformer.get_feature_names_out())


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"PixelSpacing": [0.2, 0.1], "ImagerPixelSpacing": [0.3, 0.3]}, 2),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.1, 0.2]}, 0.5),
        ({"NominalScannedPixelSpacing": [0.2, 0.1]}, 2),
        ({"PixelAspectRatio": [4, 3]}, 4 / 3),
        ({"PixelAspectRatio": [2, 1], "PatientOrientation": ["F", "L"]}, 0.5),
        ({"PixelAspectRatio": 1}, 1),
        ({"PixelSpacing": [0.139, 0.1391]}, 1),
        ({"PixelSpacing": [1000, 0.1]}, 1),
    ],
)
def test_decode_image_reads_dicom_pixel_aspect(attributes, expected):
    assert decode_image(encode_dicom(PHANTOM, **attributes), ReadOptions()).pixel_aspect == pytest.approx(expected)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "BMP"])
def test_decode_image_reads_raster_pixel_aspect(image_format):
    data = encode_raster(WIDENED, image_format, dpi=(254, 127))
    (loaded := Image.open(io.BytesIO(data))).load()
    assert [decode_image(source, ReadOptions()).pixel_aspect for source in (data, loaded)] == [2, 2]
    assert decode_image(encode_raster(WIDENED, image_format), ReadOptions()).pixel_aspect == 1


def test_decode_image_transposes_pixel_aspect_with_exif():
    (exif := Image.Exif())[274] = 6
    assert decode_image(encode_raster(WIDENED, "PNG", dpi=(254, 127), exif=exif), ReadOptions()).pixel_aspect == 0.5


def test_radiomics_measures_shape_in_physical_proportions():
    actual = compute_radiomics(encode_dicom(WIDENED, PixelSpacing=[0.2, 0.1]), MASK.repeat(2, axis=1))
    assert_allclose(actual.filter(like="shape"), compute_radiomics(PHANTOM, MASK).filter(like="shape"), rtol=1e-5)


def test_anatomy_uses_physical_proportions():
    data = encode_dicom(WIDENED, ImagerPixelSpacing=[0.2, 0.1])
    lungs = fastcxr.find_lungs(data)
    assert (lungs.pixel_aspect, lungs.mask.shape) == (2, WIDENED.shape)
    actual, expected = fastcxr.AlignedFeatures().transform([data, PHANTOM])[:, -1]
    assert actual == pytest.approx(expected, abs=0.03)


def test_radiomics_reorients_mask_file_with_dicom():
    image, expected = encode_dicom(PHANTOM[:, ::-1].T, PatientOrientation=["F", "R"]), compute_radiomics(PHANTOM, MASK)
    upright = MASK * np.uint8(255)
    stored = np.ascontiguousarray(upright[:, ::-1].T)
    tagged = encode_dicom(upright, PatientOrientation=["L", "F"])
    for mask in (MASK, encode_raster(stored, "PNG"), encode_dicom(stored), tagged):
        assert_array_equal(compute_radiomics(image, mask), expected)


def test_lung_survey_writes_mask_in_stored_layout(tmp_path):
    path = tmp_path / "image.dcm"
    path.write_bytes(encode_dicom(PHANTOM[:, ::-1].T, PatientOrientation=["F", "R"]))
    (tmp_path / "masks").mkdir()
    LungMaskWriter(fastcxr.load_dataset(path), tmp_path, 1).write_masks(ReadOptions(), 1)
    actual = np.asarray(Image.open(next((tmp_path / "masks").iterdir())))
    assert_array_equal(actual, fastcxr.find_lungs(PHANTOM).mask[:, ::-1].T)


@pytest.mark.slow
@pytest.mark.parametrize("is_incremental", [False, True])
def test_extract_recomputes_rows_from_older_decoder(tmp_path, monkeypatch, is_incremental):
    paths = [
        str(
            save_dicom(
                make_radiograph(fastcxr.draw_phantom(index, size=128), 8, **attributes), tmp_path / f"{index}.dcm"
            )
        )
        for index, attributes in enumerate([{}, {"PatientOrientation": ["R", "F"]}, {"PixelAspectRatio": [2, 1]}, {}])
    ]
    with monkeypatch.context() as patch:
        patch.setattr("fastcxr.features.preprocessing.DECODER_REVISION", "")
        patch.setattr("fastcxr.io.dicom.decoder.read_orientation", lambda dataset: None)
        patch.setattr("fastcxr.io.dicom.decoder.read_pixel_aspect", lambda dataset: 1.0)
        fastcxr.extract(paths[: 4 - is_incremental], tmp_path / "store.zarr", "aligned", n_jobs=1)
    store = fastcxr.extract(paths, tmp_path / "store.zarr", "aligned", n_jobs=1).store
    assert_array_equal(store.features[:], fastcxr.AlignedFeatures().transform(paths))
